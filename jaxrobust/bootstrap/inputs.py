"""Data of any structure: checked, and put in a dtype that keeps its digits.

Nothing is known of a user's function, so its data cannot be centred. Host data keep their digits
by being worked on in float64, which is possible only outside JAX's transformations.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.bootstrap.model import FunctionalModel
from jaxrobust.bootstrap.prior import checked_process
from jaxrobust.core import checks
from jaxrobust.core.backend import host_float64, is_traced
from jaxrobust.core.precision import atom_dtype, too_coarse
from jaxrobust.core.results import Posterior, warn_of_failures
from jaxrobust.core.status import Status
from jaxrobust_kernels.batching import constant_unless
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.random.pytrees import Source


class Inputs(NamedTuple):
    """Checked data.

    Attributes:
        on_host: Whether to work in float64 and return NumPy arrays.
        coarse: Whether the dtype of the work, or of the atoms, blurs a column.
        valid: False if traced input was bad.
    """

    source: Source
    on_host: bool
    coarse: Array
    valid: Array
    num_observations: Array
    names: tuple[str, ...] | None

    def precision(self) -> Any:
        """The context in which to hand ``source`` to JAX."""
        return host_float64() if self.on_host else contextlib.nullcontext()

    def posterior(
        self, draws: Any, status: Array, estimate: Any, its_status: Array, *few_rows: Any
    ) -> Posterior:
        """The result, with what is known of the data added to its statuses.

        ``few_rows`` are the model's ``leverage`` and any ``piles``.
        """
        results = draws, status, estimate, its_status, few_rows
        xp: Any = np if self.on_host and not is_traced(results) else jnp

        def deliver(a: Array) -> Array:
            floating = jnp.issubdtype(a.dtype, jnp.floating)
            if xp is np:
                a = np.array(a, np.float64 if floating else None)
            elif self.on_host:  # The function closed over a tracer.
                a = a.astype(jax.dtypes.canonicalize_dtype(a.dtype))
            return xp.where(self.valid, a, xp.nan) if floating else a

        def judge(status: Array) -> Array:
            status = xp.where(self.coarse & (status == Status.OK), Status.LOW_PRECISION, status)
            return xp.where(self.valid, status, Status.INVALID_INPUT).astype(np.int32)

        draws, status, estimate, its_status, few_rows = jax.tree.map(deliver, results)
        status, prior = judge(status), self.source.prior
        warn_of_failures(status, "draws")
        model = FunctionalModel(
            estimate=estimate,
            estimate_status=judge(its_status),
            num_observations=xp.asarray(self.num_observations, float),
            concentration=0.0 if prior is None else prior.concentration,
            num_effective=xp.asarray(self._num_effective(), float),
            **dict(zip(("leverage", "piles"), few_rows, strict=False)),
        )
        return Posterior(draws, status, model, 1, len(self.source.masses), self.names)

    def _num_effective(self) -> Array:
        """Kish's effective number of clusters, if there are any."""
        masses, clusters = self.source.masses, self.source.clusters
        if clusters is None:
            return self.num_observations
        if is_traced(masses, clusters):
            sizes = jnp.bincount(clusters, masses, length=len(masses))
            return 1 / ((sizes / sizes.sum()) ** 2).sum()
        totals = np.bincount(clusters, masses)
        return totals.sum() ** 2 / (totals**2).sum()


def function(name: str, value: Any) -> Callable[..., Any]:
    """A user's function as a pytree, so that another call with it compiles nothing."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")
    if isinstance(value, jax.tree_util.Partial):
        return value
    try:
        hash(value)
    except TypeError:
        value = functools.partial(value)
    return jax.tree_util.Partial(value)


def prepare(key: Any, data: Any, counts: Any, clusters: Any, prior: Any, *others: Any) -> Inputs:
    """Check the data and what goes with them. ``others`` are the call's other arguments."""
    key = checks.key(key)
    paths, structure, names = _columns(data, counts=counts, clusters=clusters)
    leaves = [_leaf(name, leaf) for name, leaf in paths]
    n = len(leaves[0])
    for (name, _), leaf in zip(paths, leaves, strict=True):
        if len(leaf) != n:
            raise ValueError(
                f"{name} has {len(leaf)} rows but {paths[0][0]} has {n}; give every array one "
                "entry for each row, and close over anything else."
            )
    counts = checks.counts(counts, n)
    leaves = [checks.without_padding(leaf, counts) for leaf in leaves]
    clusters = None if clusters is None else _cluster_numbers(clusters, n)
    width = sum(math.prod(leaf.shape[1:]) for leaf in leaves)
    fewest = n if counts is None and clusters is None else 1
    process = checked_process(prior, width, "the numbers in one row of data", fewest)

    # Under jit even a new constant is a tracer.
    traced = is_traced(key, leaves, counts, clusters, process, others, jnp.zeros(()))
    on_host = not traced and any(isinstance(leaf, np.ndarray) for leaf in leaves)
    dtype = np.dtype(np.float64) if on_host else _working_dtype(leaves)
    masses: Array = np.ones(n) if counts is None else counts
    size = masses.sum() if clusters is None else clusters.max() + 1.0
    xp: Any = jnp if is_traced(leaves, masses, clusters) else np
    valid = xp.isfinite(size) & xp.isfinite(masses).all()
    valid &= clusters is None or (clusters.min() >= 0) & (size > 1)
    coarse: Array = False
    narrowest = dtype if process is None else min(dtype, atom_dtype(process), key=_itemsize)
    for leaf in leaves:
        if is_traced(leaf):
            valid &= jnp.isfinite(leaf).all()
        if _itemsize(narrowest) < 8 and leaf.dtype != bool:
            table = leaf.reshape(n, -1)
            table = table.astype(dtype) if is_traced(leaf) else np.asarray(table, np.float64)
            coarse |= too_coarse(table, narrowest, size)
    if not on_host:
        leaves = [_narrow(name, a, dtype) for (name, _), a in zip(paths, leaves, strict=True)]
    leaves = constant_unless(valid, leaves)
    source = Source(
        structure.unflatten(leaves),
        masses.astype(dtype),
        None if counts is None else counts.astype(dtype),
        clusters,
        process,
        seed_from(key),
    )
    return Inputs(source, on_host, coarse, valid, size, names)


def _itemsize(dtype: Any) -> int:
    return np.dtype(dtype).itemsize


def _working_dtype(leaves: list[Array]) -> Any:
    floats: list[Any] = [a.dtype for a in leaves if jnp.issubdtype(a.dtype, jnp.floating)]
    return jax.dtypes.canonicalize_dtype(
        functools.reduce(jnp.promote_types, floats, np.dtype("float32")) if floats else float
    )


def _is_table(node: Any) -> bool:
    """Whether a list or tuple holds bare numbers, and is thus an array and not a pytree."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields") or not node:
        return False
    first = node[0]
    return np.isscalar(first) or (isinstance(node, list) and _is_table(first))


def _columns(data: Any, **by_row: Any) -> tuple[list[tuple[str, Any]], Any, tuple[str, ...] | None]:
    """The named arrays of ``data``, its structure with frames as dicts, and a frame's names."""

    def split(node: Any) -> Any:
        if not hasattr(node, "columns"):
            return node
        if len(set(node.columns)) < len(node.columns):
            raise ValueError("data has repeated column names; rename or drop the copies.")
        return collections.OrderedDict((name, node[name]) for name in node.columns)

    tree = jax.tree.map(split, data, is_leaf=_is_table)
    paths, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_table)
    if not paths:
        raise ValueError("data holds no arrays; give at least one, with a row per observation.")
    named = [(f"data{jax.tree_util.keystr(path)}", leaf) for path, leaf in paths]
    labelled = [(name, a) for name, a in (*named, *by_row.items()) if hasattr(a, "axes")]
    for name, other in labelled[1:]:
        checks.require_aligned(labelled[0][1], **{name: other})
    return named, structure, tuple(map(str, data.columns)) if hasattr(data, "columns") else None


def _leaf(name: str, value: Any) -> checks.Values:
    """A finite array of rows. Host integers and booleans stay so, and other numbers are float64."""
    array = checks.numbers(name, value)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(
            f"{name} must have a leading axis of one or more rows, not shape {array.shape}; "
            "close over constants."
        )
    if is_traced(array):
        return array
    finite = np.isfinite(np.asarray(array)).reshape(len(array), -1).all(axis=1)
    if not finite.all():
        raise ValueError(f"{name} is not finite in row {finite.argmin()}; drop or impute that row.")
    if isinstance(array, jax.Array) or (given := np.asarray(value)).dtype.kind not in "biu":
        return array
    # Small integers would wrap around in a user's arithmetic.
    return given if given.dtype in (bool, np.uint64) else given.astype(np.int64)


def _narrow(name: str, leaf: checks.Values, dtype: Any) -> checks.Values:
    """``leaf`` in one of JAX's present dtypes, or an error if it is out of their range."""
    if isinstance(leaf, jax.Array) or leaf.dtype == bool:
        return leaf
    floating = leaf.dtype.kind == "f"
    with np.errstate(over="ignore"):
        narrowed = leaf.astype(dtype if floating else jax.dtypes.canonicalize_dtype(leaf.dtype))
    lost = (np.isinf(narrowed) if floating else narrowed != leaf).reshape(len(leaf), -1).any(axis=1)
    if lost.any():
        raise ValueError(
            f"{name} is too large in row {lost.argmax()} for {narrowed.dtype}, which a traced call "
            "uses; subtract an origin, call outside jit and vmap, or enable jax_enable_x64."
        )
    return narrowed


def _cluster_numbers(labels: Any, n: int) -> Array:
    """Each row's cluster, numbered from 0 in sorted order; -1 for a traced label that is NaN."""
    array = labels if is_traced(labels) else np.asarray(labels)
    if array.shape != (n,):
        raise ValueError(f"clusters must have shape ({n},), one label per row, not {array.shape}.")
    if is_traced(array):
        return jnp.where(array == array, jnp.unique_inverse(array, size=n)[1], -1).astype("int32")
    import pandas

    given = np.asarray(labels, object) if isinstance(labels, list | tuple) else array
    numbers, distinct = pandas.factorize(given, sort=True)
    if (numbers < 0).any():
        raise ValueError(f"clusters is missing in row {numbers.argmin()}; label or drop that row.")
    if len(distinct) < 2:
        raise ValueError("clusters holds one label only, so no draws would differ; give several.")
    return numbers.astype(np.int32)
