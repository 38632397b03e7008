import json
from collections.abc import Mapping
from typing import Any


def as_json(metadata: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so those become the texts that float() reads back."""
    plain = json.loads(json.dumps({**metadata}, default=_plain), parse_constant=str)
    return json.dumps(plain, separators=(",", ":"))


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"metadata must be JSON, which has no {type(value).__name__}")
    return value.tolist()
