"""Plain values with no I/O: episodes, interventions and the facts about them."""

from importlib import import_module, metadata

from dotime.errors import InstallError


def _require_working_pyarrow() -> None:
    """pyarrow 26 and later need NumPy 2 but do not declare it, so pip may keep NumPy 1."""
    try:
        numpy_version = metadata.version("numpy")
        # Otherwise it is not imported here, since a query does without it.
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
