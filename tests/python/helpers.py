import contextlib
import json
import resource
import struct
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).parents[2]
COMMAND = [str(Path(sys.executable).with_name("sparsesync"))]

_NAMES = {"bfloat16": "BF16", "float32": "F32", "int64": "I64", "uint8": "U8"}


def make_weights(seed=0, rows=64):
    rng = np.random.default_rng(seed)
    weights = {
        name: rng.normal(0, 0.02, (rows, 96)).astype(ml_dtypes.bfloat16) for name in ("a", "b", "c")
    }
    return weights | {"router": rng.normal(size=8).astype(np.float32), "steps": np.array(seed)}


def trained(weights, seed=1, share=0.02):
    """A copy in which a share of the elements has moved to a neighbouring value."""
    rng = np.random.default_rng(seed)
    result = copy_of(weights)
    for array in result.values():
        bits = array.reshape(-1).view(f"u{array.itemsize}")
        bits ^= rng.random(bits.size) < share
    return result


def copy_of(weights):
    return {name: array.copy() for name, array in weights.items()}


def bits_of(weights):
    return {name: array.tobytes() for name, array in weights.items()}


def safetensors_bytes(header, data=b"", *, padding=0):
    text = json.dumps(header, ensure_ascii=False).encode() + b" " * padding
    return struct.pack("<Q", len(text)) + text + data


def save(path, weights):
    """Writes safetensors by hand, with no care for alignment or order."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in weights.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {
            "dtype": _NAMES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": offsets,
        }
        data += array.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(safetensors_bytes(header, data))
    return path


def save_sharded(folder, weights, *, with_index=True):
    names, weight_map = list(weights), {}
    for number, group in enumerate((names[:2], names[2:]), 1):
        file = f"model-{number:05}-of-00002.safetensors"
        save(folder / file, {name: weights[name] for name in group})
        weight_map |= dict.fromkeys(group, file)
    if with_index:
        index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
        (folder / "model.safetensors.index.json").write_text(index)
    return folder


def load_bits(path):
    """Each tensor's bytes, read without the library."""
    tensors = {}
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        content = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                first, end = entry["data_offsets"]
                tensors[name] = content[start + first : start + end]
    return tensors


def run(*words, status=0, **options):
    """Runs the command. Returns what it printed, or its error if it is to fail."""
    done = subprocess.run(
        [*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def run_json(*words):
    return [json.loads(line) for line in run(*words, "--json").splitlines()]


def run_python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done


@contextlib.contextmanager
def allowance(extra_bytes):
    """Lets this process allocate only that much more. Mapped files do not count."""
    status = Path("/proc/self/status").read_text()
    used = int(status.split("VmData:")[1].split()[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + extra_bytes, resource.RLIM_INFINITY))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.01)
