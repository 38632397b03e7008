"""The checkpoint engine "sparsesync", which verl finds by itself. docs/verl.md has the rest."""

import sys
from importlib.machinery import PathFinder
from typing import Any

_ENGINES = "verl.checkpoint_engine"


def _register() -> None:
    from sparsesync.verl import _engine, _manager

    _engine.register()
    _manager.register()


class _AfterImport:
    """verl loads its plug-ins in every process, where its engines would bring in all of vLLM."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == _ENGINES else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = exec_module
        return spec


if _ENGINES in sys.modules:
    _register()
else:
    sys.meta_path.insert(0, _AfterImport())
