import os
import sys
from collections.abc import Callable

from sparsesync import _core
from sparsesync._errors import UnsupportedError


def _load_renderer() -> Callable[[str], str]:
    try:
        from sparsesync._report import render
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"--html needs {error.name}, from the 'report' extra. "
            "Run: pip install matplotlib jinja2"
        ) from None
    return render


def main() -> int:
    return _core.run_command([os.fsencode(word) for word in sys.argv[1:]], _load_renderer)


if __name__ == "__main__":
    sys.exit(main())
