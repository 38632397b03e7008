"""What takes the place of the checkpoint manager's sync, which pauses before it sends anything.

verl's default trainer makes its managers itself, so the class is changed, and not derived from.
Managers of other backends work as before.
"""

import asyncio
import functools
import time
import weakref
from typing import Any

import ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.ray_utils import auto_await

from sparsesync._errors import UnsupportedError
from sparsesync._follower import Follower, HostedServer
from sparsesync._training import SYNC_SECONDS, take_store
from sparsesync.verl._settings import BACKEND, PLACE, SEPARATE, plain, require_drivable

# With this mode, and no other, a worker hands over its training engine instead of gathering.
_WITH_ENGINE = "delta_sharded"

_syncs: weakref.WeakKeyDictionary[Any, "_Sync"] = weakref.WeakKeyDictionary()


def register() -> None:
    construct, update = CheckpointEngineManager.__init__, CheckpointEngineManager.update_weights

    @functools.wraps(construct)
    def __init__(manager: Any, *arguments: Any, **options: Any) -> None:
        construct(manager, *arguments, **options)
        if manager.backend == BACKEND:
            _syncs[manager] = _Sync(manager)

    @functools.wraps(update)
    async def update_weights(manager: Any, global_steps: int | None = None) -> Any:
        if manager.backend == BACKEND:
            if manager not in _syncs:  # It has come from another process.
                _syncs[manager] = _Sync(manager)
            return await _syncs[manager].run(manager, global_steps)
        # A trainer that shares its GPUs ignores the backend that was asked for.
        asked = {replica.config.checkpoint_engine.backend for replica in manager.replicas}
        if BACKEND in asked and not _syncs:
            raise UnsupportedError(SEPARATE)
        return await update(manager, global_steps)

    CheckpointEngineManager.__init__ = __init__
    CheckpointEngineManager.update_weights = auto_await(update_weights)


def _repair_server_info(_: Any) -> None:
    """verl 0.9.1 gives SGLang its ports as the scheduler's facts, and /server_info then fails."""
    from sglang.srt.entrypoints.http_server import get_global_state

    if not isinstance(get_global_state().scheduler_info, dict):
        get_global_state().scheduler_info = {}


class _Replica(HostedServer):
    """verl pauses it, so that its clients go on with the requests that the pause has cut short."""

    def __init__(self, replica: Any) -> None:
        self.url = f"http://{replica.server_address}"
        self._replica = replica
        self.step: int | None = None
        self._paused_at = self.pause_seconds = 0.0
        if replica.config.name == "sglang":
            ray.get([one.__ray_call__.remote(_repair_server_info) for one in replica.servers[:1]])

    def pause(self) -> None:
        self._paused_at = time.monotonic()
        asyncio.run(self._replica.abort_all_requests())

    def label(self, text: str) -> None:
        if text.isdigit() and self.step is not None:
            ray.get([one.set_global_steps.remote(self.step) for one in self._replica.servers])

    def resume(self) -> None:
        asyncio.run(self._replica.resume_generation())
        self.pause_seconds = time.monotonic() - self._paused_at


class _Sync:
    def __init__(self, manager: Any) -> None:
        self._settings = plain(manager.config.engine_kwargs.get(BACKEND) or {})
        self._store = take_store(self._settings, PLACE)
        self._timeout = self._settings.get("sync_timeout", SYNC_SECONDS)
        self._follow(manager.replicas)

    async def run(self, manager: Any, step: int | None) -> dict[str, float]:
        if manager.replicas != self._followed:
            self._follow(manager.replicas)
        sending = manager.actor_wg.update_weights(global_steps=step, mode=_WITH_ENGINE)
        metrics: dict[str, float] = (await asyncio.gather(*sending))[0]
        if self._follower is None:
            return metrics
        for replica in self._replicas:
            replica.step, replica.pause_seconds = step, 0.0
        start, version = time.monotonic(), int(metrics["sparsesync/version"])
        await asyncio.to_thread(self._follower.sync, version=version, timeout=self._timeout)
        # A trainer that has paused them counts on the sync to end that.
        await manager.resume_generation_replicas()
        return metrics | {
            "sparsesync/sync_seconds": time.monotonic() - start,
            "sparsesync/pause_seconds": max(one.pause_seconds for one in self._replicas),
        }

    def _follow(self, replicas: list[Any]) -> None:
        for replica in replicas:
            require_drivable(replica, self._settings)
        self._followed, self._replicas = list(replicas), [_Replica(one) for one in replicas]
        self._follower: Follower | None = None
        if replicas:
            engine = replicas[0].config.name
            self._follower = Follower(self._store, self._replicas, engine=engine, in_flight="abort")
