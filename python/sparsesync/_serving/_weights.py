import logging
from collections import Counter
from typing import Any

import torch

import sparsesync
from sparsesync._serving._folder import ServerFolder
from sparsesync._serving._models import DRAFT_PREFIX, ServedModels
from sparsesync.torch import traced


class ServedWeights:
    """One rank's models, with the store and the options for their Subscribers.

    `server` names the server if it has several ranks on a host, which then share a mirror.
    """

    def __init__(self, models: ServedModels, options: dict[str, Any], server: str | None) -> None:
        self._options = options = dict(options)
        self._store = sparsesync.open_store(
            options.pop("store"), **options.pop("store_options", {})
        )
        if server and "cache_dir" not in options:
            self._folder = ServerFolder(server)
            options["cache_dir"] = self._folder.path
        frozen = options.pop("frozen", ())
        # A draft only proposes tokens, so one that the stream does not train changes no output.
        frozen = frozen if isinstance(frozen, str) else [*frozen, DRAFT_PREFIX]
        self.target = traced(models, models.load_weights, frozen=frozen)
        self._logged: dict[str, Any] = {}

    def subscribe(self) -> sparsesync.Subscriber:
        return sparsesync.Subscriber(self._store, self.target, **self._options)

    def log_new_routes(self, logger: logging.Logger) -> None:
        if self._logged == self.target.routes:
            return
        self._logged = dict(self.target.routes)
        examples = {route: name for name, route in reversed(self._logged.items())}
        for route, count in Counter(self._logged.values()).items():
            why = f": {route.reason}" if route.reason else ""
            logger.info("%d tensors are %s, such as %r%s", count, route.kind, examples[route], why)


def use_device(device: Any) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
