"""Messages between the ranks of a Publisher or a Subscriber."""

import contextlib
import ctypes
import itertools
import struct
import time
from collections import deque
from collections.abc import Generator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sparsesync._errors import StoreError, TimeoutError

# Most messages fit in this with their length, and then take one collective instead of two.
_FIRST_BYTES = 128
# The length of a message, and that of its sender's longest.
_HEADER = struct.Struct("<QQ")
_CONNECTING_TIME = timedelta(seconds=60)
_SLICE = timedelta(milliseconds=20)
# The caller has the deadline. If gloo gave up too, the group would be of no more use.
_PATIENCE = timedelta(days=20)


class Exchange:
    """An all-to-all of bytes on a private gloo group, so that it cannot deadlock with training."""

    def __init__(self, group: Any, timeout: float | None) -> None:
        # Oldest first. All but the last are left over from calls that timed out.
        self._under_way: deque[Generator[None, None, list[Any]]] = deque()
        self._failure: str | None = None
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed process group that this rank belongs to, such "
                f"as dist.group.WORLD, not {group!r}"
            )
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._gloo = private_gloo_group(group, timeout)

    def send_each(self, messages: list[bytes]) -> None:
        """A message for each rank, or a single one for all."""
        self._under_way.append(self._all_to_all(messages * (self.size // len(messages))))

    def receive(self) -> list[Any]:
        """Each rank's answer to the last message, or an empty list if that is still to come."""
        while self._failure is None:
            try:
                next(self._under_way[0])
                return []
            except StopIteration as end:
                self._under_way.popleft()
                if not self._under_way:
                    return list(end.value)
            except RuntimeError as error:
                self._failure = reason(error)
            except BaseException:
                self._failure = "this one was interrupted in mid-exchange"
                raise
        raise StoreError(f"a rank of the group is gone ({self._failure}). Start every rank again.")

    def _all_to_all(self, messages: list[bytes]) -> Generator[None, None, list[Any]]:
        room, longest = _FIRST_BYTES - _HEADER.size, max(map(len, messages))
        firsts = [_HEADER.pack(len(one), longest) + one[:room].ljust(room) for one in messages]
        firsts = yield from self._swap(firsts, [_FIRST_BYTES] * self.size)
        headers = [_HEADER.unpack_from(first) for first in firsts]
        starts = [
            one[_HEADER.size :][:size] for one, (size, _) in zip(firsts, headers, strict=True)
        ]
        if all(theirs <= room for _, theirs in headers):
            return starts
        # Each has one byte more, because a tensor cannot be made of an empty buffer.
        rests = [one[room - 1 :] or b" " for one in messages]
        rests = yield from self._swap(rests, [max(size - room, 0) + 1 for size, _ in headers])
        return [start + rest[1:] for start, rest in zip(starts, rests, strict=True)]

    def _swap(self, mine: list[bytes], sizes: list[int]) -> Generator[None, None, list[bytes]]:
        theirs = bytearray(sum(sizes))
        options = dist.distributed_c10d.AllToAllOptions()
        options.timeout = _PATIENCE
        work = self._gloo.alltoall_base(
            torch.frombuffer(theirs, dtype=torch.uint8),
            torch.frombuffer(bytearray().join(mine), dtype=torch.uint8),
            sizes,
            [len(one) for one in mine],
            options,
        )
        # Destroying the group would wait for the ranks that this is waiting for, even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._gloo))
        while True:
            with contextlib.suppress(RuntimeError):
                work.wait(_SLICE)
            if work.is_completed():
                break
            yield
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self._gloo))
        work.wait()
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [bytes(theirs[start:end]) for start, end in ends]


def private_gloo_group(group: Any, timeout: float | None) -> Any:
    """The same ranks, whatever the backend of `group`. Every one of them calls this."""
    # Unlike new_group(), this needs nothing of the ranks outside the group.
    board = group.get_group_store().clone()
    seconds = 600 if timeout is None else min(timeout, _PATIENCE.total_seconds())
    board = dist.PrefixStore(f"sparsesync/group-{_await_all(board, group.size(), seconds)}", board)
    try:
        return dist.ProcessGroupGloo(board, group.rank(), group.size(), _CONNECTING_TIME)
    except RuntimeError as error:
        raise StoreError(f"the ranks cannot connect to each other: {reason(error)}.") from None


def _await_all(board: Any, size: int, seconds: float) -> int:
    """Numbers the meetings of a group's ranks. A rank that gives up takes its arrival back."""
    key, end = "sparsesync/arrivals", time.monotonic() + seconds
    number: int = (board.add(key, 1) - 1) // size
    pause = 0.001
    try:
        while board.add(key, 0) < (number + 1) * size:
            if time.monotonic() > end:
                raise TimeoutError(f"not every rank of the group arrived within {seconds:g} s.")
            time.sleep(pause := min(1.5 * pause, 0.05))
    except BaseException:
        if board.add(key, -1) + 1 >= (number + 1) * size:
            board.add(key, 1)  # The last came just now, and this number is used up.
        raise
    return number


def reason(error: Exception) -> str:
    """One of torch.distributed's errors, without its source line and its advice."""
    return str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0].rstrip(".")
