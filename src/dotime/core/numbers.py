"""Check and convert the numbers and arrays that users and their models pass in.

Tensors are accepted, but torch is imported only when a user asks for them.
"""

import reprlib
from dataclasses import fields, replace
from importlib import import_module
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from dotime.errors import UsageError

# A NumPy array, or a Tensor after `suite.with_format("torch")`.
ArrayOrTensor: TypeAlias = Any
T = TypeVar("T", bound=Any)


def torch() -> Any:
    try:
        return import_module("torch")
    except ModuleNotFoundError as error:
        raise UsageError("the 'torch' format needs torch, which is not installed") from error


def is_tensor(values: Any) -> bool:
    return hasattr(values, "detach")


def to_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    """Copy a batch, converting its NumPy arrays to Tensors."""
    arrays = {key: value for key, value in batch.items() if isinstance(value, np.ndarray)}
    nested = {key: to_tensors(value) for key, value in batch.items() if isinstance(value, dict)}
    return batch | nested | {key: torch().from_numpy(array) for key, array in arrays.items()}


def like(model: ArrayOrTensor, array: ArrayOrTensor) -> ArrayOrTensor:
    """Convert `array` to a Tensor if `model` is one."""
    return torch().from_numpy(array) if is_tensor(model) else array


def with_tensors(record: T) -> T:
    """Copy a dataclass, converting its NumPy fields to Tensors."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return replace(record, **{name: torch().from_numpy(array) for name, array in arrays.items()})


def to_numpy(values: Any) -> ArrayOrTensor:
    """Convert any array-like to NumPy, including a Tensor that has a gradient or is on a GPU."""
    return np.asarray(values.detach().cpu() if is_tensor(values) else values)


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """Check an integer argument and return a plain int, since JSON cannot hold NumPy's."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number, {minimum} or more, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Check a boolean argument. Text such as "false" is refused, since Python treats it as True."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise UsageError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole_number("seed", seed))


def real_array(values: Any) -> NDArray[Any]:
    """Convert values to an array of floats, with NaN for masked cells.

    Raises ValueError for text, dates and complex numbers, all of which NumPy would convert.
    """
    array: NDArray[Any] = to_numpy(values)
    if array.dtype.kind != "f":
        is_real = array.dtype.kind in "iub" or (
            array.dtype.kind == "O" and all(isinstance(item, Real) for item in array.flat)
        )
        if not is_real:
            raise ValueError(f"expected real numbers, not {array.ravel()[:1]!r}")
        array = array.astype(np.float64)
    if isinstance(values, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(values), array.dtype.type(np.nan), array)
    return array


def one_per_query(values: Any, n_queries: int) -> NDArray[np.float64]:
    """Check predictions and flatten them. A matrix is refused, since it may be transposed."""
    array = real_array(values)
    if array.size != n_queries:
        raise ValueError(f"it returned {array.size} predictions for {n_queries} queries")
    if array.size and max(array.shape, default=1) != array.size:
        raise ValueError(
            f"it returned shape {array.shape}; return a flat array in the order of the queries"
        )
    return array.astype(np.float64).ravel()


def scrambled(bits: NDArray[Any]) -> NDArray[Any]:
    """Mix the bits with SplitMix64's finaliser, so that a sum of the results is a good hash."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[Any] = bits ^ (bits >> 31)
    return mixed
