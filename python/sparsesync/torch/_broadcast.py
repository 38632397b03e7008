import contextlib
import os
import secrets
import threading
import time
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sparsesync import _core
from sparsesync._errors import StoreError, TimeoutError
from sparsesync._options import Path, count
from sparsesync._store import as_store
from sparsesync.torch._group import private_gloo_group, reason

# Added to the count of messages by a rank that leaves.
_LEFT = 1 << 40
_LONGEST_MESSAGE = (1 << 30) + 4096
_BUSY_POLL_SECONDS = 0.001
_IDLE_POLL_SECONDS = 0.01


def broadcast_store(
    group: Any = None,
    *,
    source: int = 0,
    fallback: Path | _core.Store | None = None,
    keep: int = 16,
    timeout: float = 60,
) -> _core.Store:
    """A store that rank `source` of `group` publishes into, and that fills the other ranks' memory.

    Every rank of the group calls this, with the same arguments. The default is all ranks. The
    bytes go over gloo, whatever the group's backend. Each worker holds the newest `keep` versions.
    `fallback` is a store that also gets everything, for what a worker has missed. A broadcast that
    takes longer than `timeout` seconds ends all broadcasting.
    """
    if not timeout > 0:
        raise ValueError(f"timeout must be above zero, not {timeout}")
    if not count("keep", keep):
        raise ValueError("keep must be 1 or more")
    backing = None if fallback is None else as_store(fallback)
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("group must be a process group that this rank belongs to")
    if not 0 <= source < group.size():
        raise ValueError(f"source must be a rank of the group, below {group.size()}, not {source}")
    channel = _Channel(group, source, timeout)
    name = f"the broadcast of the newest {keep} versions"
    if group.rank() == source:
        sender = _Sender(channel, has_fallback=backing is not None)
        store = _core.make_broadcaster(sender.send, name, keep, backing)
        weakref.finalize(store, channel.leave)
    else:
        receiver = _core.BroadcastReceiver(name, keep, backing)
        store = receiver.store()
        weakref.finalize(store, _Receiver(channel, receiver).stop)
    return store


class _Channel:
    """Messages are announced in the group's key-value store before they are broadcast.

    A collective that waited for the next version would time out. They go over a private gloo group,
    because they start and end on the host, and NCCL aborts the process at a timeout.
    """

    def __init__(self, group: Any, source: int, timeout: float) -> None:
        self._source = source
        self._process = os.getpid()
        self._timeout = timedelta(seconds=timeout)
        # A connection of its own, which no wait of the trainer's can block.
        self._board = group.get_group_store().clone()
        nonce = bytearray(secrets.token_bytes(8))
        try:
            self._group = private_gloo_group(group, timeout)
            self._broadcast(nonce)
        except (RuntimeError, TimeoutError) as error:
            raise StoreError(
                f"not every rank of the group called broadcast_store in time: {reason(error)}"
            ) from None
        self._counter = f"sparsesync/{nonce.hex()}"

    def announced(self) -> tuple[int, bool]:
        """How many messages there have been, and whether a rank has left."""
        leavers, messages = divmod(self._board.add(self._counter, 0), _LEFT)
        return messages, leavers > 0

    def send(self, message: bytearray) -> None:
        if self.announced()[1]:
            raise RuntimeError("a worker has left")
        self._board.add(self._counter, 1)
        self._broadcast(bytearray(len(message).to_bytes(8, "little")))
        self._broadcast(message)

    def receive(self) -> bytearray:
        header = bytearray(8)
        self._broadcast(header)
        length = int.from_bytes(header, "little")
        if not 0 < length <= _LONGEST_MESSAGE:
            raise RuntimeError("the ranks are out of step")
        message = bytearray(length)
        self._broadcast(message)
        return message

    def leave(self) -> None:
        if os.getpid() != self._process:
            return  # A forked child is no rank.
        with contextlib.suppress(RuntimeError):  # The others have gone already.
            self._board.add(self._counter, _LEFT)

    def _broadcast(self, content: bytearray) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = self._source
        options.timeout = self._timeout
        tensor = torch.frombuffer(content, dtype=torch.uint8)
        self._group.broadcast([tensor], options).wait(self._timeout)


class _Sender:
    def __init__(self, channel: _Channel, *, has_fallback: bool) -> None:
        self._channel = channel
        self._has_fallback = has_fallback
        self._turn = threading.Lock()
        self._failure: str | None = None

    def send(self, message: bytearray) -> None:
        with self._turn:
            if self._failure is None:
                try:
                    return self._channel.send(message)
                except RuntimeError as error:
                    # The ranks may be out of step now, so the group is not used again.
                    self._failure = f"the broadcast failed: {reason(error)}."
                    self._channel.leave()
                    if self._has_fallback:
                        warning = f"{self._failure} Workers use the fallback store from here on."
                        warnings.warn(warning, RuntimeWarning, stacklevel=1)
            raise StoreError(
                f"{self._failure} Start every rank again, or give the broadcast a fallback store."
            )


class _Receiver:
    def __init__(self, channel: _Channel, receiver: _core.BroadcastReceiver) -> None:
        self._channel = channel
        self._receiver = receiver
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sparsesync-inbox", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        # A thread that is inside torch when the interpreter ends aborts the process.
        self._stopping.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        try:
            self._receiver.close(self._receive_all())
        except Exception as error:
            self._receiver.close(f"it failed: {reason(error)}")
        self._channel.leave()

    def _receive_all(self) -> str:
        received = 0
        busy_until = 0.0
        while True:
            messages, has_ended = self._channel.announced()
            for _ in range(received, messages):
                self._receiver.deliver(self._channel.receive())
                busy_until = time.monotonic() + 1
            received = messages
            if has_ended:
                return "a rank has left it"
            is_busy = time.monotonic() < busy_until
            if self._stopping.wait(_BUSY_POLL_SECONDS if is_busy else _IDLE_POLL_SECONDS):
                return "this process is ending"
