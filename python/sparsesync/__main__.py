import os
import sys
from collections.abc import Callable

from sparsesync import _core
from sparsesync._errors import UnsupportedError
from sparsesync._hub import find_checkpoint


def _load_renderer() -> Callable[[str], str]:
    try:
        from sparsesync._report import render
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f"--html needs {error.name}, from the 'report' extra. "
            "Run: pip install matplotlib jinja2"
        ) from None
    return render


def _find_on_hub(text: bytes) -> bytes:
    return os.fsencode(find_checkpoint(os.fsdecode(text)))


def main() -> int:
    words = [os.fsencode(word) for word in sys.argv[1:]]
    return _core.run_command(words, _load_renderer, _find_on_hub)


if __name__ == "__main__":
    sys.exit(main())
