"""Bayesian-bootstrap draws of an MM estimate.

A draw solves the M-step's equations under its own weights, by reweighted least squares from the
sample's solution. Rows that the sample rejects stay out, so a draw that happens to upweight them
does not slide toward them. Its scale takes one Newton step from the sample's, which cannot break
down. The S-estimate minimises that scale, so its coefficients have no first-order effect on it.

A fit shrinks the residual of a row of leverage h by 1 - h, so the solutions alone vary too little.
Each gets a linear term of mean zero that makes up for it, as HC3 does for a sandwich variance.

Rows come divided by their ``local_scales``. Where those exceed one, the solution is another than
the MM estimate, and more precise. The estimate's error is the solution's plus their offset, so a
draw also gets a normal multiple of that offset.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import drain
from jaxrobust_kernels.mm import bisquare
from jaxrobust_kernels.numerics.linalg import MAX_DENSE, conjugate_gradients, invert, matmul
from jaxrobust_kernels.plan import Kernel, Plan
from jaxrobust_kernels.random.measure import RandomMeasure
from jaxrobust_kernels.random.weights import Stream, exponentials
from jaxrobust_kernels.status import PENDING, Outcome

_SETTLED = 0.003  # The last step of each whitened coefficient, in standard errors.
_MAX_TURNS = 1000
_STEPS_PER_WAIT = 3  # On an accelerator, whose host waits at the end of each turn.
_MAX_LOG_SCALE = 1.0
_MAX_PRODUCTS = 2**24  # Entries of a table of each row's outer product.
MAX_LEVERAGE = 0.5
_RIDGE = 1e-6
_CUTOFF = bisquare.M_TUNING


class Job(NamedTuple):
    """Rows in coordinates where their solution is zero, and its standard errors are near one.

    Attributes:
        table: ``(n, k + 2)``: predictors, then the residuals of the solution and the S-estimate.
            The predictors of a rejected row are zero.
        centre: What to subtract from a prior's atoms.
        mixing: What takes them, with a one in front, to rows of the ``table``.
        level: The mean loss in the scale's equation.
        slope: How fast that falls with the log of the scale.
        offset: ``(k,)``: how far local scales have moved the fit from the MM estimate.
        valid: False if no draw is to be made.
    """

    table: Array
    centre: Array
    mixing: Array
    level: Array
    slope: Array
    offset: Array
    valid: Array


class _Draw(NamedTuple):
    coef: Array
    turns: Array
    status: Array

    @property
    def done(self) -> Array:
        return self.status != PENDING


def _parts(job: Job, measure: RandomMeasure, index: Array) -> list[tuple[Array, Array]]:
    """One draw's tables and weights: those of the rows, and of any atoms."""
    parts = [(job.table, measure.weights(index))]
    if measure.prior:
        atoms, weights = measure.atoms(index)
        atoms = (atoms - job.centre[None]).astype(job.table.dtype)
        table = job.mixing[:1] + matmul(atoms, job.mixing[1:])
        residuals = table[:, -2:].clip(-_CUTOFF, _CUTOFF)
        x = jnp.where(jnp.abs(residuals[:, :1]) < _CUTOFF, table[:, :-2], 0)
        parts.append((jnp.concatenate([x, residuals], axis=1), weights))
    return parts


def _lost_influence(job: Job, measure: RandomMeasure) -> Array:
    """``(n, k)``: what each row's influence on the fit lacks, for its own leverage."""
    x, u = job.table[:, :-2], job.table[:, -2]
    weights = bisquare.weight(u)
    leverages = (x**2).sum(axis=1) * weights * (1 if measure.factors is None else measure.factors)
    leverages = jnp.minimum(leverages, MAX_LEVERAGE)
    return x * (weights * u * leverages / (1 - leverages))[:, None]


def _normals(pairs: Array) -> Array:
    """A normal variable from each two columns of exponential ones, by Box and Muller's method."""
    return jnp.sqrt(2 * pairs[:, ::2]) * jnp.cos(2 * jnp.pi * jnp.exp(-pairs[:, 1::2]))


def _exponentials(
    seed: Array, numbers: Array, width: int, stream: Stream, dtype: DTypeLike
) -> Array:
    return exponentials(
        seed, numbers[:, None], jnp.arange(width, dtype=jnp.int32)[None], stream, dtype
    )


@programs.jit("count", "k")
def second_variates(seed: Array, count: int, k: int) -> tuple[Array, Array]:
    """For each draw, a uniform variable that chooses between two solutions, and k normal ones."""
    values = _exponentials(seed, jnp.arange(count), 1 + 2 * k, Stream.MM_SECOND, jnp.float32)
    return jnp.exp(-values[:, :1]), _normals(values[:, 1:])


def _least_squares(parts: list[tuple[Array, Array]], products: Array | None, score: Array) -> Array:
    """Solve the normal equations of weighted predictors, whose matrix is near the identity."""
    k = len(score)
    if products is None:
        return conjugate_gradients(
            lambda v: _RIDGE * v + sum(matmul(w * matmul(v, x.T), x) for x, w in parts), score
        )
    gram = _RIDGE * jnp.eye(k, dtype=score.dtype) + matmul(parts[0][1], products).reshape(k, k)
    gram += sum(matmul(x.T * w[None], x) for x, w in parts[1:])
    return (invert(gram) * score[None]).sum(axis=1)


def draw_fits(
    job: Job, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
) -> tuple[tuple[Array, Array], None]:
    """The coefficients and the statuses of the first ``count`` draws."""
    (n, width), dtype = job.table.shape, job.table.dtype
    k, mass = width - 2, measure.mean().sum() + measure.concentration
    tolerance = k * jnp.maximum(_SETTLED**2, (4 * jnp.finfo(dtype).eps) ** 2 * mass)
    products, lost = None, _lost_influence(job, measure)
    if k <= MAX_DENSE and n * k * k <= _MAX_PRODUCTS:  # Gram matrices are then one product.
        products = (job.table[:, :k, None] * job.table[:, None, :k]).reshape(n, -1)

    def load_one(index: Array) -> tuple[list[Array], list[Array], Array, Array]:
        tables, weights = zip(*_parts(job, measure, index), strict=True)
        total = sum(a.sum() for a in weights)
        losses = (bisquare.loss(a[:, -1], bisquare.S_TUNING) for a in tables)
        excess = sum(map(matmul, weights, losses)) / total - job.level
        scale = jnp.exp(jnp.clip(excess / job.slope, -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
        scaled = [a * (mass / total) for a in weights]
        return list(tables[1:]), scaled, scale, matmul(scaled[0] - measure.mean(), lost)

    def step(
        draw: _Draw, atoms: list[Array], weights: list[Array], scale: Array, correction: Array
    ) -> _Draw:
        parts, score = [], jnp.zeros(k, dtype)
        for table, own in zip([job.table, *atoms], weights, strict=True):
            residuals = table[:, k] - matmul(draw.coef, table[:, :k].T)
            own = own * bisquare.weight(residuals / scale)
            score += matmul(own * residuals, table[:, :k])
            parts.append((table[:, :k], own))
        change = _least_squares(parts, products, score)
        size = (change**2).sum()
        status = jnp.select(
            [~jnp.isfinite(size), size < tolerance, draw.turns >= _MAX_TURNS],
            [Outcome.INVALID_INPUT.value, Outcome.OK.value, Outcome.NOT_CONVERGED.value],
            PENDING,
        )
        status = jnp.where(draw.done, draw.status, status).astype(jnp.int32)
        change += jnp.where(status == PENDING, 0, correction)
        return _Draw(draw.coef + jnp.where(draw.done, 0, change), draw.turns + 1, status)

    def load(indices: Array) -> Callable[[_Draw], _Draw]:
        loaded = jax.vmap(load_one)(indices)

        def advance(batch: _Draw) -> _Draw:
            return jax.vmap(step)(batch, *loaded)

        if not plan.accelerator:
            return advance
        return lambda batch: lax.fori_loop(0, _STEPS_PER_WAIT, lambda _, a: advance(a), batch)

    status = jnp.where(job.valid, PENDING, Outcome.INVALID_INPUT.value).astype(jnp.int32)
    draws = _Draw(jnp.zeros((count, k), dtype), jnp.zeros(count, jnp.int32), status.repeat(count))
    atoms = measure.prior.num_atoms * width if measure.prior else 0
    entries = n + atoms + k * min(k, MAX_DENSE)
    draws = drain(load, draws, plan.widths(Kernel.MM, entries, count, batch_size))
    numbers = measure.first + jnp.arange(count)
    pairs = _exponentials(measure.seed, numbers, 2, Stream.MM_OFFSETS, measure.size.dtype)
    return (draws.coef + _normals(pairs) * job.offset[None], draws.status), None
