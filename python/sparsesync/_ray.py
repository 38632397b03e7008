"""ray://NAME: objects in Ray's object store, under the keys that one named actor keeps."""

import asyncio
import concurrent.futures
import contextlib
import re
from typing import Any

import ray

from sparsesync._errors import StoreError
from sparsesync._store import Backend

_NAMESPACE = "sparsesync"
_LONGEST_CALL_SECONDS = 600
_HEAD_NODE = "node:__internal_head__"


def open_backend(url: str, options: dict[str, str]) -> Backend:
    if options:
        raise ValueError(f"a ray store has no option {min(options)!r}")
    name = url.removeprefix("ray://")
    if not re.fullmatch(r"[\w./-]+", name):
        raise ValueError(
            "a ray store's URL is ray://NAME, with a name of your choice and not a cluster's "
            "address. Give that to ray.init, or in RAY_ADDRESS"
        )
    if not ray.is_initialized():
        # Left to itself, Ray would start a cluster that nobody else is on.
        try:
            ray.init(address="auto", logging_level="ERROR", log_to_driver=False)
        except ConnectionError as error:
            raise StoreError(
                f"cannot join a Ray cluster: {str(error).partition('. ')[0]}. Call ray.init first, "
                "or set RAY_ADDRESS."
            ) from None
    return _RayBackend(name)


class _Catalogue:
    """Owns the objects, so that they outlive the trainer that wrote them.

    Its name must stay: each client unpickles the actor's class, and may be of another release.
    """

    def __init__(self) -> None:
        self._objects: dict[str, tuple[Any, int]] = {}
        self._changed = asyncio.Condition()

    async def find(self, key: str) -> tuple[Any, int] | None:
        return self._objects.get(key)

    async def put(self, key: str, content: bytes, replaces: bool) -> bool:
        if key in self._objects and not replaces:
            return False
        self._objects[key] = (ray.put(content), len(content))
        async with self._changed:
            self._changed.notify_all()
        return True

    async def wait_for(self, key: str, seconds: float) -> None:
        async def appearance() -> None:
            async with self._changed:
                await self._changed.wait_for(lambda: key in self._objects)

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(appearance(), seconds)

    async def list(self, folder: str) -> list[tuple[str, int]]:
        prefix = f"{folder}/"
        return [(key, size) for key, (_, size) in self._objects.items() if key.startswith(prefix)]

    async def remove(self, key: str) -> None:
        self._objects.pop(key, None)


# Each worker that waits for a version holds one of the actor's slots.
_CatalogueActor = ray.remote(num_cpus=0, max_concurrency=100_000)(_Catalogue)


class _RayBackend:
    def __init__(self, name: str) -> None:
        self.name = f"ray://{name}"
        self._actor_name = name
        self._actor: Any = None

    def get(self, key: str, offset: int, length: int) -> memoryview | None:
        found = self._call("find", key)
        return found and memoryview(self._fetch(found[0]))[offset : offset + length]

    def wait_for(self, key: str, seconds: float) -> None:
        self._call("wait_for", key, seconds)

    def put(self, key: str, content: bytes) -> None:
        self._call("put", key, content, True)

    def create(self, key: str, content: bytes) -> bool:
        return bool(self._call("put", key, content, False))

    def list(self, folder: str) -> list[tuple[str, int]]:
        return [*self._call("list", folder)]

    def remove(self, key: str) -> None:
        self._call("remove", key)

    def _call(self, method: str, *arguments: object) -> Any:
        if not ray.is_initialized():
            raise StoreError(f"{self.name!r} cannot be reached: Ray has been shut down.")
        actor = self._actor or self._find_actor()
        self._actor = actor
        return self._fetch(getattr(actor, method).remote(*arguments))

    def _find_actor(self) -> Any:
        """The stream is lost with its node, and a cluster is lost with its head node anyway."""
        has_head = _HEAD_NODE in ray.cluster_resources()
        return _CatalogueActor.options(
            name=self._actor_name,
            namespace=_NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            resources={_HEAD_NODE: 0.0001} if has_head else {},
            scheduling_strategy="DEFAULT",  # And not its creator's placement group.
        ).remote()

    def _fetch(self, reference: Any) -> Any:
        try:
            # A call may outlast its caller, and Ray ends the process if it shuts down in ray.get.
            return reference.future().result(_LONGEST_CALL_SECONDS)
        except concurrent.futures.TimeoutError:
            raise StoreError(
                f"{self.name!r} did not answer within {_LONGEST_CALL_SECONDS} s. Check that the "
                "cluster's head node is up."
            ) from None
        except ray.exceptions.RayError as error:
            self._actor = None
            raise StoreError(
                f"{self.name!r} failed with Ray's {type(error).__name__}. If its actor has died, "
                "so has its stream: start a new publisher."
            ) from None
