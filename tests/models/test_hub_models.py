"""Real checkpoints, as the Hugging Face Hub has them."""

import shutil

import pytest
import torch
import transformers as hf

import sparsesync
from helpers import run
from models import memory_bits

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    "google-bert/bert-base-uncased": hf.AutoModelForMaskedLM,
    "openai/whisper-tiny": hf.AutoModelForSpeechSeq2Seq,
    "facebook/wav2vec2-base-960h": hf.AutoModelForCTC,
    "microsoft/resnet-50": hf.AutoModelForImageClassification,
}
BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:sparsesync")


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def nudge(model):
    for parameter in model.parameters():
        parameter.data.view(-1)[::101] *= 1.01


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "cast"), [("auto", None), (BF16, None), (BF16, BF16)], ids=str)
def test_the_loaded_model_is_published_followed_and_mirrored(name, dtype, cast, folder):
    load = MODELS[name].from_pretrained
    trainer, worker = load(name, dtype=dtype), load(name, dtype=dtype)
    subscriber = sparsesync.Subscriber(folder / "store", worker)
    with sparsesync.Publisher(folder / "store", base=name, dtype=cast) as publisher:
        for _ in range(2):
            nudge(trainer)
            report = publisher.publish(trainer)
            assert subscriber.sync().version == report.version
            assert memory_bits(worker) == memory_bits(trainer)
    assert report.bytes < report.dense_bytes / 30
    run("pull", folder / "store", folder / "mirror")
    assert memory_bits(load(folder / "mirror", dtype="auto" if cast else dtype)) == memory_bits(
        trainer
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_download_is_followed_by_its_own_save_pretrained(name, folder):
    load = MODELS[name].from_pretrained
    nudge(trainer := load(name))
    trainer.save_pretrained(saved := folder / "saved")
    run("publish", folder / "store", name, saved)
    run("pull", folder / "store", folder / "mirror")
    assert memory_bits(load(folder / "mirror")) == memory_bits(trainer)
    run("diff", name, saved, "-o", folder / "delta")
    run("analyze", name, saved)


@pytest.mark.parametrize("kind", [hf.AutoModel, hf.AutoModelForSequenceClassification])
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "distilbert/distilgpt2"])
def test_so_is_a_class_with_another_head(name, kind, folder):
    trainer, worker = kind.from_pretrained(name), kind.from_pretrained(name)
    subscriber = sparsesync.Subscriber(folder / "store", worker)
    with sparsesync.Publisher(folder / "store", base=name) as publisher:
        assert subscriber.sync().version == 0
        nudge(trainer)
        publisher.publish(trainer)
    subscriber.sync()
    run("pull", folder / "store", folder / "mirror")
    assert (
        memory_bits(worker)
        == memory_bits(kind.from_pretrained(folder / "mirror"))
        == memory_bits(trainer)
    )


@pytest.mark.parametrize("scheme", ["fp8-channel", "mxfp8"])
def test_an_fp8_mirror_loads_in_transformers_and_predicts_alike(scheme, folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    trainer = hf.AutoModelForCausalLM.from_pretrained(name)
    sparsesync.Publisher(folder / "store", base=name, quantize=scheme).publish(trainer)
    run("pull", folder / "store", folder / "mirror")
    served = hf.AutoModelForCausalLM.from_pretrained(folder / "mirror")
    text = "The capital of France is Paris, and the capital of Italy is Rome."
    tokens = hf.AutoTokenizer.from_pretrained(folder / "mirror")(
        text, return_tensors="pt"
    ).input_ids
    with torch.no_grad():
        losses = [float(model(tokens, labels=tokens).loss) for model in (trainer, served)]
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.1)
