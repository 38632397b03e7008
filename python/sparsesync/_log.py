"""The records that go to the logger "sparsesync". Each has its fields in `record.sparsesync`."""

import logging
from typing import Any

logger = logging.getLogger("sparsesync")
# What a program must hear of is also a RuntimeWarning, so logging's own fallback would repeat it.
logger.addHandler(logging.NullHandler())


def note(event: str, text: str, fields: dict[str, Any], level: int = logging.INFO) -> None:
    """`text` is a %-format of the fields."""
    logger.log(level, text, fields, extra={"sparsesync": {"event": event, **fields}})


def note_retry(failure: str) -> None:
    note("retry", "trying again after: %(failure)s", {"failure": failure}, logging.WARNING)
