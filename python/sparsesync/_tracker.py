import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from sparsesync import _core
from sparsesync._options import thread_count
from sparsesync._providers import WeightsView
from sparsesync._weights import LiveTarget, MutableWeights, Weights, is_module, open_source


class Tracker:
    """Notes what changes in `weights`, so that a Publisher needs no copy of them.

    Pass it as the Publisher's `tracker`, and make each write through step(), attach() or cast().
    A write that goes around it is caught at publish, and that tensor is sent whole.
    """

    def __init__(self, weights: MutableWeights, *, threads: int | None = None) -> None:
        self._weights = weights
        self._core = _core.Tracker(thread_count(threads))

    @contextlib.contextmanager
    def step(self, part: MutableWeights | None = None) -> Iterator[None]:
        """Surrounds a write to the weights, or to a `part` of them, which is copied meanwhile."""
        weights = self._weights if part is None else self._named_alike(part)
        self._begin_step(weights)
        try:
            yield
        finally:
            self._end_step(weights)

    def attach(self, optimizer: Any) -> contextlib.ExitStack:
        """Surrounds each step() of a torch or Megatron optimizer, until the result is closed."""
        hooks = contextlib.ExitStack()
        if not hasattr(optimizer, "register_step_pre_hook"):
            hooks.callback(setattr, optimizer, "step", optimizer.step)
            optimizer.step = self.step()(optimizer.step)
            return hooks
        for register, half in (
            (optimizer.register_step_pre_hook, self._begin_step),
            (optimizer.register_step_post_hook, self._end_step),
        ):
            hooks.enter_context(register(lambda *_, half=half: half(self._weights)))
        return hooks

    def cast(self, master: Weights) -> None:
        """Casts master weights into the tracked ones of the same names, with no copy of either."""
        working = LiveTarget(self._weights)
        source = open_source(self._named_alike(master) if isinstance(master, Mapping) else master)
        self._core.cast(source, working.core)

    @property
    def bytes(self) -> int:
        """The memory that it holds between steps."""
        return self._core.bytes()

    @property
    def missed(self) -> list[str]:
        """The tensors that the newest publish had to send whole."""
        return self._core.missed()

    def _begin_step(self, weights: MutableWeights) -> None:
        self._core.begin_step(open_source(weights))

    def _end_step(self, weights: MutableWeights) -> None:
        if isinstance(weights, WeightsView):
            weights.finish_step()
        self._core.end_step(open_source(weights))

    def _named_alike(self, tensors: MutableWeights) -> MutableWeights:
        if not is_module(self._weights):
            return tensors
        from sparsesync.torch._module import SubsetView

        return SubsetView(self._weights, tensors)
