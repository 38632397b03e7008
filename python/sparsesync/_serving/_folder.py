import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

_PREFIX = "sparsesync-server-"


class ServerFolder:
    """A private folder that the ranks of one server share on a host.

    Each holds a lock on it. The last to exit removes it, or else the next server to start does.
    """

    def __init__(self, server: str) -> None:
        self.path = Path(tempfile.gettempdir(), _PREFIX + server)
        for folder in self.path.parent.glob(_PREFIX + "*"):
            _remove_if_unused(folder)
        weakref.finalize(self, _leave, self.path, _enter(self.path), os.getpid())


def _enter(folder: Path) -> int:
    while True:  # Another rank may remove it before it is locked.
        folder.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            stack.callback(os.close, handle := os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
            fcntl.flock(handle, fcntl.LOCK_SH)
            if os.fstat(handle).st_uid != os.geteuid():
                raise PermissionError(f"{folder} is another user's. Set the option cache_dir.")
            if os.path.samestat(os.fstat(handle), folder.stat()):
                stack.pop_all()
                return handle


def _leave(folder: Path, handle: int, process: int) -> None:
    os.close(handle)
    if process == os.getpid():
        _remove_if_unused(folder)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, handle := os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(handle).st_uid == os.geteuid() and os.path.samestat(
            os.fstat(handle), folder.stat()
        ):
            shutil.rmtree(folder)
