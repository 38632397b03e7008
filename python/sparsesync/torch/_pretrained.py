"""What a transformers model declares about its own tensors, and about those of its checkpoints."""

import contextlib
import copy
import re
import weakref
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from sparsesync import _core
from sparsesync._errors import advise
from sparsesync.torch._checkpoint_names import CheckpointNames

# from_pretrained drops these of any model, which once saved them.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")
_fp32_names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class PretrainedFacts:
    """ModelFacts. A name is a checkpoint's unless it is said otherwise."""

    def __init__(self, model: Any, names: CheckpointNames) -> None:
        self._model, self._names = model, names

    def is_own(self, name: str) -> bool:
        return self._without_prefix(name) in self._saved_names

    def is_exact(self, name: str) -> bool:
        declared = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
        patterns = [glob.replace("*", ".*") for glob in declared]
        return bool(patterns) and _matches(patterns, self._names.name_in_memory(name))

    def is_wide(self, name: str) -> bool:
        if self._dtype == torch.float32:
            return False
        own = self._names.name_in_memory(name)
        built = _built_in_fp32(self._model, self._dtype)
        return self.is_exact(name) or self._without_prefix(own) in built

    def is_unused(self, name: str) -> bool:
        """Another part of a layer would change what it computes, so that must be declared."""
        declared = self._model._keys_to_ignore_on_load_unexpected or ()
        if _matches([*declared, *_OLD_BUFFERS], name):
            return True
        *path, _ = self._without_prefix(name).split(".")
        for depth, piece in enumerate(path):
            if ".".join(path[: depth + 1]) not in self._saved_modules:
                if piece.isdigit():
                    return self._is_draft_layer(int(piece))
                return not any(map(str.isdigit, path[:depth]))
        return False

    def is_optional(self, name: str) -> bool:
        """It is not in a numbered layer, and no other tensor stands for it."""
        own = self._names.name_in_memory(name)
        if not self.is_own(name):
            return False
        if _matches(self._model._keys_to_ignore_on_load_missing or (), own):
            return True
        is_tied = _matches(self._model._tied_weights_keys or (), own)
        return not is_tied and not any(map(str.isdigit, own.split(".")))

    def is_rearranged(self, name: str) -> bool:
        return name in self._names.rearranged

    def shard_names(self, name: str) -> list[str]:
        return self._names.saved_names(name)

    def config_files(self) -> dict[str, str]:
        if self._names.rearranged:
            names = _core.quote_some(sorted(self._names.rearranged))
            advise(
                f"{names}: sent as in memory, and not as save_pretrained rearranges them. "
                "Models can follow this stream, but for a mirror, publish saved checkpoints.",
                stacklevel=4,
            )
            return {}
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__.removeprefix("FSDP")]
        config.dtype = self._dtype
        configs = {"config.json": config}
        if self._model.can_generate():
            configs["generation_config.json"] = self._model.generation_config
        files = {}
        for name, one in configs.items():
            try:
                files[name] = one.to_json_string()
            except (TypeError, ValueError) as error:
                advise(
                    f"the stream gets no {name}, since it cannot be saved: {error}", stacklevel=4
                )
        return files

    def _without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self._model.base_model_prefix}.")

    @cached_property
    def _dtype(self) -> Any:
        """A model's own `dtype` is its first parameter's, which some classes keep in FP32."""
        own, declared = self._model.dtype, getattr(self._model.config, "dtype", None)
        others = (parameter.dtype for parameter in self._model.parameters())
        return declared if own == torch.float32 and declared in others else own

    @cached_property
    def _saved_names(self) -> set[str]:
        names = self._names
        return {
            self._without_prefix(n) for own in names.names_in_memory for n in names.saved_names(own)
        }

    @cached_property
    def _saved_modules(self) -> set[str]:
        paths = [name.split(".") for name in self._saved_names]
        return {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}

    def _is_draft_layer(self, number: int) -> bool:
        """Some checkpoints number their MTP layers on from the model's own."""
        config = self._model.config.get_text_config()
        first = getattr(config, "num_hidden_layers", 0)
        return bool(first <= number < first + (getattr(config, "num_nextn_predict_layers", 0) or 0))


def _built_in_fp32(model: Any, dtype: Any) -> set[str]:
    """What the class itself makes FP32 in a 16-bit model, as opposed to a trainer's own upcasts."""
    if model not in _fp32_names:
        from transformers.modeling_utils import set_zero3_state

        kind: Any = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
        tensors = {}
        # A class with a constructor of its own cannot be asked. ZeRO-3 must not partition this one.
        with contextlib.suppress(Exception), torch.device("meta"), set_zero3_state():
            tensors = kind._from_config(copy.deepcopy(model.config), dtype=dtype).state_dict()
        prefix = f"{model.base_model_prefix}."
        _fp32_names[model] = {
            n.removeprefix(prefix) for n, t in tensors.items() if t.dtype == torch.float32
        }
    return _fp32_names[model]


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
