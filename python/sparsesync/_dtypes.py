"""Other libraries' dtypes under the names that safetensors gives them."""

from sparsesync import _core

_BY_NAME = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "uint16": "U16",
    "int16": "I16",
    "uint32": "U32",
    "int32": "I32",
    "uint64": "U64",
    "int64": "I64",
    "float16": "F16",
    "fp16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}

_DLPACK_FAMILIES = {0: "I", 1: "U", 2: "F", 4: "BF", 5: "C"}
_DLPACK_BYTES = {
    (6, 8, 1): "BOOL",
    (10, 8, 1): "F8_E4M3",
    (11, 8, 1): "F8_E4M3FNUZ",
    (12, 8, 1): "F8_E5M2",
    (13, 8, 1): "F8_E5M2FNUZ",
    (14, 8, 1): "F8_E8M0",
    (17, 4, 2): "F4",
}


def dtype_name(dtype: object) -> str | None:
    """Takes a PyTorch or NumPy dtype, a NumPy scalar type, or a name. None if it is unknown."""
    given = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = _BY_NAME.get(given.removeprefix("torch.").lower(), given.upper())
    return name if _core.cell_bytes(name) else None


def library_dtype_name(name: str) -> str:
    """What PyTorch calls it, or the name itself if PyTorch has no such dtype."""
    return next((theirs for theirs, ours in _BY_NAME.items() if ours == name), name)


def dlpack_dtype_name(code: int, bits: int, lanes: int) -> str | None:
    if code in _DLPACK_FAMILIES and bits >= 8 and lanes == 1:
        return dtype_name(f"{_DLPACK_FAMILIES[code]}{bits}")
    return _DLPACK_BYTES.get((code, bits, lanes))
