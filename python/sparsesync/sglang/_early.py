"""Gives the releases before 1.0 the route for plug-ins, which they lack.

The requests reach the schedulers as the name in a message that all those releases have.
"""

import importlib
import json
from typing import Any

from sparsesync.sglang._handler import HANDLER, ask_ranks, ask_replicas

CARRIER = "destroy_weights_update_group"
_PREFIX = f"{HANDLER}:"


def _messages() -> Any:
    return importlib.import_module("sglang.srt.managers.io_struct")


def add_route(original: Any, manager: Any, *arguments: Any) -> Any:
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.utils.auth import AuthLevel, auth_level
    from starlette.responses import JSONResponse

    async def send(payload: dict[str, Any]) -> Any:
        name = _PREFIX + json.dumps(payload)
        message = _messages().DestroyWeightsUpdateGroupReqInput(group_name=name)
        return await getattr(manager, f"{CARRIER}_communicator")(message)

    async def route(request: Any) -> Any:
        reply = await ask_replicas(manager, (await request.json())["payload"], send)
        return JSONResponse(reply, 200 if reply["success"] else 400)

    app.add_route("/plugin_weight_update", auth_level(AuthLevel.ADMIN_OPTIONAL)(route), ["POST"])
    return original(manager, *arguments)


def unpack(original: Any, updater: Any, message: Any) -> Any:
    if not message.group_name.startswith(_PREFIX):
        return original(updater, message)
    from sparsesync.sglang._scheduler import EarlyScheduler

    payload = json.loads(message.group_name.removeprefix(_PREFIX))
    reply = ask_ranks(EarlyScheduler(updater), payload)
    return _messages().DestroyWeightsUpdateGroupReqOutput(**reply)
