import json
import re
from typing import Any

from sparsesync import _core
from sparsesync._delta import digest
from sparsesync._errors import UnsupportedError
from sparsesync._providers import BlockProvider, WeightsView
from sparsesync.torch._module import ModuleProvider
from sparsesync.torch._peft import NamedTensors, base_model, plain_tensors
from sparsesync.torch._wholeness import own_tensors, require_no_flat_pieces

_KEY = "peft_adapter"
# The settings that change what the same tensors compute.
_SETTINGS = (
    "r",
    "lora_alpha",
    "use_rslora",
    "use_dora",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
)


def adapter(model: Any, *, dtype: object = None) -> WeightsView:
    """The active LoRA adapter of a model, under the names that save_pretrained gives it.

    Each version carries the adapter's config and the digest of the frozen base, and a worker that
    passes adapter(its_model) refuses one that differs in either. The base is digested as cast to
    `dtype`, for where the trainer holds it in more bits than the workers do.
    """
    return _Adapter(model, dtype)


class _Adapter(WeightsView):
    def __init__(self, root: Any, dtype: object) -> None:
        from peft.tuners.lora import LoraLayer

        model = base_model(root)
        layers = (module for module in model.modules() if isinstance(module, LoraLayer))
        active = sorted({name for layer in layers for name in layer.active_adapters})
        if len(active) != 1:
            raise UnsupportedError(f"the active adapters are {active}. Activate exactly one.")
        self.root, self.model = root, model
        self.name: str = active[0]
        self.config = model.peft_config[self.name]
        self._dtype = dtype
        self.identity = (model, self.name, dtype)

    def provider(self, *, is_live: bool) -> BlockProvider:
        return _AdapterProvider(self, is_live=is_live)

    def stamp(self, group: Any, threads: int, timeout: float | None) -> dict[str, Any]:
        base = digest(_Base(self), group=group, dtype=self._dtype, threads=threads, timeout=timeout)
        settings = {name: getattr(self.config, name) for name in _SETTINGS}
        return {_KEY: {"base_digest": base, "config": settings}}

    def side_files(self) -> dict[str, str]:
        config = self.config.to_dict() | {"inference_mode": True}
        return {"adapter_config.json": json.dumps(config, indent=2, sort_keys=True, default=sorted)}

    def object_to(self, stamp: dict[str, Any], metadata: dict[str, Any]) -> str | None:
        mine, theirs = stamp[_KEY], metadata.get(_KEY)
        if not isinstance(theirs, dict) or not isinstance(theirs.get("config"), dict):
            return "the version does not name its base. Publish sparsesync.torch.adapter(model)."
        if theirs.get("base_digest") != mine["base_digest"]:
            return (
                f"wrong base: the adapter was trained on the digest {theirs.get('base_digest')!r}, "
                f"but this base has {mine['base_digest']!r}. Load the trainer's base, or give "
                "adapter() a dtype if only that differs."
            )
        for name, value in mine["config"].items():
            if (wanted := theirs["config"].get(name)) != value:
                return (
                    f"the adapter has {name}={wanted!r}, but here it is {value!r}. Use its config."
                )
        return None

    def saved_name(self, name: str) -> str | None:
        """None for a tensor that is not the adapter's."""
        own = re.escape(self.name)
        for pattern, saved in (
            (rf"(\.lora_magnitude_vector)\.{own}\.weight$", r"\1"),
            (rf"(\.lora_\w+)\.{own}(?=\.|$)", r"\1"),
            (rf"\.modules_to_save\.{own}(?=\.)", ""),
        ):
            if re.search(pattern, name):
                return re.sub(pattern, saved, name)
        if re.search(r"\.(lora_\w+|modules_to_save|original_module)\.", name):
            return None
        return name if self.trains_bias(name, is_in_layer=".base_layer." in name) else None

    def trains_bias(self, name: str, *, is_in_layer: bool) -> bool:
        trains = self.config.bias == "all" or (self.config.bias == "lora_only" and is_in_layer)
        return trains and name.endswith("bias")


class _AdapterProvider(ModuleProvider):
    def __init__(self, owner: _Adapter, *, is_live: bool) -> None:
        super().__init__(owner.model, is_live=is_live, root=owner.root, has_checkpoint_names=False)
        self._owner = owner

    def tensors(self) -> NamedTensors:
        require_no_flat_pieces(self._root)
        for path, module in self.module.named_modules(remove_duplicate=False):
            if self._is_live and getattr(module, "merged_adapters", None):
                raise UnsupportedError(
                    f"the adapter is merged into {path!r}, where an update would not reach it. "
                    "Unmerge it, or publish merged(model)."
                )
            for name, tensor in own_tensors(module, f"{path}." if path else ""):
                name = f"base_model.model.{_core.checkpoint_name(name)}"
                if (saved := self._owner.saved_name(name)) is not None:
                    yield saved, tensor


class _Base(WeightsView):
    def __init__(self, owner: _Adapter) -> None:
        self._owner = owner

    def provider(self, *, is_live: bool) -> BlockProvider:
        return _BaseProvider(self._owner)


class _NoFacts:
    """The digest of a base is stored with each version, so all its floats are cast, as ever."""

    def is_exact(self, name: str) -> bool:
        return False

    is_own = is_wide = is_unused = is_optional = is_rearranged = is_exact

    def shard_names(self, name: str) -> list[str]:
        return [name]

    def config_files(self) -> dict[str, str]:
        return {}


class _BaseProvider(ModuleProvider):
    def __init__(self, owner: _Adapter) -> None:
        super().__init__(owner.model, is_live=False, root=owner.root)
        self._owner = owner
        self.facts = _NoFacts()

    def tensors(self) -> NamedTensors:
        def of_layer(layer: Any, prefix: str) -> NamedTensors:
            if layer.merged:
                raise UnsupportedError(f"the adapter is merged into {prefix[:-1]!r}. Unmerge it.")
            for name, tensor in own_tensors(layer.get_base_layer(), prefix):
                if not self._owner.trains_bias(name, is_in_layer=True):
                    yield name, tensor

        for name, tensor in plain_tensors(self.module, "", of_layer, takes_trained_copies=False):
            if self._owner.trains_bias(name, is_in_layer=False):
                continue
            if tensor.requires_grad:
                raise UnsupportedError(
                    f"{name!r} is trained, but is not in the adapter. Name its module in "
                    "modules_to_save, or use merged()."
                )
            yield name, tensor
