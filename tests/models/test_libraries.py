"""The makers' own packages: their models are synced whole, or refused."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import sparsesync
from helpers import run
from models import make_model, memory_bits

pytestmark = pytest.mark.filterwarnings("ignore")


def mirror_of(checkpoint, folder, *words):
    run("publish", folder / "store", checkpoint, *words)
    run("pull", folder / "store", folder / "mirror")
    return folder / "mirror"


@pytest.mark.parametrize("framework", ["fsdp1", "zero3", "megatron"])
def test_a_rank_does_not_pass_its_half_for_the_model(framework, tmp_path):
    words = [
        sys.executable,
        Path(__file__).with_name("sharded_rank.py"),
        framework,
        tmp_path / "meet",
    ]
    loopback = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "DS_ACCELERATOR": "cpu"}
    ranks = [
        subprocess.Popen(
            [*words, rank], env=os.environ | loopback | {"RANK": rank, "LOCAL_RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_bitsandbytes_layers_are_refused_and_their_checkpoints_keep_their_scales(tmp_path):
    import bitsandbytes

    four_bits = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4").to("cpu")
    eight_bits = bitsandbytes.nn.Linear8bitLt(64, 64, has_fp16_weights=False).to("cpu")
    for layer, words in ((four_bits, "absmax"), (eight_bits, "SCB")):
        with pytest.raises(sparsesync.UnsupportedError, match=words):
            sparsesync.Subscriber(tmp_path, layer)
        saved = {
            f"a.{name}": tensor for name, tensor in layer.state_dict().items() if name != "bias"
        }
        assert sparsesync.digest(saved, dtype="BF16") == sparsesync.digest(saved)


def test_a_torchao_mirror_loads(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig

    make_model("dense", dtype=torch.bfloat16).save_pretrained(tmp_path / "base")
    load = hf.AutoModelForCausalLM.from_pretrained
    model = load(
        tmp_path / "base", quantization_config=hf.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    )
    with pytest.raises(sparsesync.UnsupportedError, match="hides its memory"):
        sparsesync.digest(model)
    model.save_pretrained(tmp_path / "saved")
    tokens = torch.arange(8)[None]
    mirrored = load(mirror_of(tmp_path / "saved", tmp_path, "--dtype", "BF16"))
    assert torch.equal(mirrored(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("file_size", ["5GB", "20KB"])
def test_a_diffusers_mirror_loads(file_size, tmp_path):
    from diffusers import AutoencoderKL

    model = AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    model.save_pretrained(tmp_path / "saved", max_shard_size=file_size)
    mirrored = AutoencoderKL.from_pretrained(mirror_of(tmp_path / "saved", tmp_path))
    assert memory_bits(mirrored) == memory_bits(model)


def test_an_offloaded_model_is_told_so(tmp_path):
    import accelerate

    model = accelerate.cpu_offload(
        torch.nn.Sequential(torch.nn.Linear(8, 8)), execution_device="cpu"
    )
    with pytest.raises(sparsesync.UnsupportedError, match="offloaded"):
        sparsesync.Subscriber(tmp_path, model)


def test_a_jax_array_is_read_and_never_written(tmp_path):
    import jax.numpy as jnp

    sparsesync.Publisher(tmp_path).publish({"w": jnp.ones(64)})
    with pytest.raises(sparsesync.UnsupportedError, match="read-only"):
        sparsesync.Subscriber(tmp_path, worker := {"w": jnp.zeros(64)}).sync()
    assert not worker["w"].any()
    sparsesync.Subscriber(tmp_path, copy := {"w": np.array(worker["w"])}).sync()
    assert copy["w"].all()
