"""Read the Interfere benchmark's JSON files, convert them to episodes and write them back.

`load_benchmark` reads one file. To query many files, open them with `dotime.open_suite`.
"""

# `document.py` parses a file and `episodes.py` converts it. `methods.py` and `stages.py` run
# Interfere's forecasting methods.

import os
from pathlib import Path

from dotime.errors import DataError
from dotime.interfere.document import read_document
from dotime.interfere.scenario import Scenario

__all__ = ["Scenario", "load_benchmark"]


def load_benchmark(path: str | os.PathLike[str]) -> Scenario:
    """Read one Interfere file, as the loader in Interfere's documentation does.

    Args:
        path: The JSON file.

    Returns:
        Its keys, with the interventions that Interfere's methods take.

    Raises:
        DataError: The file is damaged. The message gives the key and the cause.

    Example:
        >>> dotime.interfere.load_benchmark("Lorenz1.json").train_states.ndim
        2
    """
    try:
        with Path(path).open("rb") as file:
            return Scenario(read_document(file, os.fstat(file.fileno()).st_size))
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
