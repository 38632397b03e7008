"""What the plug-in adds to vLLM's HTTP process, which returns only its first replica's answers."""

import asyncio
import functools
from typing import Any


def gather_replicas(client_class: Any) -> None:
    """Calls of any other method pass through unchanged."""
    original = client_class.collective_rpc_async
    if hasattr(original, "gathers_replicas"):
        return

    @functools.wraps(original)
    async def call(
        client: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if method != "sparsesync":
            return await original(client, method, timeout, args, kwargs)
        arguments = "collective_rpc", method, timeout, args, kwargs
        replicas = await asyncio.gather(
            *(client._call_utility_async(*arguments, engine=one) for one in client.core_engines)
        )
        return [
            status | {"replica": number, "has_replicas": False}
            for number, ranks in enumerate(replicas)
            for status in ranks
        ]

    vars(call)["gathers_replicas"] = True
    client_class.collective_rpc_async = call
