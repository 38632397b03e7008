"""An inference engine as a Subscriber's weights."""

from collections.abc import Iterable
from typing import Any

from sparsesync import _core
from sparsesync._arrays import Block, blocks_of, in_elements
from sparsesync._providers import BlockProvider, Engine
from sparsesync._weights import is_module
from sparsesync.torch._layers import Slot, extras_of, layout_of, lineage
from sparsesync.torch._routes import Plan, Route
from sparsesync.torch._tracing import LoadWeights, Tracer


class Traced(Engine):
    def __init__(self, model: Any, load_weights: LoadWeights, frozen: tuple[str, ...]) -> None:
        self._model, self._tracer = model, Tracer(model, load_weights, frozen)
        #: For each tensor of the stream. It is empty until the first commit.
        self.routes: dict[str, Route] = {}

    def engine_provider(self) -> BlockProvider:
        return EngineProvider(self._model, self._tracer, self.routes)


def traced(model: Any, load_weights: LoadWeights, *, frozen: Iterable[str] = ()) -> Traced:
    """An engine's model, whose parameters need not have the checkpoint's names or layout.

    `load_weights` takes (name, tensor) pairs and does the engine's whole reload, post-processing
    included. The first commit runs it, and watches where each element goes. Later ones write only
    the changed elements, and call it just for tensors that cannot be patched. `frozen` names the
    model's tensors or modules that no version changes. docs/engines.md has the rest.
    """
    if not is_module(model):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if not callable(load_weights) or is_module(load_weights):
        raise TypeError("load_weights must be a function that takes (name, tensor) pairs")
    if isinstance(frozen, str):
        raise TypeError(f"frozen must be a list of names, such as [{frozen!r}]")
    return Traced(model, load_weights, tuple(frozen))


class EngineProvider(BlockProvider):
    """The Python half of the loader in python/bindings/engines.cc."""

    def __init__(self, model: Any, tracer: Tracer, routes: dict[str, Route]) -> None:
        self._model, self._tracer, self._routes = model, tracer, routes
        self._plan: Plan | None = None
        self._is_confirmed = False
        self._kinds: dict[str, tuple[str, list[int]]] = {}
        self.read_by_reload: list[str] = []
        self._layouts: dict[Slot, object] = {}
        self._modules: dict[str, Any] = {}
        self._extras: dict[str, set[str]] = {}  # Of the patched layers, and those around them.
        self._lazy_layers: set[str] = set()
        self._plan_name = "0"  # Another plan cuts the same parameters into other blocks.

    def trace(self, tensors: _core.TensorReader, names: list[str], is_subset: bool) -> None:
        self._tracer.rehearse(tensors, names, is_subset)
        self._plan, self._is_confirmed = None, False
        self._kinds = {name: tensors.describe(name) for name in names}
        self._adopt(self._tracer.trace(tensors, names, self._lazy_layers))

    def confirm_all_but(self, names: list[str]) -> None:
        assert self._plan is not None
        if names:
            self._plan.doubt_all(f"after a load, {names[0]!r} was not where the trace said")
            self._adopt(self._plan)
        self._is_confirmed = True
        self._routes.clear()
        self._routes.update(self._plan.routes())

    def reloaded(self) -> list[str] | None:
        return list(self._plan.doubts) if self._plan and self._is_confirmed else None

    def reload(self, tensors: _core.TensorReader, changed: list[str]) -> None:
        assert self._plan is not None
        self._tracer.load(tensors, self._plan.to_reload(changed))

    def blocks(self) -> list[Block]:
        if self._plan is None or not self._is_as_traced():
            self._plan = None
            return []
        plan, wholes = self._plan, {s: blocks_of(str(s), s.weight())[0] for s in self._layouts}
        return [block for name in plan.patched() for block in self._cut(plan, name, wholes)]

    def arrays(self) -> Iterable[tuple[str, Any]] | None:
        if self._plan is None or not self._layouts or not self._is_as_traced():
            return None
        return [(self._plan_name, slot.weight()) for slot in self._layouts]

    def _adopt(self, plan: Plan) -> None:
        self._plan_name = str(int(self._plan_name) + 1)
        self._plan, self.read_by_reload = plan, plan.to_reload(plan.doubts)
        slots = {slot: None for name in plan.patched() for slot, _ in plan.pieces[name]}
        self._layouts = {slot: layout_of(slot.weight()) for slot in slots}
        self._modules = dict(self._model.named_modules())
        around = {path for slot in slots for path in lineage(slot.path)}
        self._extras = {path: self._float_extras(path) for path in around}

    def _is_as_traced(self) -> bool:
        if dict(self._model.named_modules()) != self._modules:
            return False
        grown = {path for path, had in self._extras.items() if not self._float_extras(path) <= had}
        self._lazy_layers |= grown
        return not grown and all(
            layout_of(slot.weight()) == had for slot, had in self._layouts.items()
        )

    def _float_extras(self, path: str) -> set[str]:
        module = self._modules[path]
        numbers = {name for name, value in tuple(vars(module).items()) if type(value) is float}
        return numbers | {name for name, one in extras_of(module) if one.is_floating_point()}

    def _cut(self, plan: Plan, name: str, wholes: dict[Slot, Block]) -> Iterable[Block]:
        dtype, cells = self._kinds[name]
        for slot, piece in plan.pieces[name]:
            whole = wholes[slot]
            yield whole._replace(
                name=name,
                address=whole.address + piece.start * piece.width,
                dtype=dtype,
                extent=piece.extent,
                byte_strides=[stride * piece.width for stride in piece.strides],
                whole_shape=in_elements(cells, dtype),
                offset=in_elements(piece.offset, dtype),
            )
