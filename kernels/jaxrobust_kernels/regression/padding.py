"""Arrays of which only the first ``num_present`` rows count. None means that all of them do."""

import jax.numpy as jnp

from jaxrobust_kernels.batching import select
from jaxrobust_kernels.numerics.arrays import Array, namespace


def count(a: Array, num_present: Array | None) -> Array | int:
    """The number of rows that are present."""
    return len(a) if num_present is None else num_present


def kept(a: Array, num_present: Array | None, fill: Array | float = 0) -> Array:
    """``a``, with ``fill`` in the rows that are absent."""
    if num_present is None:
        return a
    return select(jnp.arange(len(a)) < num_present, a, jnp.asarray(fill, a.dtype))


def mean(a: Array, num_present: Array | None) -> Array:
    """The mean of the rows that are present."""
    return kept(a, num_present).sum(axis=0) / count(a, num_present)


def present(a: Array, num_present: Array | None) -> Array:
    """Whether each entry is in a row that is present."""
    return kept(namespace(a).ones(a.shape, bool), num_present)
