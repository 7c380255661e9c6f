"""Open the file of a saved posterior, and check its format. This imports no JAX."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

FORMAT = 2
VERSION, GROUP = "jaxrobust_format", "jaxrobust"

T = TypeVar("T")


def read(path: str | os.PathLike[str], reader: Callable[[Any], T]) -> T:
    """What ``reader`` makes of the open HDF5 file. If it raises, the file counts as damaged."""
    # A file that h5netcdf has half opened prints a traceback when it is collected.
    import h5py  # type: ignore[import-untyped]

    name = repr(os.fspath(path))
    with Path(path).open("rb") as handle:
        try:
            with h5py.File(handle, "r") as file:
                version = file.attrs.get(VERSION)
                if version is not None and version <= FORMAT:
                    return reader(file)
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            raise ValueError(
                f"{name} is damaged, or is not a saved posterior ({error})."
            ) from error
    if version is None:
        raise ValueError(f"{name} is a netCDF file, but jaxrobust.save did not write it.")
    raise ValueError(
        f"{name} has format {version}, and this release reads up to {FORMAT}; upgrade jaxrobust."
    )


def structure(file: Any) -> Any:
    """The posterior as ``codec.encode`` gave it."""
    return json.loads(file[GROUP].attrs["structure"])
