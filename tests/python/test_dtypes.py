"""What a cast leaves exact, and workers whose floats are wider or narrower than the stream's."""

import pytest
import torch
import transformers

import sparsesync
from models import SIZES, bits

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SCALES = [
    "a.weight.absmax",
    "a.weight.nested_absmax",
    "a.weight.quant_map",
    "a.SCB",
    "a._weight_scale",
    "a.scales",
    "a.k_scale",
    "a.v_scale",
    "a.weight_scale_inv",
    "q.scale",
    "gate.expert_bias",
]


def test_a_cast_leaves_the_scales_of_every_quantizer_alone():
    exact = {name: torch.full((4,), 1.001) for name in SCALES}
    exact["q.weight"] = torch.ones(4, 4, dtype=torch.int8)
    others = {name: torch.full((4,), 1.001) for name in ("a.weight", "norm.scale", "logit_scale")}
    others["layer.scale"] = torch.rand(2, 2)
    wanted = exact | {name: tensor.to(BF16) for name, tensor in others.items()}
    assert sparsesync.digest(exact | others, dtype=BF16) == sparsesync.digest(wanted)


def test_a_resumed_stream_keeps_the_dtypes_that_it_has(store):
    weights = {"a.weight": torch.rand(4), "a.k_scale": torch.rand(4)}
    sparsesync.Publisher(store).publish({name: t.to(BF16) for name, t in weights.items()})
    assert sparsesync.Publisher(store, resume=True, dtype=BF16).publish(weights).changed == 0


def test_a_cast_leaves_what_a_model_declares_fp32_alone(store):
    def make():
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
        model._keep_in_fp32_modules_strict = {"model.norm"}
        model.model.norm.weight.data.uniform_()
        return model

    trainer, worker = make(), make().to(BF16)
    worker.model.norm.float()
    sparsesync.Publisher(store, dtype=BF16).publish(trainer)
    sparsesync.Subscriber(store, worker).sync()
    assert torch.equal(worker.model.norm.weight, trainer.model.norm.weight)


def every_value(dtype):
    cells = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return cells.nan_to_num(0, float("inf"), float("-inf")).repeat(3)


@pytest.mark.parametrize("patch_bytes", [None, 1])
@pytest.mark.parametrize(("sent", "held"), [(BF16, F32), (F16, F32), (F32, BF16), (F32, F16)])
def test_a_worker_holds_exactly_the_values_in_a_dtype_of_its_own(
    sent, held, patch_bytes, store, device
):
    values = every_value(held if sent == F32 else sent)
    # An FP32 cell that only rounds to the value must be written too.
    worker = {"w": (values.to(held) * 1.000001).to(device), "same": torch.zeros(9, device=device)}
    publisher = sparsesync.Publisher(store)
    subscriber = sparsesync.Subscriber(store, worker, patch_bytes=patch_bytes)
    for version in range(3):
        before = bits(worker["w"].cpu())
        values[version::50] = 0.5
        publisher.publish({"w": values.to(sent), "same": torch.ones(9)})
        update = subscriber.sync()
        assert bits(worker["w"].cpu()) == bits(values.to(held))
        assert update.undoable == (patch_bytes is None and (version > 0 or held != F32))
    assert subscriber.sync() is None
    if update.undoable:
        update.undo()
        assert bits(worker["w"].cpu()) == before


def test_a_wider_cell_that_strays_is_repaired(store):
    sparsesync.Publisher(store).publish({"w": torch.ones(8, dtype=BF16)})
    subscriber = sparsesync.Subscriber(store, worker := {"w": torch.ones(8)})
    subscriber.sync()
    worker["w"][2] += 1e-6
    assert subscriber.sync().changed_tensors == ["w"]
    assert worker["w"].eq(1).all()


def test_a_narrower_worker_is_never_given_a_rounding(store):
    publisher, trainer, worker = (
        sparsesync.Publisher(store),
        torch.ones(8),
        torch.zeros(8, dtype=BF16),
    )
    subscriber = sparsesync.Subscriber(store, {"w": worker})
    publisher.publish({"w": trainer})
    subscriber.sync()
    trainer[:2] = torch.tensor([2, 1.001])
    publisher.publish({"w": trainer})
    with pytest.raises(sparsesync.MismatchError, match=r"'w' is BF16 in the worker.*dtype BF16"):
        subscriber.prepare()
    assert (subscriber.version, worker.eq(1).all()) == (0, True)


def test_an_fp32_stream_that_saves_little_is_warned_of_once(store):
    with (
        sparsesync.Publisher(store) as publisher,
        pytest.warns(RuntimeWarning, match="BF16") as caught,
    ):
        [publisher.publish_async({"w": torch.rand(64)}) for _ in range(4)]
    assert [one.filename for one in caught] == [__file__]
