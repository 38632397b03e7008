"""Takes a Hugging Face Hub id where a checkpoint's path may stand."""

import os
import re
from pathlib import Path

from sparsesync._errors import NotFoundError

_ID = re.compile(r"(?P<model>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
_SIDE_FILES = [
    f"*.{end}" for end in ["json", "txt", "model", "jinja", "tiktoken", "py", "spm", "vocab", "md"]
]
# A repository may hold the model several times over, so these are tried in turn.
_WEIGHTS = [
    ["model.safetensors", "model-*-of-*.safetensors", "model.safetensors-*-of-*.safetensors"],
    ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model-*-of-*.safetensors"],
    ["*.safetensors"],
]


def find_checkpoint(text: str) -> str:
    """The folder of the model that `text` names, or else `text`. A path that exists comes first."""
    named = _ID.fullmatch(text)
    is_file_name = text.endswith((".safetensors", ".json", ".bin", ".pt"))
    if not named or is_file_name or os.path.lexists(text.partition("/")[0]):
        return text
    missing = f"cannot open {text!r}: No such file or directory"
    try:
        import huggingface_hub as hub
    except ImportError:
        raise NotFoundError(
            f"{missing}. If it is a Hugging Face Hub id, run: pip install huggingface_hub"
        ) from None
    try:
        for weights in _WEIGHTS:
            folder: str = hub.snapshot_download(
                named["model"], revision=named["revision"], allow_patterns=weights + _SIDE_FILES
            )
            if any(Path(folder).glob("*.safetensors")):
                return folder
    except Exception as error:  # Those of its HTTP library too, which differs between releases.
        reason = str(error).strip().partition("\n")[0]
        raise NotFoundError(
            f"{missing}, and the Hugging Face Hub gave no such model. If it is private or gated, "
            f"run 'hf auth login'. The Hub's client said: {reason}"
        ) from error
    raise NotFoundError(f"the model {text!r} has no .safetensors file. Save it with one.")
