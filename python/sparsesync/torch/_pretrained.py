"""What a transformers model declares about its own tensors, and about those of its checkpoints."""

import copy
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from sparsesync import _core
from sparsesync._errors import advise
from sparsesync.torch._checkpoint_names import CheckpointNames

# from_pretrained drops these of any model, which once saved them.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.masked_bias$")


class PretrainedFacts:
    """ModelFacts. A name is a checkpoint's unless it is said otherwise."""

    def __init__(self, model: Any, names: CheckpointNames) -> None:
        self._model, self._names = model, names

    def is_exact(self, name: str) -> bool:
        declared = getattr(self._model, "_keep_in_fp32_modules_strict", None) or ()
        patterns = [glob.replace("*", ".*") for glob in declared]
        return bool(patterns) and _matches(patterns, self._names.name_in_memory(name))

    def is_unused(self, name: str) -> bool:
        """Another part of a layer would change what the layer computes, so that must be declared."""
        declared = self._model._keys_to_ignore_on_load_unexpected or ()
        if _matches([*declared, *_OLD_BUFFERS], name):
            return True
        *path, _ = name.removeprefix(f"{self._model.base_model_prefix}.").split(".")
        for depth, piece in enumerate(path):
            if ".".join(path[: depth + 1]) not in self._saved_modules:
                if piece.isdigit():
                    return self._is_draft_layer(int(piece))
                return not any(map(str.isdigit, path[:depth]))
        return False

    def is_optional(self, name: str) -> bool:
        """It is not in a numbered layer, and no other tensor stands for it."""
        own = self._names.name_in_memory(name)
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
                f"{names}: sent as in memory, and not as save_pretrained rearranges them. Models can "
                "follow this stream, but for a mirror, publish saved checkpoints.",
                stacklevel=4,
            )
            return {}
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__.removeprefix("FSDP")]
        config.dtype = self._model.dtype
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

    @cached_property
    def _saved_modules(self) -> set[str]:
        prefix = f"{self._model.base_model_prefix}."
        paths = [
            saved.removeprefix(prefix).split(".")
            for name in self._names.names_in_memory
            for saved in self._names.saved_names(name)
        ]
        return {".".join(path[:depth]) for path in paths for depth in range(1, len(path))}

    def _is_draft_layer(self, number: int) -> bool:
        """Some checkpoints number their MTP layers on from the model's own."""
        config = self._model.config.get_text_config()
        first = getattr(config, "num_hidden_layers", 0)
        return bool(first <= number < first + (getattr(config, "num_nextn_predict_layers", 0) or 0))


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
