"""Every example in the docs. test_install.py has those of the pages on installing and C++."""

import contextlib
import json
import re
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import services
import sparsesync
import toy_engine
from groups import gloo_groups
from grpo_trainer import make_trainer
from helpers import ROOT, bits_of, copy_of, load_bits, make_weights, run, save, trained
from mock_servers import MockSglang, MockVllm
from models import make_model, memory_bits, train_step
from pages import PAGES, Reader, examples_in, lines_of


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


def digest_of_stream(store="run"):
    return json.loads(run("log", store, "--json"))["versions"][-1]["digest"]


def test_every_page_with_an_example_is_run():
    tests = "".join((ROOT / f"tests/python/test_{n}.py").read_text() for n in ("docs", "install"))
    with_examples = {page.stem for page in PAGES if examples_in(page.stem)}
    assert set(re.findall(r'examples_in\("(\w+)"\)', tests)) == with_examples


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in headings]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)


def test_readme(reader, newest, capsys):
    # test_demo.py runs the demo.
    _make, library, commands = examples_in("README")
    for _ in range(2):
        reader.python(library)
        assert capsys.readouterr().out.split()[1::2] == ["True"] * 3
    shutil.rmtree("run")
    assert "Deltas pay" in reader.shell(commands, until=has_reloaded(newest))


def test_guide_in_python(reader):
    _, trainer, worker, *_ = examples_in("guide")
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


def test_guide_with_commands(reader, newest):
    analyze, _, _, sync, check = examples_in("guide")
    assert "Deltas pay" in reader.shell(analyze)
    assert "Deltas pay" in Path("report.html").read_text()
    reader.shell(sync, until=has_reloaded(newest))
    assert reader.shell(check).count(newest) == 2


def test_analyze(reader, newest):
    [example] = examples_in("analyze")
    run("publish", "run", *sorted(Path("checkpoints").iterdir()))
    assert reader.shell(example).count("Deltas pay") == 3


def test_python(reader):
    [example] = examples_in("python")
    old, new = make_weights(), trained(make_weights())
    names = reader.python(example, sparsesync=sparsesync, old=old, new=new, weights=copy_of(old))
    assert bits_of(names["weights"]) == bits_of(new)


def test_pytorch(reader):
    [example] = examples_in("pytorch")
    model = make_model("dense")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    given = {"sparsesync": sparsesync, "torch": torch, "model": model, "optimizer": optimizer}
    names = reader.python(example, store="run", **given)
    for step in range(2):
        train_step(model, optimizer, step)
        report = names["publisher"].publish(model)
    assert (report.digest, names["tracker"].missed) == (sparsesync.digest(model.bfloat16()), [])


def test_sharding_trainers(reader):
    example, _ = examples_in("sharding")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        given = {"sparsesync": sparsesync, "torch": torch, "dist": dist, "fully_shard": fully_shard}
        reader.python(example, store="run", model=make_model("dense"), **given)
    finally:
        dist.destroy_process_group()
    assert digest_of_stream() == sparsesync.digest(make_model("dense").bfloat16())


def test_sharding_workers(reader):
    _, example = examples_in("sharding")
    matrix, live = torch.randn(4096, 1024).bfloat16(), torch.zeros(4096, 1024).bfloat16()
    sparsesync.Publisher("run").publish({"w": matrix})

    def follow(rank, group):
        given = {"rank": rank, "rows": live.chunk(2)[rank], "engine_group": group}
        reader.python(example, sparsesync=sparsesync, store="run", **given)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(follow, range(2), gloo_groups(2)))
    assert torch.equal(live, matrix)


def test_stores_over_https(reader, serve, tmp_path):
    example, _, _ = examples_in("stores")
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


def test_stores_on_s3(reader, newest, s3):
    _, example, _ = examples_in("stores")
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


def test_stores_by_broadcast(reader):
    _, _, example = examples_in("stores")
    weights, model = make_weights(), make_weights(1)
    with ThreadPoolExecutor(2) as pool:
        ranks = pool.map(
            lambda group: reader.python(example, group=group, model=model), gloo_groups(2)
        )
        trainer, worker = ranks
    trainer["publisher"].publish(weights)
    worker["subscriber"].sync(wait=60)
    assert bits_of(model) == bits_of(weights)


def test_serving(reader, newest):
    [example] = examples_in("serving")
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
        (server.label, server.is_paused) == ("7", False)
        and server.generate() == server.would_generate(checkpoint)
        for server in servers
    )


def test_engines(reader, checkpoint):
    tracing, command, follower = examples_in("engines")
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


def test_vllm(reader, checkpoint):
    [example] = examples_in("vllm")
    # tests/engines starts a real server with these two options. Here a mock takes its place.
    server_line, follower_line = lines_of(example)
    words = shlex.split(server_line)
    transfer, additional = (json.loads(words[words.index(flag) + 1]) for flag in words[-4::2])
    assert transfer == {"backend": "sparsesync"}
    with MockVllm(reader.stand_ins[additional["sparsesync"]["store"]]).running() as server:
        reader.stand_ins["http://127.0.0.1:8000"] = server.url
        reader.shell(follower_line, until=serves(checkpoint, server))


def test_sglang(reader, checkpoint):
    [example] = examples_in("sglang")
    with MockSglang().running() as server:
        reader.stand_ins["http://127.0.0.1:30000"] = server.url
        reader.shell(example, until=serves(checkpoint, server))


def test_trl(reader, tmp_path):
    callback, transfer = examples_in("trl")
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
