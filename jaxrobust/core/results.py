"""What the functions return, and the warning for results that cannot be trusted."""

import dataclasses
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxrobust.core import pytrees
from jaxrobust.core.backend import rearranged
from jaxrobust.core.status import Status
from jaxrobust.core.text import plain as plain
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.programs import STATIC as STATIC

if TYPE_CHECKING:
    import xarray


_OUR_MODULES = re.compile(r"jaxrobust(_kernels)?\.")
_FORBIDDEN = re.compile(r"[/\x00-\x1f\ud800-\udfff]|^\.+$")


class ReliabilityWarning(UserWarning):
    """Part of a result is not ``ok``, or the data forced a change of prior."""


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Solution:
    """A median or quantiles. ``status``, ``num_steps`` and ``residual`` go by direction.

    Attributes:
        value: The minimiser, with the shape of ``u``, or like one row of a pytree.
        status: A ``Status`` code.
        num_steps: How often the solver evaluated the problem; 0 for rows on a line.
        residual: The dual norm of the mean gradient at the last of those points, or 0 where a
            row meets the optimality condition. It has no units.
        subset: The k + 1 rows behind an ``affine`` estimate, the base row first; or None.
    """

    value: Any
    status: Array
    num_steps: Array
    residual: Array
    subset: Array | None = None

    @property
    def ok(self) -> Array:
        """Whether ``value`` can be trusted."""
        return self.status == Status.OK


class Axis(NamedTuple):
    """An axis of a variable: its name in ArviZ, and labels for its entries or None."""

    name: str
    labels: tuple[str, ...] | None = None


class Variable(NamedTuple):
    """The draws of one variable, and the axes that follow the draw axis."""

    draws: Array
    axes: tuple[Axis, ...]


@pytrees.result
@dataclasses.dataclass(frozen=True)
class Posterior:
    """Posterior draws. ``vmap`` puts batch axes in front of the draw axis.

    Attributes:
        draws: A dict of arrays by variable, or a user's pytree. Each array has one leading draw
            axis, chain after chain.
        status: A ``Status`` code for each draw.
        model: A pytree of what was fitted, such as the sample estimate.
        num_chains: 1 for independent draws.
        num_rows: Rows of the data; 0 for ``from_draws``.
        names: The data's column names, or None.
        axes: Pairs of a variable's name and its axes, in the order that tables show them.
        markov: Whether the draws come from Markov chains, and so need R-hat and ESS.
        without_mean: The variables whose posterior mean may not exist.
        formula: For a fit by formula, its ``text`` and what encodes new frames; or None.
    """

    draws: Any
    status: Array
    model: Any
    num_chains: int = dataclasses.field(metadata=STATIC)
    num_rows: int = dataclasses.field(metadata=STATIC)
    names: tuple[str, ...] | None = dataclasses.field(metadata=STATIC)
    axes: tuple[tuple[str, tuple[Axis, ...]], ...] = dataclasses.field(default=(), metadata=STATIC)
    markov: bool = dataclasses.field(default=False, metadata=STATIC)
    without_mean: tuple[str, ...] = dataclasses.field(default=(), metadata=STATIC)
    formula: Any = dataclasses.field(default=None, metadata=STATIC)

    @property
    def ok(self) -> Array:
        """Whether each draw can be trusted."""
        return rearranged(lambda status: status == Status.OK, self.status)

    @staticmethod
    @any_mode
    def from_draws(draws: Any, *, num_chains: int = 1) -> "Posterior":
        """Anyone's draws, for ``summary``, regions, ``infer``, plots and ``save``.

        Args:
            draws: An array, a data frame or any pytree of arrays, whose leading axis holds the
                draws, chain after chain. The leading axes may also be ``(chain, draw)``. A NumPyro
                ``MCMC`` that has been run brings its own chains and divergences.
            num_chains: Static. Draws are taken as independent unless they come in several chains,
                or with an axis of chains.

        Example:
            >>> import jaxrobust, numpy as np
            >>> jaxrobust.Posterior.from_draws({"mu": np.zeros((4, 250, 3))}, num_chains=4)
            Posterior(draws={'mu': (1000, 3)}, num_chains=4, num_rows=0)
        """
        from jaxrobust.analysis.draws import from_draws

        return from_draws(draws, num_chains)

    @any_mode
    def map(self, function: Callable[[Any], Any]) -> "Posterior":
        """The posterior of ``function(draw)``, which is any pytree of arrays.

        ``function`` is written in ``jax.numpy``, and takes one draw, with the structure of
        ``draws``. An interval that few rows leave widened or unbounded is so for all that depends
        on it. A draw keeps its status, or has ``INVALID_INPUT`` if its result is not finite.

        Example:
            >>> import jaxrobust, numpy as np
            >>> posterior = jaxrobust.Posterior.from_draws({"mu": np.ones((1000, 2))})
            >>> posterior.map(lambda draw: {"ratio": draw["mu"][0] / draw["mu"][1]})
            Posterior(draws={'ratio': (1000,)}, num_chains=1, num_rows=0)
        """
        from jaxrobust.analysis.derived import derived

        return derived(self, function)

    def by_chain(self) -> Any:
        """``draws``, with the draw axis split into ``(chain, draw)``."""
        *batch, total = self.status.shape
        shape = (*batch, self.num_chains, total // self.num_chains)
        return jax.tree.map(lambda a: a.reshape(shape + a.shape[len(batch) + 1 :]), self.draws)

    def variables(self) -> dict[str, Variable]:
        """The leaves of ``draws`` by name. Nested keys are joined by dots."""
        leaves, declared = by_name(self.draws), dict(self.axes)

        def axes(name: str) -> tuple[Axis, ...]:
            rank = leaves[name].ndim - self.status.ndim
            return declared.get(name) or tuple(Axis(f"{name}_dim_{i}") for i in range(rank))

        return {name: Variable(leaves[name], axes(name)) for name in {**declared, **leaves}}

    def datasets(self) -> dict[str, "xarray.Dataset"]:
        """The groups "posterior" and "sample_stats" of ArviZ's layout.

        A variable whose name netCDF forbids, or an axis has taken, gets underscores in it.
        """
        import xarray

        if self.status.ndim > 1:
            raise ValueError(
                f"This is a batch of {self.status.shape[:-1]} posteriors; take one with "
                "jax.tree.map(lambda a: a[i], posterior)."
            )
        status = np.asarray(self.status).reshape(self.num_chains, -1)
        axes = ("chain", "draw")
        coords = {axis: np.arange(size) for axis, size in zip(axes, status.shape, strict=True)}
        variables: dict[str, Any] = {}
        labels: dict[str, list[str]] = {}
        found = self.variables()
        taken = {*axes, *(axis.name for _, own in found.values() for axis in own)}
        for given, (draws, own) in found.items():
            name = netcdf_name(given)
            while name in taken or (name != given and name in found):
                name += "_"
            taken.add(name)
            if name != given and given not in dict(self.axes):
                own = tuple(Axis(f"{name}_dim_{i}") for i in range(len(own)))
            values = np.asarray(draws).reshape(status.shape + draws.shape[1:])
            if values.dtype.name in ("float16", "bfloat16"):
                values = values.astype(np.float32)
            variables[name] = (*axes, *(axis.name for axis in own)), values
            labels |= {a.name: [*map(plain, a.labels)] for a in own if a.labels}
        facts = {"status": (axes, status)}
        if self.markov:
            facts["diverging"] = axes, status == Status.DIVERGED
        source = {"inference_library": "jaxrobust"}
        return {
            "posterior": xarray.Dataset(variables, {**coords, **labels}, source),
            "sample_stats": xarray.Dataset(facts, coords),
        }

    @any_mode
    def to_arviz(
        self, x: Any = None, y: Any = None, *, scale_x: Any = None, key: jax.Array | None = None
    ) -> Any:
        """The draws and their statuses as a ``DataTree``, or ``InferenceData`` for ArviZ 0.x.

        Given a regression's data, as ``loo`` takes them, it also has the group "observed_data".
        A likelihood adds "log_likelihood" and "posterior_predictive", whose errors come from
        ``key``, or else from a fixed one. Each holds the response, along the dimension "row".
        """
        import xarray

        groups = self.datasets()
        if x is not None or y is not None:
            from jaxrobust.effects.arviz_groups import of_data

            groups |= of_data(self, x, y, scale_x, key)
        if importlib.util.find_spec("arviz") and importlib.metadata.version("arviz")[:2] == "0.":
            return importlib.import_module("arviz").InferenceData(**groups)
        return xarray.DataTree.from_dict(groups)

    def __repr__(self) -> str:
        shapes = {name: getattr(a, "shape", a) for name, a in by_name(self.draws).items()}
        return f"Posterior(draws={shapes}, num_chains={self.num_chains}, num_rows={self.num_rows})"


def by_name(draws: Any) -> dict[str, Array]:
    """The leaves of a pytree by their dotted paths. A bare array is named "value"."""
    leaves = jax.tree.leaves_with_path(draws)
    named = {jax.tree_util.keystr(p, simple=True, separator=".") or "value": a for p, a in leaves}
    if len(named) < len(leaves):
        raise ValueError("Two leaves of draws have the same dotted name; rename one of them.")
    return named


def netcdf_name(name: str) -> str:
    """``name``, with underscores for what netCDF forbids."""
    return _FORBIDDEN.sub("_", name)


def describe_failures(tally: Array, noun: str) -> list[str]:
    """One sentence for each kind of failure in ``tally``, a count for each ``Status``."""
    return [
        f"{tally[status]} of {tally.sum()} {noun} are {status.name}: {status.advice}."
        for status in Status
        if status != Status.OK and tally[status]
    ]


def warn_of_failures(status: Array, noun: str) -> None:
    """Warn if a concrete ``status`` holds failures."""
    if isinstance(status, jax.core.Tracer):
        return
    tally = np.bincount(np.asarray(status).ravel(), minlength=len(Status))
    if failures := describe_failures(tally, noun):
        warn(" ".join(failures))


def warn(message: str) -> None:
    """Raise a ``ReliabilityWarning`` at the line that called the package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and _OUR_MODULES.match(frame.f_globals.get("__name__", "")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ReliabilityWarning, stacklevel=level)
