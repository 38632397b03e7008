"""Imports Megatron-Bridge's real mappings, around an empty Transformer Engine."""

import megatron_models as models

# isort: split
import importlib
import importlib.machinery
import importlib.util
import sys
import types
from pathlib import Path
from unittest import mock

import transformers

from sparsesync.megatron import _names


class _EmptyEngine:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "transformer_engine":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        def anything(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {}) if name[0].isupper() else mock.MagicMock()

        module = types.ModuleType(spec.name)
        module.__getattr__, module.__version__ = anything, "2.9.0"
        return module

    def exec_module(self, _):
        pass


sys.meta_path.append(_EmptyEngine())
# These packages would import every model, with all that each needs.
_ROOT = Path(importlib.util.find_spec("megatron.bridge").origin).parent
for _folder in ("", "models", "models/deepseek", "models/llama", "models/mistral", "models/qwen"):
    _name = f"megatron.bridge.{_folder.replace('/', '.')}".rstrip(".")
    sys.modules[_name] = types.ModuleType(_name)
    sys.modules[_name].__path__ = [str(_ROOT / _folder)]
for _kind in models.CONFIGS:
    _family = next(one for one in ("deepseek", "llama", "mistral", "qwen") if one in _kind)
    importlib.import_module(f"megatron.bridge.models.{_family}.{_kind}_bridge")
AutoBridge = importlib.import_module("megatron.bridge.models.conversion.auto_bridge").AutoBridge
sys.modules["megatron.bridge"].AutoBridge = AutoBridge


def compare(_):
    for kind in sorted(_names._KNOWN_TYPES):
        config = models.config_of(kind, num_nextn_predict_layers=1)
        config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
        registry, ours = (
            AutoBridge.from_hf_config(config)._model_bridge.mapping_registry(),
            _names.lookup_for(config),
        )
        own = [one.megatron_param.replace("*", "3", 1).replace("*", "12") for one in registry]
        assert "decoder.layers.3.self_attention.linear_proj.weight" in own
        assert any(name.endswith("layer_norm_weight") for name in own)
        if kind != "deepseek_v3":  # Only its MTP layers are ours to know.
            own = [name for name in own if not name.startswith("mtp.")]
        wrong = []
        for name in set(own) - {"mtp.final_layernorm.weight"}:  # No model has that one.
            theirs = registry.megatron_to_hf_lookup(name).hf_param
            names = tuple(theirs.values()) if isinstance(theirs, dict) else (theirs,)
            if (rule := ours(name)) is None or rule.names != names:
                wrong.append((name, rule, names))
        assert wrong == [], wrong
