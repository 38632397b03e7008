"""The plug-in's own logic, on stand-ins for vLLM's modules. They prove only our own side.

Whether vLLM still has these names, and reloads as we think, is for tests/engines to show.
"""

import contextlib
import gc
import importlib.metadata
import json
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
        "version": {"__version__": "0.36.0"},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, f"vllm.{name}", SimpleNamespace(**members))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    [entry] = importlib.metadata.entry_points(group="vllm.general_plugins", name="sparsesync")
    entry.load()()
    kind = pkgutil.resolve_name(":".join(registry["sparsesync"]))

    def start(model, options, checkpoint="no/such-model", *, offload=0, name="one", **parallel):
        defaults = {"enable_eplb": False, "world_size": 1, "data_parallel_size": 1}
        config = SimpleNamespace(
            additional_config={"sparsesync": options},
            instance_id=name,
            load_config=None,
            model_config=SimpleNamespace(model=checkpoint, revision=None, hf_text_config=None),
            offload_config=SimpleNamespace(
                uva=SimpleNamespace(cpu_offload_gb=offload),
                prefetch=SimpleNamespace(offload_group_size=0),
            ),
            speculative_config=None,
            parallel_config=SimpleNamespace(
                **defaults | parallel, worker_cls=type("Worker", (), {})
            ),
        )
        return kind(None, config, model.last.weight.device, model)

    yield SimpleNamespace(start=start, reload=reload, loader=loader)
    for name in ("_transfer", "_reload"):
        sys.modules.pop(f"sparsesync.vllm.{name}", None)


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
    assert (model.calls, engine.rank.ask()["is_updating"]) == ([], False)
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


def test_replicas_share_a_private_folder_until_the_last_has_gone(vllm, tmp_path, store):
    (tmp_path / "sparsesync-server-killed").mkdir()
    replicas = [
        vllm.start(cold(Engine, make_checkpoint()), {"store": str(store)}, name=f"one_dp{number}")
        for number in range(2)
    ]
    [folder] = tmp_path.glob("sparsesync-server-*")
    assert (folder.name, folder.stat().st_mode & 0o777) == ("sparsesync-server-one", 0o700)
    replicas[0].shutdown()  # vLLM also calls it on a server that goes on serving.
    while replicas:
        assert folder.exists()
        replicas.pop()
        gc.collect()
    assert not folder.exists()


def test_options_may_come_from_the_environment(vllm, store, monkeypatch):
    sparsesync.Publisher(store).publish(weights := make_checkpoint(1))
    monkeypatch.setenv("SPARSESYNC_ENGINE_OPTIONS", json.dumps({"store": str(store)}))
    update(vllm.start(model := cold(Engine, make_checkpoint()), {}))
    assert model() == cold(Engine, weights)()
    monkeypatch.setenv("SPARSESYNC_ENGINE_OPTIONS", str(store))
    with pytest.raises(ValueError, match="must be a JSON object"):
        vllm.start(model, {})


def test_a_load_format_with_no_checkpoint_starts(vllm, store):
    def refuse(*_):
        raise NotImplementedError

    vllm.loader.get_all_weights = refuse
    sparsesync.Publisher(store).publish(weights := make_checkpoint(1))
    update(vllm.start(model := Engine(), {"store": str(store)}))
    assert model() == cold(Engine, weights)()


def test_a_release_that_is_too_old_is_refused_by_name(vllm):
    sys.modules["vllm.version"].__version__ = "0.23.1"
    del sys.modules["sparsesync.vllm._transfer"]
    with pytest.raises(sparsesync.UnsupportedError, match=r"vLLM 0\.23\.1\. It needs 0\.24"):
        importlib.import_module("sparsesync.vllm._transfer")


def test_what_cannot_work_is_refused_at_the_start(vllm, store):
    model, options = cold(Engine, make_checkpoint()), {"store": str(store)}
    with pytest.raises(ValueError, match="needs --additional-config"):
        vllm.start(model, {})
    with pytest.raises(ValueError, match="no option 'thread'"):
        vllm.start(model, options | {"thread": 2})
    with pytest.raises(sparsesync.UnsupportedError, match="Drop --enable-eplb"):
        vllm.start(model, options, enable_eplb=True)
    with pytest.raises(sparsesync.UnsupportedError, match="Drop --cpu-offload-gb"):
        vllm.start(model, options, offload=4)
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
