import builtins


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
