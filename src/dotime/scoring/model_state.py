"""A digest of a model's code, parameters and weights, which is the same in every process."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from dotime.model.tensors import to_numpy

MAX_PARTS = 200_000
MAX_DEPTH = 30
METHODS = ("predict", "fit", "simulate", "forward", "__call__")


def state_digest(model: Any) -> str:
    digest = hashlib.sha256()
    for part in islice(_parts(model, {}, MAX_DEPTH), MAX_PARTS):
        digest.update(part + b"\0")
    return digest.hexdigest()[:16]


def _parts(value: Any, seen: dict[int, Any], depth: int) -> Iterator[bytes]:
    if isinstance(value, int | float | str | bytes | None):
        yield ascii(value).encode()
    elif inspect.ismodule(value) or inspect.isclass(value) or inspect.isbuiltin(value):
        yield value.__name__.encode()
    elif hasattr(type(value), "__array__") and (content := _contents(value)) is not None:
        yield content
    elif depth and id(value) not in seen:
        seen[id(value)] = value  # kept, so that no later object gets its id
        yield type(value).__name__.encode()
        for child in _children(value):
            yield from _parts(child, seen, depth - 1)


def _contents(array: Any) -> bytes | None:
    try:
        values: np.ndarray[Any, Any] = to_numpy(array)
    except (TypeError, ValueError, RuntimeError):
        return None
    return None if values.dtype.hasobject else values.tobytes()


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.iscode(value):
        return [value.co_code, value.co_names, value.co_consts]
    if inspect.isfunction(value):
        names = value.__code__.co_names
        outer = [value.__globals__[name] for name in names if name in value.__globals__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                outer.append(cell.cell_contents)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *outer]
    methods = [getattr(type(value), name, None) for name in METHODS]
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [getattr(value, "__dict__", None), *slots, *methods]
