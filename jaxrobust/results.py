"""What the functions return, and the warning for results that cannot be trusted."""

import dataclasses
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrobust_kernels.status import Status

if TYPE_CHECKING:
    import xarray

__all__ = ["Posterior", "ReliabilityWarning", "Solution", "Status"]

Array = Any
"""NumPy for host data in an untraced call, and JAX otherwise."""

STATIC = {"static": True}
"""Marks a dataclass field as part of a pytree's structure, not one of its leaves."""


class ReliabilityWarning(UserWarning):
    """Part of a result is not ``ok``."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution:
    """A median or quantiles. All but ``value`` have one entry for each direction.

    Attributes:
        value: The minimiser, with the shape of ``u``.
        status: A ``Status`` code.
        num_steps: How often the solver evaluated the problem; 0 for rows on a line.
        residual: The dual norm of the mean gradient at the last of those points, or 0 where a
            row meets the optimality condition. It has no units.
    """

    value: Array
    status: Array
    num_steps: Array
    residual: Array

    @property
    def ok(self) -> Array:
        """Whether ``value`` can be trusted."""
        return self.status == Status.OK


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Posterior:
    """Posterior draws. ``vmap`` puts batch axes in front of the draw axis.

    Attributes:
        draws: Arrays by variable, with one leading draw axis, chain after chain.
        status: A ``Status`` code for each draw.
        model: A pytree of what was fitted, such as the sample estimate.
        num_chains: 1 for independent draws.
        num_rows: Rows of the data.
        names: The data's column names, which label the last axis of each variable, or None.
    """

    draws: dict[str, Array]
    status: Array
    model: Any
    num_chains: int = dataclasses.field(metadata=STATIC)
    num_rows: int = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether each draw can be trusted."""
        return self.status == Status.OK

    def by_chain(self) -> dict[str, Array]:
        """``draws``, with the draw axis split into ``(chain, draw)``."""
        axis = self.status.ndim - 1
        return {
            name: a.reshape(*a.shape[:axis], self.num_chains, -1, *a.shape[axis + 1 :])
            for name, a in self.draws.items()
        }

    def to_arviz(self) -> "xarray.DataTree":
        """The draws and their statuses in ArviZ's layout."""
        import xarray

        if self.status.ndim > 1:
            raise ValueError(
                f"This is a batch of {self.status.shape[:-1]} posteriors; take one with "
                "jax.tree.map(lambda a: a[i], posterior)."
            )
        status = np.asarray(self.status).reshape(self.num_chains, -1)
        axes = ("chain", "draw")
        coords = {axis: np.arange(size) for axis, size in zip(axes, status.shape, strict=True)}
        variables = {
            name: (axes + ("direction", "column")[4 - a.ndim :], np.asarray(a))
            for name, a in self.by_chain().items()
        }
        columns = {"column": list(self.names)} if self.names else {}
        return xarray.DataTree.from_dict(
            {
                "posterior": xarray.Dataset(variables, {**coords, **columns}),
                "sample_stats": xarray.Dataset({"status": (axes, status)}, coords),
            }
        )

    def __repr__(self) -> str:
        shapes = {name: getattr(a, "shape", a) for name, a in self.draws.items()}
        return f"Posterior(draws={shapes}, num_chains={self.num_chains}, num_rows={self.num_rows})"


def describe_failures(tally: Array, noun: str) -> list[str]:
    """One sentence for each kind of failure in ``tally``, a count for each ``Status``."""
    return [
        f"{tally[status]} of {tally.sum()} {noun} are {status.name}: {status.advice}."
        for status in Status
        if status != Status.OK and tally[status]
    ]


def warn_of_failures(status: Array, noun: str) -> None:
    """Warn, at the line that called the package, if a concrete ``status`` holds failures."""
    if isinstance(status, jax.core.Tracer):
        return
    tally = np.bincount(np.asarray(status).ravel(), minlength=len(Status))
    if failures := describe_failures(tally, noun):
        level, frame, package = 1, sys._getframe(), os.path.dirname(__file__) + os.sep
        while frame.f_back and frame.f_code.co_filename.startswith(package):
            level, frame = level + 1, frame.f_back
        warnings.warn(" ".join(failures), ReliabilityWarning, stacklevel=level)
