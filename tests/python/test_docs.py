"""The docs' examples, links and references."""

import contextlib
import functools
import inspect
import json
import re
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import services
import sparsesync
import toy_engine
from groups import gloo_groups
from grpo_trainer import make_trainer
from helpers import ROOT, bits_of, copy_of, load_bits, make_weights, run, save, trained
from mock_servers import MockSglang, MockVllm
from models import make_model, memory_bits, train_step
from pages import PAGES, Reader, broken_links_in, examples_in, lines_of

# An example is its page's name, and its number on that page from 0.
RUN_HERE = set()
RUN_ELSEWHERE = {
    ("README", 0),  # test_demo.py
    ("README", 1),  # These two are copies, as a test below shows.
    ("README", 2),
    ("vllm", 0),  # tests/engines
    ("sglang", 0),  # tests/engines
    *(
        (page, number) for page in ("megatron", "slime", "verl") for number in (0, 1)
    ),  # tests/trainers
    ("cpp", 0),  # test_install.py, like the rest
    *(("install", number) for number in range(3)),
}


def runs(page, *numbers):
    """Gives a test these examples. It fails unless its reader then runs every line of them."""
    RUN_HERE.update((page, number) for number in numbers)

    def decorate(test):
        @pytest.mark.parametrize("examples", [(page, numbers)], ids=[page], indirect=True)
        @functools.wraps(test)
        def checked(examples, reader, **fixtures):
            test(examples, reader, **fixtures)
            assert [example for example in examples if not reader.has_run(example)] == []

        return checked

    return decorate


@pytest.fixture
def examples(request):
    page, numbers = request.param
    return [examples_in(page)[number] for number in numbers]


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader()


@pytest.fixture
def newest(reader):
    """Saves three checkpoints, and a reload script that notes each digest. Gives the last one's."""
    weights = make_weights(rows=2000)
    for step in (1, 2, 3):
        weights = trained(weights, step)
        save(Path(f"checkpoints/step-{step}/model.safetensors"), weights)
    Path("reload.sh").write_text('#!/bin/sh\nsparsesync digest "$SPARSESYNC_DIR" >> reloads\n')
    Path("reload.sh").chmod(0o755)
    Path("reloads").touch()
    return sparsesync.digest(weights)


def has_reloaded(digest):
    return lambda: digest in Path("reloads").read_text()


def shows(pattern):
    return lambda: re.search(pattern, Path("output").read_text())


def digest_of_stream(store="run"):
    return json.loads(run("log", store, "--json"))["versions"][-1]["digest"]


def test_every_example_has_a_test():
    found = {(page.stem, n) for page in PAGES for n in range(len(examples_in(page.stem)))}
    assert found == RUN_HERE | RUN_ELSEWHERE


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    assert broken_links_in(page) == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"`make ([\w-]+)", page.read_text())) <= set(targets)
    for example in examples_in(page.stem):
        assert set(re.findall(r"^make ([\w-]+)", example, re.MULTILINE)) <= set(targets)


def test_the_check_of_links_finds_broken_ones(tmp_path):
    broken = ["gone.md", "#a-comment", "#twice-2", "page.md#gone"]
    sound = ["page.md", "#twice", "page.md#twice-1"]
    links = " ".join(f"[text]({link})" for link in broken + sound)
    page = tmp_path / "page.md"
    page.write_text(f"# Twice\n## Twice\n```sh\n# A comment\n```\n{links}\n")
    assert broken_links_in(page) == broken


@pytest.mark.parametrize(
    "name", ["Publisher", "Tracker", "Subscriber", "Follower", "Mirror", "Stream"]
)
def test_the_reference_has_every_call_and_option(name):
    page = (ROOT / "docs/python.md").read_text()
    [section] = [text for text in page.split("\n## ") if text.startswith(f"{name}\n")]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", section))))
    kind = getattr(sparsesync, name)
    calls = {call for call in vars(kind) if not call.startswith("_")}
    # One section describes the timeout of every call.
    assert (calls | set(inspect.signature(kind).parameters)) - {"timeout"} <= documented


def test_the_readme_copies_the_trainers_examples():
    assert examples_in("README")[1:3] == [examples_in(page)[0] for page in ("verl", "megatron")]


@runs("README", 3)
def test_readme_with_servers(examples, reader):
    sparsesync.Publisher("run").publish(toy_engine.make_checkpoint())
    with MockVllm("run").running() as first, MockVllm("run").running() as second:
        reader.stand_ins |= {"http://gpu-1:8000": first.url, "http://gpu-2:8000": second.url}
        reader.shell(examples[0], until=shows(r"(?:\nhttp\S+ +0 +0 .* ok){2}"))


@runs("monitoring", 0)
def test_monitoring(examples, reader):
    sparsesync.Publisher("run").publish(make_weights())
    reader.stand_ins[":9330"] = f":{services.free_ports()[0]}"
    reader.shell(examples[0], until=shows(r"\nhttp\S+ +0 +0 .* full .* ok"))


@runs("python", 1)
def test_python_stream(examples, reader, capsys):
    sparsesync.Publisher("run").publish(weights := make_weights(), metadata={"step": 100})
    reader.python(examples[0], sparsesync=sparsesync, store="run", weights=weights)
    assert capsys.readouterr().out.split()[::2] == ["0", "[]"]


@runs("README", 4, 5)
def test_readme(examples, reader, newest, capsys):
    library, commands = examples
    for _ in range(2):
        reader.python(library)
        assert capsys.readouterr().out.split()[1::2] == ["True"] * 3
    shutil.rmtree("run")
    assert "Deltas pay" in reader.shell(commands, until=has_reloaded(newest))


@runs("guide", 1, 2)
def test_guide_in_python(examples, reader):
    trainer, worker = examples
    model, worker_model = make_model("dense"), make_model("dense", 1, torch.bfloat16)
    make_model("dense", dtype=torch.bfloat16).save_pretrained("start")
    optimizer = torch.optim.AdamW(model.parameters())
    reader.python(trainer, model=model, train_one_step=lambda m: train_step(m, optimizer, 0))
    reader.python(
        worker,
        sparsesync=sparsesync,
        worker_model=worker_model,
        requests_paused=contextlib.nullcontext,
    )
    assert memory_bits(worker_model) == memory_bits(model.bfloat16())


@runs("guide", 0, 3, 4)
def test_guide_with_commands(examples, reader, newest):
    analyze, sync, check = examples
    assert "Deltas pay" in reader.shell(analyze)
    assert "Deltas pay" in Path("report.html").read_text()
    reader.shell(sync, until=has_reloaded(newest))
    assert reader.shell(check).count(newest) == 2


@runs("analyze", 0)
def test_analyze(examples, reader, newest):
    [example] = examples
    run("publish", "run", *sorted(Path("checkpoints").iterdir()))
    assert reader.shell(example).count("Deltas pay") == 3


@runs("python", 0)
def test_python(examples, reader):
    [example] = examples
    old, new = make_weights(), trained(make_weights())
    names = reader.python(example, sparsesync=sparsesync, old=old, new=new, weights=copy_of(old))
    assert bits_of(names["weights"]) == bits_of(new)


@runs("models", 0)
def test_models(examples, reader):
    [example] = examples
    # A folder of the same name stands in for the Hub.
    make_model("dense").save_pretrained("openai-community/gpt2")
    auto = transformers.AutoModelForCausalLM
    names = reader.python(example, sparsesync=sparsesync, torch=torch, AutoModelForCausalLM=auto)
    assert sparsesync.digest(names["worker"]) == digest_of_stream()


@runs("fp8", 0, 1)
def test_fp8(examples, reader):
    for seed, folder in enumerate(["start", "checkpoints/step-1", "checkpoints/step-2"]):
        (model := make_model("dense", seed)).save_pretrained(folder)
    reader.python(examples[0], sparsesync=sparsesync, model=model)
    assert "weight_scale_inv" in run("analyze", "run", "--json")
    reader.shell(examples[1])
    saved = load_bits(Path("fp8-model"))
    assert [f"model.layers.0.self_attn.{kind}_proj.weight_scale" in saved for kind in "qo"] == [
        True,
        False,
    ]


@runs("pytorch", 0)
def test_pytorch(examples, reader):
    [example] = examples
    model = make_model("dense")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    given = {"sparsesync": sparsesync, "torch": torch, "model": model, "optimizer": optimizer}
    names = reader.python(example, store="run", **given)
    for step in range(2):
        train_step(model, optimizer, step)
        report = names["publisher"].publish(model)
    assert (report.digest, names["tracker"].missed) == (sparsesync.digest(model.bfloat16()), [])


@runs("sharding", 0)
def test_sharding_trainers(examples, reader):
    [example] = examples
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        given = {"sparsesync": sparsesync, "torch": torch, "dist": dist, "fully_shard": fully_shard}
        reader.python(example, store="run", model=make_model("dense"), **given)
    finally:
        dist.destroy_process_group()
    assert digest_of_stream() == sparsesync.digest(make_model("dense").bfloat16())


@runs("sharding", 1)
def test_sharding_workers(examples, reader):
    [example] = examples
    matrix, live = torch.randn(4096, 1024).bfloat16(), torch.zeros(4096, 1024).bfloat16()
    sparsesync.Publisher("run", split=2).publish({"w": matrix})

    def follow(rank, group):
        given = {"rank": rank, "rows": live.chunk(2)[rank], "engine_group": group}
        reader.python(example, sparsesync=sparsesync, store="run", **given)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(follow, range(2), gloo_groups(2)))
    assert torch.equal(live, matrix)


@runs("sharding", 2, 3, 4)
def test_sharding_with_a_split(examples, reader):
    weights = {"w": torch.ones(8, 8), "a.experts.down_proj": torch.ones(2, 8, 8)}
    reader.python(examples[0], sparsesync=sparsesync, store="plain")["publisher"].publish(weights)
    reader.python(examples[1], sparsesync=sparsesync, store="mapped")
    safetensors.torch.save_file(weights, "CHECKPOINT")
    reader.shell(examples[2])
    live = torch.zeros(2, 8, 1)
    shards = {"a.experts.down_proj": sparsesync.Shard(live, (2, 8, 8), (0, 0, 3))}
    sparsesync.Subscriber("STORE", shards, only=list(shards)).sync()
    assert live.sum() == 16


@runs("stores", 0)
def test_stores_over_https(examples, reader, serve, tmp_path):
    [example] = examples
    weights, worker = make_weights(), make_weights(1)
    sparsesync.Publisher("run").publish(weights)
    Path("token").write_text("a-token\n")
    with services.tls_front(tmp_path, serve("run", token="a-token")) as (url, certificate):
        reader.stand_ins |= {
            '"https://weights.example.com/run"': f"{url!r}, ca_file={str(certificate)!r}",
            "/etc/sparsesync/": "",
        }
        sparsesync.Subscriber(reader.python(example, sparsesync=sparsesync)["store"], worker).sync()
    assert bits_of(worker) == bits_of(weights)


@runs("stores", 1)
def test_stores_on_s3(examples, reader, newest, s3):
    [example] = examples
    reader.stand_ins |= {
        "https://storage.example.com": s3["endpoint"],
        "ID=...": f"ID={s3['access_key_id']}",
        "KEY=...": f"KEY={s3['secret_access_key']}",
        "s3://bucket/run": "s3://weights/docs",
    }
    worker = make_weights(rows=2000)
    subscriber = sparsesync.Subscriber(sparsesync.open_store("s3://weights/docs", **s3), worker)
    reader.shell(example, until=lambda: subscriber.sync(wait=1) and subscriber.version == 2)
    assert sparsesync.digest(worker) == newest


@runs("stores", 2)
def test_stores_by_broadcast(examples, reader):
    [example] = examples
    weights, model = make_weights(), make_weights(1)
    with ThreadPoolExecutor(2) as pool:
        ranks = pool.map(
            lambda group: reader.python(example, group=group, model=model), gloo_groups(2)
        )
        trainer, worker = ranks
    trainer["publisher"].publish(weights)
    worker["subscriber"].sync(wait=60)
    assert bits_of(model) == bits_of(weights)


@runs("spans", 0)
def test_spans(examples, reader, s3):
    [example] = examples
    reader.environment |= {f"AWS_{name.upper()}": value for name, value in s3.items()}
    reader.stand_ins |= {"s3://bucket/run": "s3://weights/spans", "/models/base": "base"}
    weights = make_weights(rows=2000)
    base = save(Path("base/model.safetensors"), weights)
    store = sparsesync.open_store("s3://weights/spans", **s3)
    with sparsesync.Publisher(store, base=base, upload_base=False) as publisher:
        for step in range(4):
            publisher.publish(weights := trained(weights, step))
    reader.shell(example, until=lambda: "spans added: 1" in Path("output").read_text())


@runs("serving", 0)
def test_serving(examples, reader, newest):
    [example] = examples
    run("publish", "run", "checkpoints/step-3")
    trainer, relay = (f"127.0.0.1:{port}" for port in services.free_ports(2))
    reader.stand_ins |= {
        "0.0.0.0:7330 --upstream": f"{relay} --upstream",
        "0.0.0.0:7330": trainer,
        "trainer:7330": trainer,
        "relay:7330": relay,
    }
    reader.shell(example, until=lambda: "verified" in Path("output").read_text())
    assert load_bits(Path("shm/model")) == load_bits(Path("checkpoints/step-3"))


@pytest.fixture
def checkpoint(reader):
    """Publishes versions 0 to 7 for the toy engine, and gives the last."""
    weights = toy_engine.make_checkpoint()
    with sparsesync.Publisher("run") as publisher:
        for step in range(8):
            weights = toy_engine.stepped(weights, step)
            publisher.publish(weights)
    return weights


def serves(checkpoint, *servers):
    return lambda: all(
        (server.label, server.paused) == ("7", False)
        and server.generate() == server.would_generate(checkpoint)
        for server in servers
    )


@runs("engines", 0, 1, 2)
def test_engines(examples, reader, checkpoint):
    tracing, command, follower = examples
    run("pull", "run", "ckpt", "--version", 0)
    model = toy_engine.cold(toy_engine.Engine, toy_engine.make_checkpoint(9))
    reader.python(tracing, store="run", model=model, load_weights=model.load_weights)
    assert model() == toy_engine.cold(toy_engine.Engine, checkpoint)()

    with MockVllm("run").running() as one, MockVllm("run").running() as two:
        reader.stand_ins |= {"http://gpu-1:8000": one.url, "http://gpu-2:8000": two.url}
        reader.stand_ins["STORE"] = "run"
        reader.python(follower, sparsesync=sparsesync, store="run")
        assert serves(checkpoint, one)()
        reader.shell(command, until=Path("ready").exists)
        assert serves(checkpoint, one, two)()


@runs("engines", 3)
def test_adding_an_engine(examples, reader, checkpoint):
    [example] = examples
    model = toy_engine.cold(toy_engine.Engine, toy_engine.make_checkpoint(9))
    engine = SimpleNamespace(model=model, paused=False, cache={"a prefix": model()})
    reader.python(example, sparsesync=sparsesync, store="run", engine=engine)
    assert (engine.version, engine.paused, engine.cache) == ("7", False, {})
    assert model() == toy_engine.cold(toy_engine.Engine, checkpoint)()


def backends_of_the_plug_in(monkeypatch):
    """What the installed package registers when vLLM loads its plug-ins."""
    names = []
    factory = SimpleNamespace(register_engine=lambda name, *_: names.append(name))
    module = SimpleNamespace(WeightTransferEngineFactory=factory)
    monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer", module)
    for plug_in in distribution("sparsesync").entry_points.select(group="vllm.general_plugins"):
        plug_in.load()()
    return names


@runs("vllm", 1)
def test_vllm(examples, reader, checkpoint, monkeypatch):
    [example] = examples
    # tests/engines starts a real server with these two options. Here a mock takes its place.
    words = shlex.split(*lines_of(examples_in("vllm")[0]))
    transfer, additional = (
        json.loads(words[words.index(flag) + 1])
        for flag in ("--weight-transfer-config", "--additional-config")
    )
    assert transfer["backend"] in backends_of_the_plug_in(monkeypatch)
    with MockVllm(reader.stand_ins[additional["sparsesync"]["store"]]).running() as server:
        reader.stand_ins["http://127.0.0.1:8000"] = server.url
        reader.shell(example, until=serves(checkpoint, server))


@runs("sglang", 1, 2)
def test_sglang(examples, reader, checkpoint):
    reader.environment |= {"USER_KEY": "user", "ADMIN_KEY": "admin"}
    for example, store in zip(examples, ["run", None], strict=True):
        with MockSglang(store).running() as server:
            server.key, server.admin_key = "user", "admin"
            reader.stand_ins["http://127.0.0.1:30000"] = server.url
            reader.shell(example, until=serves(checkpoint, server))


@runs("trainers", 0)
def test_adding_a_trainer(examples, reader):
    sync = reader.python(examples[0], sparsesync=sparsesync)["WeightSync"]
    weights = {name: one.bfloat16() for name, one in toy_engine.make_checkpoint().items()}

    def train(group):
        return sync("run", [server.url], group, False).send(iter(weights.items()), 5)["digest"]

    with MockVllm("run").running() as server, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, gloo_groups(2))) == [sparsesync.digest(weights)] * 2
        assert server.generate() == server.would_generate(weights)


@runs("trl", 0, 1)
def test_trl(examples, reader, tmp_path):
    callback, transfer = examples
    trainer = make_trainer(tmp_path, steps=1)
    reader.python(callback, trainer=trainer)
    assert digest_of_stream() == sparsesync.digest(trainer.model, dtype=torch.bfloat16)

    # The asynchronous trainer needs a GPU, so this makes the calls that it would.
    weights = toy_engine.make_checkpoint()
    with MockVllm("other").running() as server:
        trainer.args.vllm_server_base_url = server.url
        reader.python(transfer, sparsesync=sparsesync, trainer=trainer, store="other")
        trainer.weight_transfer.init_weight_transfer()
        trainer.weight_transfer.send_weights(weights.items())
        trainer.weight_transfer.destroy()
        assert server.generate() == server.would_generate(weights)
