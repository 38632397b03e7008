"""Every causal and image-text class of transformers that can be built small."""

import shutil
from collections import Counter

import pytest
import torch
import transformers
from safetensors import safe_open
from tiny import build, logits_of
from transformers.models.auto import modeling_auto

import sparsesync
from helpers import run
from models import memory_bits
from sparsesync.torch._module import ModuleProvider

CLASSES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def outcomes():
    transformers.logging.set_verbosity_error()
    yield (counts := Counter())
    print(f"\n{len(CLASSES)} classes in transformers {transformers.__version__}:")
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def differing(one, other):
    bits = memory_bits(one)
    return [name for name, wanted in memory_bits(other).items() if bits[name] != wanted]


def loaded_twice(name, base, outcomes):
    if (model := build(name)) is None:
        outcomes["cannot be built small"] += 1
        pytest.skip("it cannot be built small")
    try:
        model.to(torch.bfloat16).save_pretrained(base)
        return [type(model).from_pretrained(base) for _ in range(2)]
    except Exception as error:
        outcomes["cannot be saved and loaded by transformers at this size"] += 1
        pytest.skip(f"transformers cannot save and load it: {error}"[:200])


@pytest.mark.parametrize("name", sorted(CLASSES))
def test_it_syncs_to_equal_outputs_or_is_refused(name, folder, outcomes):
    trainer, worker = loaded_twice(name, folder / "base", outcomes)
    for parameter in trainer.parameters():
        if parameter.is_floating_point():
            parameter.data.view(-1)[::7] += 0.01
    try:
        sparsesync.Publisher(folder / "store", base=folder / "base").publish(trainer)
    except sparsesync.MismatchError as error:
        if "transformers rearranges" not in str(error):
            raise
        # Both of the remedies that it names must work.
        sparsesync.Publisher(folder / "bare").publish(trainer)
        sparsesync.Subscriber(folder / "bare", worker).sync()
        trainer.save_pretrained(folder / "saved")
        run("publish", folder / "store", folder / "saved", "--full")
        outcome = "refused with a base, since loading rearranges tensors, and then "
    else:
        sparsesync.Subscriber(folder / "store", worker).sync()
        outcome = ""
    run("pull", folder / "store", folder / "mirror")
    mirrored = type(trainer).from_pretrained(folder / "mirror")
    assert differing(worker, trainer) == differing(mirrored, trainer) == []
    if (logits := logits_of(trainer)) is not None:
        assert torch.equal(logits_of(worker), logits)
        assert torch.equal(logits_of(mirrored), logits)
    assert_quantizes_only_linear_layers(trainer, folder)
    outcomes[outcome + ("equal tensors" if logits is None else "equal tensors and logits")] += 1


def assert_quantizes_only_linear_layers(model, folder):
    try:
        sparsesync.Publisher(folder / "fp8", quantize="fp8-channel").publish(model)
    except ValueError as error:
        if "nothing to quantize" not in str(error):
            raise
        return
    run("pull", folder / "fp8", folder / "fp8-mirror")
    with safe_open(folder / "fp8-mirror/model.safetensors", "pt") as file:
        names = [name for name in file.keys() if file.get_slice(name).get_dtype() == "F8_E4M3"]  # noqa: SIM118
    (provider := ModuleProvider(model, is_live=False)).blocks()
    owners = {name: provider._names.name_in_memory(name).rpartition(".")[0] for name in names}
    others = {
        name: type(model.get_submodule(owner)).__name__
        for name, owner in owners.items()
        if not isinstance(model.get_submodule(owner), torch.nn.Linear) and "experts" not in owner
    }
    assert others == {}
