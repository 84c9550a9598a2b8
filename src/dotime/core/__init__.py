"""The basic values that all other packages use: episodes, interventions and their metadata.

Nothing here reads or writes files. Start at `episode.py`.
"""

from importlib import import_module, metadata

from dotime.errors import InstallError


def _require_working_pyarrow() -> None:
    """Explain a broken install: pyarrow 26 and later need NumPy 2, but do not tell pip so."""
    try:
        numpy_version = metadata.version("numpy")
        # Import pyarrow only if the versions conflict, because a SQL query does not need it.
        if (
            not numpy_version.startswith("1.")
            or int(metadata.version("pyarrow").split(".")[0]) < 26
        ):
            return
    except metadata.PackageNotFoundError:
        return
    try:
        import_module("pyarrow")
    except ImportError as error:
        raise InstallError(
            f"pyarrow cannot be imported beside NumPy {numpy_version} ({error}). To keep NumPy 1, "
            'run: pip install "pyarrow<26". Otherwise: pip install "numpy>=2"'
        ) from None


_require_working_pyarrow()
