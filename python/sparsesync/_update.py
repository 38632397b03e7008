import json
import logging
from typing import Any

from sparsesync import _core, _log
from sparsesync._weights import EngineTarget, LiveTarget

_PHASES = ", ".join(f"{name} %({name}_seconds).3f s" for name in ("fetch", "verify", "commit"))


class UpdateInfo:
    """What an update leads to, and what it has cost. docs/python.md describes the attributes."""

    def __init__(self, info: _core.UpdateInfo) -> None:
        self.version: int = info.version
        self.digest: str = info.digest
        self.metadata: dict[str, Any] = json.loads(info.metadata)
        self.kind: str = info.kind
        self.changed_tensors: list[str] = info.changed_tensors
        self.repaired_tensors: list[str] = info.repaired_tensors
        self.undoable: bool = info.undoable
        self._take_costs(info)

    def _take_costs(self, info: _core.UpdateInfo) -> None:
        self.bytes: int = info.bytes
        self.backend: str = info.backend
        self.bus_bytes: int = info.bus_bytes
        self.fetch_seconds: float = info.fetch_seconds
        self.verify_seconds: float = info.verify_seconds
        self.commit_seconds: float = info.commit_seconds

    def _log(self, event: str) -> None:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        text = f"{event} version %(version)d (%(kind)s): %(bytes)d bytes, {_PHASES}"
        if self.repaired_tensors:
            fields["overwritten"] = _core.quote_some(self.repaired_tensors)
            text += ". Something had overwritten %(overwritten)s."
        _log.note(event, text, fields, logging.WARNING if self.kind == "repair" else logging.INFO)

    def __repr__(self) -> str:
        facts = f"version={self.version}, digest={self.digest!r}, bytes={self.bytes}"
        return f"{type(self).__name__}({facts})"


class Update(UpdateInfo):
    """A version that has been fetched, decoded and verified against the live weights."""

    def __init__(self, update: _core.Update, target: LiveTarget | EngineTarget) -> None:
        super().__init__(update.info())
        self._core = update
        self._target = target

    def commit(self, *, timeout: float | None = None) -> None:
        """Writes the changed elements. Nothing may read the weights meanwhile."""
        self._core.commit(timeout)
        self._take_costs(self._core.info())
        self._log("committed")

    def undo(self, *, timeout: float | None = None) -> None:
        """Takes back the commit, if it is still the newest."""
        self._core.undo(timeout)
        self._take_costs(self._core.info())
        _log.note("undone", "undid version %(version)d", {"version": self.version})
