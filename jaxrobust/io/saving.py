"""Save a posterior as netCDF in ArviZ's layout, and load it again."""

import dataclasses
import io
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrobust
from jaxrobust.core import checks, files
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.io import codec, stored
from jaxrobust.regression.model import RegressionModel
from jaxrobust_kernels.numerics.arrays import Array

_WIDER = {"bool": "int8", "float16": "float32", "bfloat16": "float32"}  # netCDF lacks these.
_DTYPES = {"float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))}


def save(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    """Write a posterior to a netCDF file, which ArviZ and xarray can open too.

    The data are not saved. An existing file is replaced only when the new one is complete.
    """
    import xarray

    if not isinstance(posterior, Posterior):
        raise TypeError(f"posterior must be a Posterior, not {type(posterior).__name__}.")
    if is_traced(posterior):
        raise TypeError("The posterior is traced; return it from jit or vmap, and save it there.")
    if not (folder := Path(path).parent).is_dir():
        raise FileNotFoundError(f"There is no folder {str(folder)!r} to save into.")
    groups = posterior.datasets()
    others: dict[str, Any] = {}
    leaves = [posterior.status, *(variable.draws for variable in posterior.variables().values())]
    shown = ["sample_stats/status", *(f"posterior/{name}" for name in groups["posterior"])]
    places = dict(zip(map(id, leaves), shown, strict=True))

    def store(array: Array | np.generic) -> dict[str, Any]:
        if (dtype := array.dtype.name) not in _DTYPES | _WIDER.keys():
            raise TypeError(f"The posterior holds an array of {dtype}, which netCDF cannot store.")
        if (place := places.get(id(array))) is None:
            name = f"array_{len(others)}"
            others[name] = f"{name}_entry", np.asarray(array, _WIDER.get(dtype)).ravel()
            place = f"{stored.GROUP}/{name}"
        kind = "jax" if isinstance(array, jax.Array) else "numpy"
        return {"at": place, "shape": array.shape, "dtype": dtype, "kind": kind}

    structure = json.dumps(codec.encode(posterior, store), allow_nan=False)
    groups[stored.GROUP] = xarray.Dataset(others, attrs={"structure": structure})
    groups["posterior"].attrs["inference_library_version"] = jaxrobust.__version__
    checksums = {
        f"/{group}": {name: {"fletcher32": True} for name in data if data[name].size}
        for group, data in groups.items()
    }
    tree = xarray.DataTree.from_dict(
        {"/": xarray.Dataset(attrs={stored.VERSION: stored.FORMAT}), **groups}
    )
    # HDF5 crashes the process when one of its own writes fails, so it only writes to memory.
    content = io.BytesIO()
    tree.to_netcdf(content, engine="h5netcdf", encoding=checksums)
    with files.replacing(path) as partial:
        partial.write_bytes(content.getbuffer())


def load(path: str | os.PathLike[str]) -> Posterior:
    """Read what ``save`` wrote, in this release or an earlier one. No code in the file is run."""
    return stored.read(path, _read_any_format)


def _read_any_format(file: Any) -> Posterior:
    return _from_format_1(_read(file)) if file.attrs[stored.VERSION] == 1 else _read(file)


def _read(file: Any) -> Posterior:
    def fetch(place: dict[str, Any]) -> Array:
        variable, dtype = file[place["at"]], place["dtype"]
        if dtype not in _DTYPES | _WIDER.keys() or variable.dtype.kind not in "iuf":
            raise ValueError(f"{place['at']} does not hold numbers")
        checks.require_size(f"The number of entries of {place['at']}", math.prod(variable.shape))
        array = np.asarray(variable[...]).astype(jnp.dtype(dtype)).reshape(place["shape"])
        # Without jax_enable_x64, float64 keeps its digits by staying on the host.
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jnp.asarray(array) if place["kind"] == "jax" and fits else array[()]

    posterior = codec.decode(stored.structure(file), fetch)
    if not isinstance(posterior, Posterior):
        raise ValueError("it holds something else")
    model = posterior.model
    if isinstance(getattr(model, "concentration", None), float):  # One for all the samples.
        masses = 0 * model.num_observations + model.concentration
        return dataclasses.replace(
            posterior, model=dataclasses.replace(model, concentration=masses)
        )
    return posterior


def _from_format_1(posterior: Posterior) -> Posterior:
    """Format 1 has "scale_coef", for each standard deviation, where 2 has "scale_slope".

    The fields that format 2 added have defaults.
    """
    if not isinstance(posterior.model, RegressionModel) or "scale_coef" not in posterior.draws:
        return posterior
    draws = dict(posterior.draws)
    draws["scale_slope"] = draws.pop("scale_coef") / posterior.model.scale_sd[None]
    axes = tuple(("scale_slope" if a == "scale_coef" else a, own) for a, own in posterior.axes)
    return dataclasses.replace(posterior, draws=draws, axes=axes)
