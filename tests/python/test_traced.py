"""The engine here is our own. tests/engines has vLLM's."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sparsesync
from basic_fixtures import COMPUTING
from groups import gloo_groups
from models import bits
from odd_engines import (
    Computes,
    Converts,
    DerivesAScalarInAHelper,
    DerivesOutsideTorch,
    DerivesWhileServing,
    FoldsItsScale,
    HidesACopy,
    Interleaves,
    KeepsADerivedCopy,
    LoadsOnAnotherThread,
    RepacksEveryLayerAfterAnyLoad,
    RepacksInPlace,
    RepacksUnseen,
    ReplacesItsParameters,
    WaitsForAnUnrelatedTensor,
    WantsEveryTensor,
)
from sparsesync.torch import traced
from toy_engine import Engine, cold, layer, make_checkpoint, stepped

LAST = ["last.scale", "last.weight"]
on_any_device = pytest.mark.parametrize("device", ["host", *COMPUTING], indirect=True)


class Run:
    def __init__(self, store, engine, *, frozen=(), **options):
        self.engine, self.checkpoint = engine, make_checkpoint()
        self.publisher = sparsesync.Publisher(store)
        self.version = self.publisher.publish(self.checkpoint).version
        self.target = traced(engine, engine.load_weights, frozen=frozen)
        self.subscriber = sparsesync.Subscriber(store, self.target, **options)

    def step(self, names=None):
        self.checkpoint = stepped(self.checkpoint, self.version, names)
        self.version = self.publisher.publish(self.checkpoint).version

    def having(self, kind):
        return sorted(name for name, route in self.target.routes.items() if route.kind == kind)


def weights_of(engine):
    return {name: bits(tensor.cpu()) for name, tensor in engine.state_dict().items()}


@pytest.mark.parametrize("place", [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize("in_inference_mode", [False, True])
@on_any_device
def test_a_plain_loader_is_never_called_again(store, device, place, in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        run = Run(store, Engine(*place).to(device))
    untouched = weights_of(run.engine)
    first = run.subscriber.prepare()
    assert (weights_of(run.engine), run.target.routes, first.undoable) == (untouched, {}, False)
    first.commit()
    assert (run.having("reloaded"), run.having("skipped")) == ([], ["draft.weight"])
    run.engine.calls.clear()
    for _ in range(3):
        before = weights_of(run.engine)
        run.step()
        update = run.subscriber.prepare()
        assert weights_of(run.engine) == before
        update.commit()
        assert weights_of(run.engine) == weights_of(cold(Engine, run.checkpoint, *place))
    assert (run.subscriber.sync(), run.subscriber.version, run.engine.calls) == (None, 3, [])
    update.undo()
    assert (weights_of(run.engine), run.subscriber.version) == (before, 2)


@pytest.mark.parametrize(
    ("kind", "reloaded", "reason"),
    [
        (Computes, ["last.scale"], "computes exp"),
        (FoldsItsScale, LAST, "computes mul"),
        (Converts, ["last.scale"], "from torch.bfloat16 to torch.float8_e5m2"),
        (Interleaves, ["last.weight"], "reorders"),
        (RepacksInPlace, ["last.weight"], "repacks"),
        (KeepsADerivedCopy, ["last.weight"], "derived"),
        (HidesACopy, ["last.weight"], "a copy beside"),
        (DerivesOutsideTorch, ["last.weight"], "tolist"),
        (DerivesWhileServing, LAST, "while it serves"),
        (DerivesAScalarInAHelper, LAST, "while it serves"),
        (LoadsOnAnotherThread, LAST, "another thread"),
    ],
)
@on_any_device
def test_what_cannot_be_patched_is_reloaded_with_its_relatives(
    store, device, kind, reloaded, reason
):
    run = Run(store, kind(1, 2).to(device))
    run.subscriber.sync()
    for changed in (None, ["last.weight"], ["last.scale"], ["mlp.up.weight"]):
        before = run.engine()
        run.engine.calls.clear()
        run.step(changed)
        update = run.subscriber.sync()
        assert before != run.engine() == cold(kind, run.checkpoint, 1, 2, device=device)()
        if changed:
            assert update.changed_tensors == changed
            assert run.engine.calls == ([LAST] if changed[0] in reloaded else [])
            assert update.undoable == (changed[0] not in reloaded)
    assert run.having("reloaded") == reloaded
    assert reason in run.target.routes[reloaded[0]].reason


@pytest.mark.parametrize("derive", [torch.sum, lambda weight: weight.sum().item()])
def test_a_value_that_is_cached_far_above_its_weights_does_not_go_stale(store, derive):
    model = nn.Sequential(nn.ModuleList([layer(weight=(4,))]))

    def load_weights(pairs):
        model.load_state_dict(dict(pairs))
        model.cached = None

    publisher = sparsesync.Publisher(store)
    subscriber = sparsesync.Subscriber(store, traced(model, load_weights))
    for value in range(3):
        publisher.publish({"0.0.weight": torch.full((4,), value).bfloat16()})
        subscriber.sync()
        if model.cached is None:
            model.cached = derive(model[0][0].weight)
        assert model.cached == 4 * value


@pytest.mark.parametrize(
    "kind",
    [WantsEveryTensor, RepacksEveryLayerAfterAnyLoad, WaitsForAnUnrelatedTensor, RepacksUnseen],
)
def test_a_loader_that_cannot_be_trusted_with_less_is_given_everything(store, kind):
    run = Run(store, kind())
    for _ in range(3):
        run.step()
        run.subscriber.sync()
        assert run.engine() == cold(kind, run.checkpoint)()
    assert run.having("patched") == []
    assert sorted(run.engine.calls[-1]) == sorted(run.checkpoint)


def test_parameters_may_be_replaced_by_the_loader_and_moved_by_the_engine(store):
    run = Run(store, ReplacesItsParameters())
    run.subscriber.sync()
    run.engine.calls.clear()
    run.step()
    update = run.subscriber.prepare()
    for parameter in run.engine.parameters():
        parameter.data = parameter.data.clone()
    update.commit()
    assert run.engine() == cold(ReplacesItsParameters, run.checkpoint)()
    assert run.engine.calls == []
    assert type(run.engine.last.scale) in (nn.Parameter, torch.Tensor)

    run.engine.down.weight.data = run.engine.down.weight.data.t().contiguous().t()
    run.step()
    run.subscriber.sync()
    assert run.engine() == cold(ReplacesItsParameters, run.checkpoint)()
    assert (run.having("reloaded"), run.engine.calls[-1]) == ([], sorted(run.checkpoint))


@pytest.mark.parametrize(("kind", "size"), [(Engine, 1), (Engine, 2), (Computes, 1)])
@pytest.mark.parametrize("has_newer", [False, True])
def test_overwritten_weights_are_noticed_and_repaired(store, kind, size, has_newer):
    run = Run(store, kind(0, size))
    run.subscriber.sync()
    run.engine.gate_up.weight[0, 0] = 100
    if kind is Computes:
        run.engine.last.scale.zero_()
    if has_newer:
        run.step(["embed.weight"])
    update = run.subscriber.prepare()
    assert run.subscriber.version is None
    update.commit()
    assert run.engine() == cold(kind, run.checkpoint, 0, size)()


@pytest.mark.parametrize("kind", [Engine, KeepsADerivedCopy, ReplacesItsParameters])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe.stacked": torch.ones(3, 8, 9).bfloat16()}, "at 'moe.stacked', with RuntimeError"),
        ({"zeta": torch.ones(1)}, "at 'zeta', with KeyError"),
        (
            {"embed.weight": None, "draft.embed": torch.ones(2)},
            "the engine's 'embed.weight', and made no use of 'draft.embed'",
        ),
    ],
)
def test_a_stream_of_another_model_is_refused_before_a_byte_changes(store, kind, change, message):
    engine = cold(kind, make_checkpoint(1))
    before = weights_of(engine), engine()
    other = make_checkpoint() | change
    sparsesync.Publisher(store).publish({n: t for n, t in other.items() if t is not None})
    subscriber = sparsesync.Subscriber(store, traced(engine, engine.load_weights))
    with pytest.raises(sparsesync.MismatchError, match=message):
        subscriber.sync()
    assert (weights_of(engine), engine()) == before
    assert subscriber.version is None


def test_what_the_loader_does_not_refresh_must_be_called_frozen(store, tmp_path):
    engine = Engine()
    engine.last.packed = engine.last.weight.t().contiguous()
    with pytest.raises(sparsesync.MismatchError, match=r"'last\.packed' may be derived"):
        Run(store, engine).subscriber.sync()
    engine.vision = layer(weight=(2, 2))
    assert Run(tmp_path / "2", engine, frozen=["*.packed", "vision"]).subscriber.sync()


@pytest.mark.parametrize("was_loaded", [False, True])
@pytest.mark.parametrize("owner", ["", "last", "last.kernel"])
def test_a_copy_that_only_the_first_load_makes_is_refused(store, was_loaded, owner):
    class PacksOnce(Engine):
        def load_last(self, weight, scale):
            scale.data_ptr()
            super().load_last(weight, scale)
            vars(holders[owner]).setdefault("packed", self.last.weight.clone())

    engine = PacksOnce()
    engine.last.kernel = SimpleNamespace()
    holders = {"": engine, "last": engine.last, "last.kernel": engine.last.kernel}
    if was_loaded:
        engine.load_weights(make_checkpoint().items())
    run = Run(store, engine)
    with pytest.raises(sparsesync.MismatchError, match="packed' may be derived"):
        run.subscriber.sync()
    assert run.subscriber.version is None


def test_a_subset_may_be_followed(store):
    run = Run(store, cold(Computes, make_checkpoint()), only=[*LAST, "mlp.up.weight"])
    for _ in range(2):
        run.step()
        run.subscriber.sync()
    mixed = make_checkpoint() | {name: run.checkpoint[name] for name in run.target.routes}
    assert (run.engine(), len(run.target.routes)) == (cold(Computes, mixed)(), 3)


def test_a_failed_reload_leaves_no_version_and_the_next_sync_repairs_it(store, monkeypatch):
    run = Run(store, Computes())
    run.subscriber.sync()
    run.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(run.engine, "load_last", lambda *_: 1 / 0)
        run.subscriber.sync()
    assert run.subscriber.version is None
    update = run.subscriber.sync()
    assert run.engine() == cold(Computes, run.checkpoint)()
    with pytest.raises(sparsesync.UnsupportedError, match="went through the loader"):
        update.undo()


def test_names_that_are_loaded_into_one_parameter_are_patched_once(store):
    model = layer(weight=(4, 4))

    def load_weights(pairs):
        for _, tensor in pairs:
            model.weight.copy_(tensor)

    target = traced(model, load_weights)
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, target)
    for seed in range(2):
        weight = torch.full((4, 4), seed, dtype=torch.bfloat16)
        publisher.publish({"embed": weight, "head": weight})
        subscriber.sync()
        assert torch.equal(model.weight, weight)
    assert {route.kind for route in target.routes.values()} == {"patched"}


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.int64])
def test_packed_and_other_dtypes_are_sliced_by_their_cells(store, dtype):
    model = nn.Module()
    model.register_buffer("w", torch.zeros(4, 2 * dtype.itemsize, dtype=torch.uint8).view(dtype))
    target = traced(model, lambda pairs: [model.w.copy_(t[:, 2:]) for _, t in pairs])
    publisher, subscriber = sparsesync.Publisher(store), sparsesync.Subscriber(store, target)
    for _ in range(2):
        whole = torch.randint(256, (4, 4 * dtype.itemsize), dtype=torch.uint8)
        publisher.publish({"w": whole.view(dtype)})
        subscriber.sync()
        assert torch.equal(model.w.view(torch.uint8), whole[:, 2 * dtype.itemsize :])
    assert target.routes["w"].kind == "patched"


@pytest.mark.parametrize("patch_bytes", [None, 1])
def test_ranks_share_one_download_and_commit_together(store, tmp_path, patch_bytes):
    checkpoint, publisher = make_checkpoint(), sparsesync.Publisher(store)
    engines, groups = [Computes(rank, 2) for rank in range(2)], gloo_groups(2)

    def subscribe(engine, group):
        target = traced(engine, engine.load_weights)
        options = {"group": group, "cache_dir": tmp_path / "cache", "patch_bytes": patch_bytes}
        return sparsesync.Subscriber(store, target, **options)

    with ThreadPoolExecutor(2) as pool:
        subscribers = list(pool.map(subscribe, engines, groups))
        for version in range(3):
            checkpoint = stepped(checkpoint, version)
            publisher.publish(checkpoint)
            updates = list(pool.map(lambda one: one.sync(timeout=60), subscribers))
            assert [update.version for update in updates] == [version] * 2
            for rank, engine in enumerate(engines):
                assert engine() == cold(Computes, checkpoint, rank, 2)()
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize(("kind", "keeps_mirror"), [(Engine, False), (Computes, True)])
def test_a_private_mirror_lasts_only_while_it_is_needed(
    store, tmp_path, monkeypatch, kind, keeps_mirror
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    run = Run(store, kind())
    run.subscriber.sync()
    run.step()
    run.subscriber.sync()
    assert [path.stat().st_mode & 0o777 for path in scratch.iterdir()] == [0o700] * keeps_mirror
    del run
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_misuse_is_named(store):
    engine = Engine()
    with pytest.raises(TypeError, match="load_weights must be a function"):
        traced(engine, engine)
    with pytest.raises(TypeError, match="only be given to a Subscriber"):
        sparsesync.digest(traced(engine, engine.load_weights))
    sparsesync.Publisher(store).publish(make_checkpoint())
    with pytest.raises(sparsesync.UnsupportedError, match="before it had taken all"):
        sparsesync.Subscriber(store, traced(engine, lambda pairs: None)).sync()


def test_an_overwritten_part_is_repaired_though_its_digest_was_the_whole_tensors(store):
    """Zeros add nothing to a digest, so the part's equals the tensor's if the rest is zeros."""
    run = Run(store, Engine(0, 2))
    run.checkpoint["mlp.down.weight"][:, run.engine.share :] = 0
    run.step(["embed.weight"])
    run.subscriber.sync()
    run.engine.down.weight.fill_(3)
    run.step(["embed.weight"])
    assert "mlp.down.weight" in run.subscriber.sync().changed_tensors
    assert weights_of(run.engine) == weights_of(cold(Engine, run.checkpoint, 0, 2))
