"""The most draws a second that JAX's default device could make: python bench/ceilings.py"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.location.conditioning import condition
from jaxrobust_kernels.location import estimate_quantiles, gradient, secant
from jaxrobust_kernels.location.measures import Draws
from jaxrobust_kernels.location.problem import Problem, lengths
from jaxrobust_kernels.numerics.linalg import matmul
from jaxrobust_kernels.plan import choose
from jaxrobust_kernels.random.measure import RandomMeasure
from measure import SHAPES, announce, data, seconds

# Philox makes four words in ten rounds, of two wide products and two three-way exclusive ors.
# A word becomes a weight by a shift, a conversion, a sum, a product and a logarithm.
PER_WEIGHT = 10 * 4 // 4 + 5
CHAINS, LINKS = 12, 16


def instructions(n, k, passes):
    """What a draw at p = 2 needs, if loads are free and every operation is one instruction."""
    at_start = k + 1  # All draws share the scores there, and only weigh them.
    by_differences = 3 * k + 2  # Subtract, square, sum up; one inverse root, times the weight.
    by_expansion = 2 * k + 4  # |x|^2 - 2 t.x + |t|^2, the same two, and sums of k + 1 columns.
    return n * (PER_WEIGHT + at_start + passes * min(by_differences, by_expansion))


def traffic(n, passes):
    """Bytes that a draw moves without fusion or a cache: its weights, and each pass's factors."""
    return 4 * n * (2 + 3 * passes)


def mean_passes(x, num_draws=4000):
    """The fast path's passes over the rows after the start.

    A draw that it gives up counts as its most passes, which stand in for the Newton steps too.
    """
    frame, u, plan = condition(x, None), np.zeros(x.shape[1]), choose()
    result, spreads = estimate_quantiles(frame.directions(u), frame.resolution, 2.0, plan)

    @jax.jit
    def steps(draws, origin):
        mean = Problem(*draws.mean(), draws.u)
        guide = secant.make_guide(mean, draws.measure.size, origin, lengths(spreads), 2.0)
        size = gradient.default_batch_size(draws, 2.0, plan, 1)
        return secant.solve(draws, guide, num_draws, 2.0, size, plan)[1]

    measure = RandomMeasure(np.zeros(2, np.uint32), len(x), size=np.float32(len(x)))
    draws = Draws(frame.x, frame.cast(u), measure)
    taken = np.asarray(steps(draws, result.value[0]))
    return np.where(taken > 0, taken, secant.MAX_STEPS).mean()


def _turns_per_second(update, a):
    run = jax.jit(lambda a, turns: jax.lax.fori_loop(0, turns, lambda _, a: update(a), a))

    def least(turns):
        return min(seconds(lambda: run(a, turns)) for _ in range(5))

    return 16 / (least(20) - least(4))  # The difference leaves out the launch and the first copy.


def _multiply_adds(a):
    """Independent chains, so that none waits for the result of another."""
    chains = [a + np.float32(i / 100) for i in range(CHAINS)]
    for _ in range(LINKS):
        chains = [value * value + a for value in chains]
    return functools.reduce(jnp.minimum, chains) / 2 + 0.05


@functools.cache
def measured():
    """Float32 multiply-adds a second, by the better of two loads; and bytes moved a second."""
    side, entries = (1024, 2**26) if jax.default_backend() == "cpu" else (8192, 2**28)
    square = jnp.full((side, side), 1 / side, jnp.float32)  # It is its own square.
    product = side**3 * _turns_per_second(lambda a: matmul(a, a), square)
    chained = side**2 * CHAINS * (LINKS + 2) * _turns_per_second(_multiply_adds, square)
    moved = 8 * entries * _turns_per_second(lambda a: 1 - a, jnp.ones(entries, jnp.float32))
    return max(product, chained), moved


def limit(x):
    """Draws a second on ``x`` if the device did nothing but the counted instructions."""
    return measured()[0] / instructions(*x.shape, mean_passes(x))


def main():
    announce()
    rate, bandwidth = measured()
    print(f"{rate:.3g} instructions and {bandwidth:.3g} bytes a second\n")
    print(f"{'':30}{'for each draw':>24}{'draws/s, limited by':>30}")
    print(
        f"{'':20}{'passes':>10}{'instructions':>14}{'bytes':>10}{'instructions':>16}{'bytes':>14}"
    )
    for n, k in SHAPES:
        passes = mean_passes(data(n, k))
        work, moved = instructions(n, k, passes), traffic(n, passes)
        print(
            f"{f'n = {n}, k = {k}':20}{passes:10.1f}{work:14,.0f}{moved:10,.0f}"
            f"{rate / work:16,.0f}{bandwidth / moved:14,.0f}"
        )


if __name__ == "__main__":
    main()
