"""Converts NumPy arrays and scalars to and from the state tree."""

from typing import Any

import numpy as np

from .. import _core
from .._types import Error, Tagged

# Arrays of these dtypes are stored as tensors. Any other array is stored as its dtype, shape and bytes.
_TENSOR_DTYPES = frozenset(
    np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
)


def view_of(array: np.ndarray) -> _core.TensorView:
    strides = [stride // array.itemsize for stride in array.strides]
    return _core.TensorView(array, array.ctypes.data, array.dtype.name, array.shape, strides, None)


def describe(array: np.ndarray) -> str:
    """Returns the dtype and shape as messages show them, such as "float32[2, 3]"."""
    return f"{array.dtype}{list(array.shape)}"


def _descriptor_of(dtype: np.dtype) -> Any:
    descriptor = None if dtype.hasobject else np.lib.format.dtype_to_descr(dtype)
    if descriptor is None or np.lib.format.descr_to_dtype(descriptor) != dtype:
        raise Error("invalid_argument", f"NumPy values of dtype {dtype} can't be stored")
    return descriptor


def dtype_of(descriptor: Any) -> np.dtype:
    dtype: np.dtype = np.lib.format.descr_to_dtype(descriptor)
    if dtype.hasobject:  # NumPy would treat the stored bytes as pointers.
        raise ValueError("an array of objects")
    return dtype


def bytes_in_index(array: np.ndarray) -> int:
    return 0 if array.dtype in _TENSOR_DTYPES else array.nbytes


def as_numbers(container: Any) -> tuple[Any, str | None]:
    """Converts a list of NumPy numbers of one type to Python's numbers, and returns it with their dtype.

    Any other container is returned as it is, with no dtype.
    """
    first = container[0] if type(container) is list else None
    is_exact = isinstance(first, np.bool_ | np.number) and first.dtype in _TENSOR_DTYPES
    if not is_exact or len(set(map(type, container))) > 1:
        return container, None
    array = np.array(container)
    return array.tolist(), array.dtype.str


def encode_array(array: np.ndarray) -> Tagged:
    if array.dtype not in _TENSOR_DTYPES:
        return Tagged("numpy.ndarray", (_descriptor_of(array.dtype), array.shape, array.tobytes()))
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    return Tagged("numpy.ndarray", view_of(array))


def encode_scalar(scalar: np.generic) -> Tagged:
    array = np.asarray(scalar)
    return Tagged("numpy.scalar", (_descriptor_of(array.dtype), (), array.tobytes()))


def encode_dtype(dtype: np.dtype) -> Tagged:
    return Tagged("numpy.dtype", _descriptor_of(dtype))


def array_from_bytes(descriptor: Any, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.ndarray(shape, dtype_of(descriptor), bytearray(data))
