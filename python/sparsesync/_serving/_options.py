"""A plug-in's options, and their defaults."""

import json
import os
from pathlib import Path
from typing import Any

import sparsesync

VARIABLE = "SPARSESYNC_ENGINE_OPTIONS"
_SHARED = {"store", "store_options", "base", "cache_dir", "patch_bytes", "threads", "frozen"}


def read_options(given: dict[str, Any], *own: str) -> dict[str, Any]:
    """Those of the environment, and over them those that are `given`."""
    try:
        options = json.loads(os.environ.get(VARIABLE) or "{}") | given
    except (ValueError, TypeError):
        raise ValueError(
            f"""{VARIABLE} must be a JSON object, such as '{{"store": "PATH or URL"}}'"""
        ) from None
    if unknown := options.keys() - (known := _SHARED.union(own)):
        raise ValueError(
            f"sparsesync has no option {min(unknown)!r}. It has {', '.join(sorted(known))}"
        )
    return dict(options)


def local_checkpoint(model: str, revision: str | None) -> str | None:
    """What the server started from, so that a stream that has it as its base downloads no copy."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model)
        if not folder.is_dir():
            cached = try_to_load_from_cache(str(folder), "config.json", revision=revision)
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        sparsesync._core.open_checkpoint(folder)
    except (sparsesync.Error, ValueError):
        return None
    return str(folder)
