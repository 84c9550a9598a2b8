"""The numbers and arrays that callers and their models hand over. torch is never a dependency."""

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
    """A copy of a batch whose NumPy arrays are Tensors."""
    arrays = {key: value for key, value in batch.items() if isinstance(value, np.ndarray)}
    nested = {key: to_tensors(value) for key, value in batch.items() if isinstance(value, dict)}
    return batch | nested | {key: torch().from_numpy(array) for key, array in arrays.items()}


def like(model: ArrayOrTensor, array: ArrayOrTensor) -> ArrayOrTensor:
    """`array` as a Tensor if `model` is one."""
    return torch().from_numpy(array) if is_tensor(model) else array


def with_tensors(record: T) -> T:
    """A copy of a dataclass whose NumPy fields are Tensors."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return replace(record, **{name: torch().from_numpy(array) for name, array in arrays.items()})


def to_numpy(values: Any) -> ArrayOrTensor:
    """Any array-like as NumPy, including a Tensor that has a gradient or lives on a GPU."""
    return np.asarray(values.detach().cpu() if is_tensor(values) else values)


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """An argument as a plain int, which JSON can hold where a NumPy integer fails."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} must be a whole number, {minimum} or more, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """An argument as a bool. Text such as "false" is refused, since Python takes it for True."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise UsageError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else whole_number("seed", seed))


def real_array(values: Any) -> NDArray[Any]:
    """An array of floats, with NaN for masked cells.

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
    """Predictions as a flat array. A grid is refused, since it may be transposed."""
    array = real_array(values)
    if array.size != n_queries:
        raise ValueError(f"it returned {array.size} predictions for {n_queries} queries")
    if array.size and max(array.shape, default=1) != array.size:
        raise ValueError(
            f"it returned shape {array.shape}; return a flat array in the order of the queries"
        )
    return array.astype(np.float64).ravel()


def scrambled(bits: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's last step. Each bit then depends on all the others, so sums are hashes too."""
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: NDArray[Any] = bits ^ (bits >> 31)
    return mixed
