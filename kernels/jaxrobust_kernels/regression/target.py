"""The posterior that the samplers aim at, with all latent variables integrated out."""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrobust_kernels.numerics.arrays import namespace, operand
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.programs import STATIC
from jaxrobust_kernels.regression import densities, padding
from jaxrobust_kernels.regression.cells import Cells
from jaxrobust_kernels.regression.censoring import CensoredRows
from jaxrobust_kernels.regression.priors import CoefPrior

_DISTANT = 5  # Posterior widths, beyond which two starts count as different modes.


class Parameters(NamedTuple):
    """One draw, in conditioned units.

    Attributes:
        coef: ``(k,)``.
        scale_coef: ``(q,)`` coefficients of the log scale.
        log_scale: Of sigma for Student-t and normal errors, and of tau for EP.
        shape: ``1 / df`` or ``power ** -0.5``; zero for normal errors.
    """

    coef: Array
    scale_coef: Array
    log_scale: Array
    shape: Array


class Point(NamedTuple):
    """An unconstrained position, its log density and, for EP, the log p-norm of its residuals."""

    position: Array
    log_density: Array
    log_norm: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Target:
    """A regression whose coefficients, log scale and scale coefficients are all near zero.

    A position holds ``coef`` and ``scale_coef``; then ``log(sigma * (1 + x))``, unless the errors
    are EP, whose scale integrates out; then the logit of a free shape within its bounds.

    Attributes:
        w: ``(k, n)`` whitened predictors.
        y: ``(n,)`` responses.
        z: ``(q, n)`` centred, orthogonal predictors of the log scale.
        scale_coef_mean: The mean of the normal prior of ``scale_coef``, of unit covariance.
        half: ``(n,)`` half widths of the cells of rounded responses, or None.
        excess: The sum of the logs of the factors by which remote rows were shortened.
        lower: The least shape, or the fixed one.
        upper: The greatest.
        prior: A NumPyro distribution of df or power, or None for the named prior.
        starts: Two stacked points for chains to start around.
        leaps: Changes of the coefficients that lead from one mode to another, or zeros.
        law: "t", "ep" or "normal".
        prior_name: "independence", "jeffreys-rule" or "reference".
        free: Whether the shape is estimated.
        places: ``(n,)`` places of the unrounded responses in their cells, to be held fixed while
            the parameters move. None takes ``y`` as exact.
        num_present: How many rows are real, or None for all. The others come last, and are zero
            in ``w``, ``y``, ``z`` and ``half``, so that most sums need no mask.
        censored: Further rows, which the other fields do not hold or count; or None.
        coef_prior: None if the prior of the coefficients is flat.
    """

    w: Array
    y: Array
    z: Array
    scale_coef_mean: Array
    half: Array | None
    excess: Array
    lower: Array
    upper: Array
    prior: Any
    starts: Parameters
    leaps: Array
    law: str = dataclasses.field(metadata=STATIC)
    prior_name: str = dataclasses.field(metadata=STATIC)
    free: bool = dataclasses.field(metadata=STATIC)
    places: Array | None = None
    num_present: Array | None = None
    censored: CensoredRows | None = None
    coef_prior: CoefPrior | None = None

    @property
    def length(self) -> int:
        """The rows that are held, be they real or not, censored or not."""
        return len(self.y) + (0 if self.censored is None else len(self.censored.y))

    @property
    def conjugate(self) -> bool:
        """Whether the coefficients have the full conditionals of the scale mixtures."""
        return self.censored is None and self.coef_prior is None

    @property
    def num_rows(self) -> Array | int:
        """The number of real rows. If it is an array, it has the dtype of ``y``."""
        return len(self.y) if self.num_present is None else self.num_present.astype(self.y.dtype)

    @property
    def prior_power(self) -> int:
        """``a - 1``, where the scale's prior is ``scale ** -a``."""
        return len(self.w) * (self.prior_name == "jeffreys-rule")

    @property
    def scale_power(self) -> Array | int:
        """The power of the scale that divides the density of its log."""
        return self.num_rows + self.prior_power

    def kept(self, a: Array, fill: float = 0) -> Array:
        """``a``, which has an entry for each row, with ``fill`` for those that are not real."""
        return operand(padding.kept(a, self.num_present, fill))

    def padded(self, size: int, num_censored: int = 0) -> "Target":
        """The same posterior in so many rows of each kind. They are concrete, and all real."""

        def pad(rows: Any, size: int) -> Any:
            return jax.tree.map(
                lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, size - a.shape[-1])]), rows
            )

        fields = pad({"w": self.w, "y": self.y, "z": self.z, "half": self.half}, size)
        fields |= {
            "censored": pad(self.censored, num_censored),
            "num_present": np.int32(len(self.y)),
        }
        return dataclasses.replace(self, **fields)

    def given(self, places: Array | None) -> "Target":
        """The posterior given these ``places``."""
        return dataclasses.replace(self, places=places)

    def part(self, number: Array, num_parts: int) -> "Target":
        """One of so many equal parts of the rows, for its ``misfit``. Zeros fill the last."""

        def cut(a: Array) -> Array:
            size = -(-a.shape[-1] // num_parts)
            start = jnp.minimum(number * size, a.shape[-1] - size)
            new = jnp.expand_dims(start + jnp.arange(size) >= number * size, range(a.ndim - 1))
            return jnp.where(new, lax.dynamic_slice_in_dim(a, start, size, -1), 0)

        rows = {name: getattr(self, name) for name in ("w", "y", "z", "half", "places", "censored")}
        return dataclasses.replace(self, **jax.tree.map(cut, rows))

    def assert_shapes(self) -> None:
        """Check that the arrays agree in their numbers of rows and coefficients."""
        k, q, n = len(self.w), len(self.z), len(self.y)
        chex.assert_shape([a for a in (self.y, self.half, self.places) if a is not None], (n,))
        chex.assert_shape([self.w, self.z, self.scale_coef_mean], [(k, n), (q, n), (q,)])
        chex.assert_shape([self.leaps, *self.starts], [(None, k), (2, k), (2, q), (2,), (2,)])
        chex.assert_shape([self.excess, self.lower, self.upper], ())

    def split(self, position: Array) -> Parameters:
        """The parameters at a position. An EP scale is left at zero."""
        k, q, shape = len(self.w), len(self.z), self.lower
        if self.free:
            shape += (self.upper - self.lower) * jax.nn.sigmoid(position[-1])
        log_scale = 0 * shape if self.law == "ep" else position[k + q] - jnp.log1p(shape)
        # An empty slice of a concatenation makes XLA mangle the program's LAPACK calls.
        scale_coef = position[k : k + q] if q else jnp.zeros(0, position.dtype)
        return Parameters(position[:k], scale_coef, log_scale, shape)

    def join(self, parameters: Parameters) -> Array:
        """The position of ``parameters``."""
        coef, scale_coef, log_scale, shape = parameters
        xp, parts = namespace(parameters, self), [coef, scale_coef]
        if self.law != "ep":
            parts.append((log_scale + xp.log1p(shape))[None])
        if self.free:
            parts.append(logit((shape - self.lower) / (self.upper - self.lower))[None])
        return xp.concatenate(parts)

    @property
    def _distant_starts(self) -> Array:
        first, second = self.starts.coef
        return self.num_rows * ((second - first) ** 2).sum() > _DISTANT**2

    @property
    def multimodal(self) -> Array:
        """Whether the pilot found more than one mode, or the priors may make several."""
        found = self._distant_starts | (self.leaps != 0).any()
        return found if self.coef_prior is None else found | self.coef_prior.irregular

    def gaps(self) -> Array:
        """Differences between the positions of modes: the leaps, and that of two distant starts."""
        first, second = jax.vmap(self.join)(self.starts)
        leaps = jnp.pad(self.leaps, ((0, 0), (0, len(first) - len(self.w))))
        return jnp.concatenate([jnp.where(self._distant_starts, second - first, 0)[None], leaps])

    def residuals(self, position: Array) -> Array:
        """The responses less their fit."""
        return self.y - matmul(position[: len(self.w)], self.w)

    def shrinkage(self, scale_coef: Array) -> Array | float:
        """The common scale over each row's own."""
        return jnp.exp(-matmul(scale_coef, self.z)) if len(self.z) else 1.0

    def cells(self, at: Parameters, residuals: Array | None = None) -> tuple[Cells, Array]:
        """The cells of the standardised errors, and the inverse scales that standardise them."""
        assert self.half is not None
        factors = self.shrinkage(at.scale_coef) * jnp.exp(-at.log_scale)
        r = self.residuals(at.coef) if residuals is None else residuals
        return Cells.around(r * factors, self.half * factors, at.shape), factors

    def log_prior(self, shape: Array) -> Array:
        """The unnormalised log prior density of the shape's coordinate."""
        if self.prior is not None:
            order = 1 if self.law == "t" else 2
            value = self.prior.log_prob(shape**-order).reshape(()).astype(shape.dtype)
            return value - (order + 1) * jnp.log(shape)
        if self.law == "t":
            return densities.t_log_prior(shape, self.prior_power)
        return densities.ep_log_prior(shape, self.prior_name, len(self.w))

    def misfit(self, at: Parameters, residuals: Array | None = None) -> Array:
        """All that the log density needs of the rows.

        For EP it is the log p-norm of the residuals, and otherwise a sum over the rows.
        """
        r = self.residuals(at.coef) if residuals is None else residuals
        r = r * self.shrinkage(at.scale_coef)
        if self.law == "ep":
            return densities.log_norm(r, at.shape**-2)
        errors, log_stretch = r * jnp.exp(-at.log_scale), jnp.zeros_like(at.shape)
        if self.places is not None:
            offsets, log_stretches = self.cells(at, residuals)[0].offsets(self.places)
            errors, log_stretch = errors + offsets, log_stretches.sum()
        if self.law == "normal":
            total = jnp.sum(errors**2) / 2 - log_stretch
        else:
            total = (1 + 1 / at.shape) * jnp.sum(jnp.log1p(at.shape * errors**2)) / 2 - log_stretch
        return total if self.censored is None else total + self.censored.misfit(*at, self.law)

    def pooled(self, misfits: Array, shape: Array) -> Array:
        """The misfit of all rows, from those of some parts."""
        if self.law != "ep":
            return misfits.sum()
        top = misfits.max()
        return top + shape**2 * jnp.log(jnp.sum(jnp.exp((misfits - top) / shape**2)))

    def evaluate(
        self, position: Array, residuals: Array | None = None, misfit: Array | None = None
    ) -> Point:
        """The log posterior density of a position, whose residuals or misfit may be at hand."""
        coef, scale_coef, log_scale, shape = at = self.split(position)
        misfit = self.misfit(at, residuals) if misfit is None else misfit
        log_norm = misfit if self.law == "ep" else jnp.zeros_like(shape)
        if self.law == "ep":
            value = lax.lgamma(1 + self.scale_power * shape**2)
            value -= self.scale_power * (lax.lgamma(1 + shape**2) + log_norm)
        else:
            value = -misfit - self.scale_power * log_scale
        if self.law == "t":
            value += self.num_rows * densities.t_constant(shape) - (1 + 1 / shape) * self.excess
        value -= jnp.sum((scale_coef - self.scale_coef_mean) ** 2) / 2
        if self.coef_prior is not None:
            value += self.coef_prior.log_density(coef)
        if self.free:
            value += self.log_prior(shape) + log_slope(position[-1])
        return Point(position, jnp.where(jnp.isnan(value), -jnp.inf, value), log_norm)


def logit(fraction: Array) -> Array:
    """The logit, kept finite at both ends."""
    xp, info = namespace(fraction), jnp.finfo(fraction.dtype)
    fraction = xp.clip(fraction, info.tiny**0.5, 1 - info.eps)
    return xp.log(fraction / (1 - fraction))


def log_slope(u: Array) -> Array:
    """The log derivative of the logistic function."""
    return -jnp.abs(u) - 2 * jnp.log1p(jnp.exp(-jnp.abs(u)))
