"""The plug-in's own logic, on stand-ins for vLLM's modules. They prove only our own side.

Whether vLLM still has these names, and reloads as we think, is for tests/engines to show.
"""

import contextlib
import importlib.metadata
import logging
import pkgutil
import sys
import tempfile
from types import SimpleNamespace

import pytest
import safetensors.torch
from torch import nn

import sparsesync
import sparsesync.vllm
from toy_engine import Engine, cold, make_checkpoint, stepped


class WeightTransferEngine:
    def __init__(self, config, vllm_config, device, model):
        self.parallel_config = vllm_config.parallel_config
        self.model_config, self.device = vllm_config.model_config, device

    def parse_update_info(self, fields):
        return self.update_info_cls(**fields)


class Reload:
    def __init__(self):
        self.layerwise = SimpleNamespace(logger=logging.getLogger("layerwise"))
        self.lifecycle = SimpleNamespace(_weight_update_active=False)
        self.calls = []

    def initialize_layerwise_reload(self, model):
        self.calls.append(("initialize", self.lifecycle._weight_update_active))

    def finalize_layerwise_reload(self, model, model_config):
        self.calls.append(("finalize", self.lifecycle._weight_update_active))
        self.layerwise.logger.warning("%s: Failed to load weights", "a patched layer")
        self.layerwise.logger.warning("other news")


class Head(nn.Module):
    pass


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    """The plug-in's engine class, found as vLLM finds it, and the reload that it calls."""
    reload, registry = Reload(), {}
    loader = SimpleNamespace(get_all_weights=lambda *_: make_checkpoint().items())
    factory = SimpleNamespace(register_engine=lambda name, *path: registry.update({name: path}))
    modules = {
        "config": {"set_current_vllm_config": contextlib.nullcontext},
        "distributed.weight_transfer": {"WeightTransferEngineFactory": factory},
        "distributed.weight_transfer.base": {"WeightTransferEngine": WeightTransferEngine},
        "logger": {"init_logger": logging.getLogger},
        "model_executor.layers.vocab_parallel_embedding": {"ParallelLMHead": Head},
        "model_executor.model_loader": {"get_model_loader": lambda _: loader, "reload": reload},
        "platforms": {"current_platform": SimpleNamespace(is_cpu=lambda: True)},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"vllm.{name}", SimpleNamespace(**members))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    [entry] = importlib.metadata.entry_points(group="vllm.general_plugins", name="sparsesync")
    entry.load()()
    kind = pkgutil.resolve_name(":".join(registry["sparsesync"]))

    def start(model, options, checkpoint="no/such-model", **parallel):
        defaults = {"enable_eplb": False, "world_size": 1, "data_parallel_size": 1}
        config = SimpleNamespace(
            additional_config={"sparsesync": options},
            instance_id="one",
            load_config=None,
            model_config=SimpleNamespace(model=checkpoint, revision=None),
            parallel_config=SimpleNamespace(
                **defaults | parallel, worker_cls=type("Worker", (), {})
            ),
        )
        return kind(None, config, model.last.weight.device, model)

    yield SimpleNamespace(start=start, reload=reload)
    for name in ("_transfer", "_reload"):
        del sys.modules[f"sparsesync.vllm.{name}"]


def update(engine, **fields):
    engine.start_weight_update()
    engine.update_weights(fields)
    engine.finish_weight_update()


def test_it_follows_from_the_servers_own_checkpoint_and_logs_the_routes_once(
    vllm, tmp_path, store, caplog
):
    weights, base = make_checkpoint(), tmp_path / "base"
    base.mkdir()
    safetensors.torch.save_file(weights, base / "model.safetensors")
    publisher = sparsesync.Publisher(store, base=base, upload_base=False)
    model = cold(Engine, make_checkpoint(9))
    engine = vllm.start(model, {"store": str(store), "check_reload": False}, str(base))
    caplog.set_level(logging.INFO, "vllm.sparsesync")
    for version in (1, 2):
        model.calls.clear()
        publisher.publish(weights := stepped(weights, version))
        update(engine, version=version)
        assert model() == cold(Engine, weights)()
    assert (model.calls, engine.rank.is_updating) == ([], False)
    assert [line for line in caplog.messages if line != "other news"] == [
        "1 tensors are skipped, such as 'draft.weight'",
        "7 tensors are patched, such as 'embed.weight'",
    ]


def test_it_takes_every_released_option(vllm, tmp_path, store):
    safetensors.torch.save_file(make_checkpoint(), base := tmp_path / "base.safetensors")
    sparsesync.Publisher(store, base=base).publish(weights := make_checkpoint(1))
    options = {"store": str(store), "store_options": {}, "base": str(base), "patch_bytes": 1 << 20}
    options |= {"cache_dir": str(tmp_path), "threads": 2, "frozen": ["own"], "check_reload": True}
    model = cold(Engine, make_checkpoint())
    model.own = nn.Linear(2, 2)
    update(vllm.start(model, options))
    assert model() == cold(Engine, weights)()


def test_ranks_share_a_private_folder_until_they_shut_down(vllm, tmp_path, store):
    engine = vllm.start(cold(Engine, make_checkpoint()), {"store": str(store)}, world_size=2)
    assert (tmp_path / "sparsesync-one").stat().st_mode & 0o777 == 0o700
    engine.shutdown()
    assert not (tmp_path / "sparsesync-one").exists()


def test_what_cannot_work_is_refused_at_the_start(vllm, store):
    model, options = cold(Engine, make_checkpoint()), {"store": str(store)}
    with pytest.raises(ValueError, match="needs --additional-config"):
        vllm.start(model, {})
    with pytest.raises(ValueError, match="no option 'thread'"):
        vllm.start(model, options | {"thread": 2})
    with pytest.raises(sparsesync.UnsupportedError, match="Drop --enable-eplb"):
        vllm.start(model, options, enable_eplb=True)
    model.down.weight.copy_(model.down.weight.flip(0))
    with pytest.raises(sparsesync.UnsupportedError, match=r"'down\.weight' and 0 more unlike"):
        vllm.start(model, options)


def test_a_reload_that_fails_is_still_finished_and_leaves_vllm_as_it_was(vllm, caplog):
    class Method:
        moe_kernel = "the kernel"

    model = Engine()
    model.experts.quant_method = Method()
    with pytest.raises(KeyError, match="unknown"):
        sparsesync.vllm.reloader(model, SimpleNamespace(model_config=None))([("unknown", None)])
    assert vllm.reload.calls == [("initialize", True), ("finalize", True)]
    assert not vllm.reload.lifecycle._weight_update_active
    assert (caplog.messages, vllm.reload.layerwise.logger.filters) == (["other news"], [])
    assert model.experts.quant_method.moe_kernel == "the kernel"
