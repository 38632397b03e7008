"""Takes the follower's request from the HTTP process to every rank, and their answers back."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

HANDLER = "sparsesync"
_RANK = "_sparsesync_rank"


class Reply(TypedDict):
    success: bool
    message: str


async def ask_replicas(
    manager: Any, payload: dict[str, Any], send: Callable[[dict[str, Any]], Awaitable[Any]]
) -> Reply:
    ranks = []
    if "request" in payload:
        manager.auto_create_handle_loop()
        for reply in await send(payload):
            if not reply.success:
                return Reply(success=False, message=reply.message)
            ranks += json.loads(reply.message)
    return Reply(success=True, message=json.dumps({"ranks": ranks, "is_paused": manager.is_pause}))


def ask_ranks(scheduler: Any, payload: dict[str, Any]) -> Reply:
    from sparsesync.sglang._rank import SchedulerRank

    answer: object
    try:
        if not hasattr(scheduler.runner, _RANK):
            setattr(scheduler.runner, _RANK, SchedulerRank(scheduler))
        answer = getattr(scheduler.runner, _RANK).answer(payload)
    except Exception as error:  # It would end the scheduler.
        answer = f"{type(error).__name__}: {error}"
    answers = scheduler.gather(answer)
    if errors := [one for one in answers if isinstance(one, str)]:
        return Reply(success=False, message=errors[0])
    return Reply(success=True, message=json.dumps(answers))


def forget_weights(updater: Any) -> None:
    if rank := getattr(updater.tp_worker.model_runner, _RANK, None):
        rank.rank.forget_weights()
