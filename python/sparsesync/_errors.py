import builtins
import logging
import warnings

from sparsesync import _log


class Error(Exception):
    """There is one kind for each thing a caller would do next."""


class CorruptError(Error):
    """Stored bytes are damaged. Fetch or write them again."""


class MismatchError(Error):
    """The weights have the wrong values, names, dtypes or shapes."""


class ConflictError(Error):
    """Another publisher or update got there first. For a Publisher this is final."""


class NotFoundError(Error):
    """A file, stream, version or object does not exist."""


class StoreError(Error):
    """A store or the file system failed. Trying again may work."""


class TimeoutError(Error, builtins.TimeoutError):
    """The call's timeout passed. What it downloaded is kept for the next call."""


class UnsupportedError(Error):
    """The input is past a limit, or of a kind that this release does not handle."""


class Refused(MismatchError):
    """An engine's loader turned a version down, and the engine is as it was before the commit."""


def advise(text: str, stacklevel: int) -> None:
    """It never raises, since the other ranks go on, and a version may be committed already."""
    _log.note("advice", "%(text)s", {"text": text}, logging.WARNING)
    try:
        warnings.warn(f"sparsesync: {text}", RuntimeWarning, stacklevel=stacklevel + 1)
    except RuntimeWarning as advice:
        warnings.showwarning(advice, RuntimeWarning, __file__, 0)
