"""Torch tensors for users who have torch. It is never a dependency."""

from dataclasses import fields, replace
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dotime.errors import UsageError

# A NumPy array, or a Tensor after `suite.with_format("torch")`.
Array: TypeAlias = Any
Record = TypeVar("Record", bound=Any)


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


def like(model: Array, array: Array) -> Array:
    """`array` as a Tensor if `model` is one."""
    return torch().from_numpy(array) if is_tensor(model) else array


def with_tensors(record: Record) -> Record:
    """A copy of a dataclass whose NumPy fields are Tensors."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return replace(record, **{name: torch().from_numpy(array) for name, array in arrays.items()})


def to_numpy(values: Any) -> Array:
    """Any array-like as NumPy, including a Tensor that has a gradient or lives on a GPU."""
    return np.asarray(values.detach().cpu() if is_tensor(values) else values)
