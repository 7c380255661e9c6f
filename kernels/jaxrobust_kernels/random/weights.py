"""Unnormalised Dirichlet weights, each a function of (seed, draw, row) alone.

The weight of a row seen once is ``-log(uniform(word))``, where ``word`` is entry ``row % 4`` of
Philox at the counter ``(row // 4, draw, seed[0], seed[1])``, under the key ``(0, 0)``. Other keys
are ``(stream, attempt)``. With the seed in the counter, the round keys are constants.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.numerics.reductions import together
from jaxrobust_kernels.random.philox import philox, uniform


class Stream(enum.IntEnum):
    """Independent uses of one seed."""

    ROWS = 0
    COUNTED_ROWS = 1
    STICKS = 2
    PRIOR_MASS = 3
    ATOMS = 4
    CHAIN_UNIFORMS = 32
    CHAIN_GAMMAS = 33
    CHAIN_KEYS = 34
    MM_OFFSETS = 35
    MM_SECOND = 36


class Order(enum.Enum):
    """What is known of the rows along the last axis. It changes the speed, and never a weight.

    Attributes:
        ANY: Nothing, so each row needs a Philox block to itself.
        BLOCKS: They are whole blocks of four.
        INTERLEAVED: Such rows, reordered by ``interleave``. A CPU merges a block's four words more
            slowly than it makes them four times over.
    """

    ANY = enum.auto()
    BLOCKS = enum.auto()
    INTERLEAVED = enum.auto()


def exponentials(
    seed: Array,
    draw: Array,
    rows: Array,
    stream: Stream,
    dtype: DTypeLike,
    order: Order = Order.ANY,
) -> Array:
    """Exp(1) variables at positions ``rows`` of a stream."""
    shape = jnp.broadcast_shapes(jnp.shape(draw), rows.shape)

    def block(draw: Array, rows: Array) -> list[Array]:
        # XLA would carry an axis of length one through Philox, with a compiler pass for each step.
        numbers, draws = (a.squeeze() for a in jnp.broadcast_arrays(rows >> 2, draw))
        return philox((stream, 0), (numbers, draws, *seed))

    def entry(words: list[Array], place: Array) -> Array:
        a, b, c, d = words
        return jnp.where(place & 2, jnp.where(place & 1, d, c), jnp.where(place & 1, b, a))

    def repeated() -> Array:
        # A GPU's thread takes four neighbours, and LLVM finds that their blocks are the same.
        words = block(draw[..., None], jnp.repeat(rows[..., ::4, None], 4, axis=-1))
        return entry(words, jnp.broadcast_to(jnp.arange(4), words[0].shape))

    if order is Order.INTERLEAVED:
        word = jnp.concatenate(together(block(draw, rows[..., : shape[-1] // 4])), axis=-1)
    elif order is Order.BLOCKS:
        word = lax.platform_dependent(
            cuda=repeated, default=lambda: jnp.stack(block(draw, rows[..., ::4]), axis=-1)
        )
    else:
        word = entry(block(draw, rows), jnp.broadcast_to(rows, shape).squeeze())
    return -jnp.log(uniform(word, dtype)).reshape(shape)


def interleave(a: Array) -> Array:
    """Reorder the last axis as entries 0, 4, 8, ..., then 1, 5, 9, ..., and so on to the fourth."""
    return a.reshape(*a.shape[:-1], -1, 4).swapaxes(-1, -2).reshape(a.shape)


def row_weights(
    seed: Array,
    draw: Array,
    rows: Array,
    counts: Array | None,
    dtype: DTypeLike,
    order: Order = Order.ANY,
) -> Array:
    """The weights of ``draw`` at ``rows``: Gamma(counts), or Exp(1) without counts.

    ``draw``, ``rows`` and ``counts`` broadcast together.
    """
    single = exponentials(seed, draw, rows, Stream.ROWS, dtype, order)
    if counts is None:
        return single
    several = gamma(seed, draw, rows, counts, Stream.COUNTED_ROWS, counts > 1)
    return jnp.where(counts > 1, several, single * counts)


def stick_weights(
    seed: Array, draw: Array, concentration: Array | float, num_atoms: int, dtype: DTypeLike
) -> Array:
    """Weights of the prior's atoms: a Gamma(concentration) mass, broken into sticks."""
    variables = exponentials(seed, draw, jnp.arange(num_atoms + 1), Stream.STICKS, dtype)
    # Gamma(M) is Gamma(M + 1) times a Beta(M, 1) variable, as is what each break leaves.
    mass = jnp.asarray(concentration, dtype)
    losses = variables / mass
    boosted = gamma(seed, draw, jnp.array(0), mass + 1, Stream.PRIOR_MASS)
    boosted = differentiable_gamma(boosted, mass + 1)
    left = boosted * jnp.exp(-jnp.cumsum(losses[:-1]))
    return left * (-jnp.expm1(-losses[1:])).at[-1].set(1)


class _Attempts(NamedTuple):
    number: Array
    found: Array  # Zero until a proposal is accepted.


def gamma(
    seed: Array, draw: Array, rows: Array, shape: Array, stream: Stream, wanted: Array | bool = True
) -> Array:
    """Gamma variables of shape at least 1, by Marsaglia and Tsang's rejection method.

    Those not ``wanted`` are one. If none is, they cost nothing.
    """
    d = lax.stop_gradient(shape) - 1 / 3

    def attempt(state: _Attempts) -> _Attempts:
        number, found = state
        words = philox((stream, number), (rows, draw, *seed))
        y = lax.erf_inv(2 * uniform(words[0], d.dtype) - 1) * jnp.sqrt(2 / (9 * d))
        # The series spares large counts the cancellation in the closed form.
        tail = jnp.where(
            jnp.abs(y) < 0.03,
            -(y**4) * (1 / 4 - y / 5 + y**2 / 6),
            jnp.log1p(y) - y + y**2 / 2 - y**3 / 3,
        )
        accepted = (jnp.log(uniform(words[1], d.dtype)) < 3 * d * tail) | ~jnp.isfinite(d)
        return _Attempts(number + 1, jnp.where((found == 0) & accepted, d * (1 + y) ** 3, found))

    nothing = jnp.zeros(jnp.broadcast_shapes(draw.shape, rows.shape), d.dtype)
    start = _Attempts(jnp.int32(0), jnp.where(wanted, nothing, 1))
    return lax.while_loop(lambda state: jnp.any(state.found == 0), attempt, start).found


@jax.custom_jvp
def differentiable_gamma(drawn: Array, concentration: Array) -> Array:
    """Gamma variables, which follow their concentration as their quantiles do."""
    return drawn


@differentiable_gamma.defjvp
@standard_promotion
def _quantile_jvp(
    inputs: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    drawn, a = inputs[0], jnp.broadcast_to(inputs[1], inputs[0].shape)
    # JAX's series grows slow and coarse with a. By then the cube root of a draw is normal.
    large, ratio = a > 100, drawn / (a - 1 / 3)
    series = lax.random_gamma_grad(jnp.where(large, 1, a), jnp.where(large, 1, drawn))
    slope = jnp.where(large, 1.5 * ratio ** (2 / 3) - ratio / 2, series)
    return drawn, slope * jnp.broadcast_to(tangents[1], drawn.shape)
