"""TensorFlow's DataType numbers as NumPy dtypes. Strings are arrays of `bytes` objects."""

from typing import Any

import ml_dtypes
import numpy as np

STRING = np.dtype(object)

_PLAIN: dict[int, Any] = {
    1: np.float32,
    2: np.float64,
    3: np.int32,
    4: np.uint8,
    5: np.int16,
    6: np.int8,
    7: STRING,
    8: np.complex64,
    9: np.int64,
    10: np.bool_,
    14: ml_dtypes.bfloat16,
    17: np.uint16,
    18: np.complex128,
    19: np.float16,
    22: np.uint32,
    23: np.uint64,
    24: ml_dtypes.float8_e5m2,
    25: ml_dtypes.float8_e4m3fn,
    26: ml_dtypes.float8_e4m3fnuz,
    27: ml_dtypes.float8_e4m3b11fnuz,
    28: ml_dtypes.float8_e5m2fnuz,
    29: ml_dtypes.int4,
    30: ml_dtypes.uint4,
}
_QUANTISED: dict[int, Any] = {11: np.int8, 12: np.uint8, 13: np.int32, 15: np.int16, 16: np.uint16}

_RAW_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}

DTYPE_OF_NUMBER = {number: np.dtype(kind) for number, kind in (_PLAIN | _QUANTISED).items()}
NUMBER_OF_DTYPE = {np.dtype(kind): number for number, kind in _PLAIN.items()}


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """The row-major bytes of a numeric array, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def typed_values(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """What a TensorProto holds in the repeated field for its dtype."""
    if dtype.name in _RAW_FIELDS:
        data = bytearray().join(getattr(tensor, _RAW_FIELDS[dtype.name]))
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if dtype == STRING:
        return np.array(list(tensor.string_val), STRING)
    if dtype.name in ("float16", "bfloat16"):  # Stored as bit patterns.
        return np.array(tensor.half_val, np.int64).astype(np.uint16).view(dtype)
    if dtype.name.startswith("float8"):
        return np.frombuffer(bytearray(tensor.float8_val), dtype)
    if dtype.name in ("int64", "uint32", "uint64", "bool"):
        return np.array(getattr(tensor, f"{dtype.name}_val"), dtype)
    return np.array(tensor.int_val, np.int64).astype(dtype)
