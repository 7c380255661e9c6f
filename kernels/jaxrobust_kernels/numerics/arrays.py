"""Write a computation once, for NumPy float64 on the host and for JAX on a device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from numpy.typing import NDArray

from jaxrobust_kernels import programs
from jaxrobust_kernels.numerics.linalg import serial

Tree = TypeVar("Tree")
Arguments = ParamSpec("Arguments")

Array: TypeAlias = NDArray[Any] | jax.Array
"""NumPy for host data in an untraced call, and JAX otherwise."""

Flag: TypeAlias = Array | np.bool_
"""Truth values. NumPy reduces them to a scalar, where JAX gives an array."""


def namespace(*trees: Any) -> Any:
    """NumPy if no leaf is a JAX array, and otherwise ``jax.numpy``."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def operand(array: Array) -> jax.Array:
    """``array`` itself, typed as a kernel will see it: ``jit`` converts NumPy arrays on entry."""
    return cast(jax.Array, array)


def absolute(values: Array) -> Array:
    """``abs``, whose result type checkers lose for a union of array types."""
    return namespace(values).abs(values)


def anywhere(
    *static: str,
) -> Callable[[Callable[Arguments, Tree]], Callable[Arguments, Tree]]:
    """Compile a function when it is given JAX arrays, and otherwise let NumPy run it.

    Either way, overflow and NaN are values to be checked afterwards, not warnings.
    """

    def decorate(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
        compiled = programs.jit(*static)(function)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tree:
            with np.errstate(all="ignore"):
                return (function if namespace(args, kwargs) is np else compiled)(*args, **kwargs)

        return call

    return decorate


def held(tree: Tree) -> Tree:
    """``stop_gradient`` for the leaves that are traced; the others stay where they are."""
    return jax.tree.map(lambda a: lax.stop_gradient(a) if isinstance(a, Tracer) else a, tree)


def linalg(xp: Any) -> Any:
    """The factorisations that go with ``xp``."""
    return np.linalg if xp is np else serial


def special(xp: Any) -> Any:
    """The special functions that go with ``xp``."""
    import jax.scipy.special
    import scipy.special

    return scipy.special if xp is np else jax.scipy.special


def stack(trees: Sequence[Tree]) -> Tree:
    """Pytrees of one structure, along a new leading axis of each leaf."""
    return jax.tree.map(lambda *parts: namespace(parts).stack(parts), *trees)


def each(function: Callable[[Any], Tree], items: Any) -> Tree:
    """Map over the leading axis of a pytree, and stack the results."""
    if namespace(items) is jnp:
        return jax.vmap(function)(items)
    leaves, structure = jax.tree.flatten(items)
    results = [function(jax.tree.unflatten(structure, item)) for item in zip(*leaves, strict=True)]
    return stack(results)


def iterate(xp: Any, step: Callable[[Tree], tuple[Tree, Any]], state: Tree, limit: int) -> Tree:
    """Apply ``step``, which returns a state and whether it is final, at most ``limit`` times."""
    if xp is jnp:
        return lax.while_loop(
            lambda carry: (carry[0] < limit) & ~carry[2],
            lambda carry: (carry[0] + 1, *step(carry[1])),
            (0, state, False),
        )[1]
    for _ in range(limit):
        state, final = step(state)
        if final:
            break
    return state


def running_max(xp: Any, values: Any, axis: int = 0) -> Any:
    """The maxima so far along an axis. ``jnp.maximum.accumulate`` would be a serial loop."""
    return np.maximum.accumulate(values, axis) if xp is np else lax.cummax(values, axis)


def power_of_two(xp: Any, exponent: Any, dtype: Any) -> Any:
    """Exactly ``2.0 ** exponent``, which ``jnp.ldexp`` can miss by an ulp on a GPU."""
    if xp is np:
        return np.ldexp(np.ones((), dtype), exponent)
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + info.maxexp - 1, 0, 2 * info.maxexp - 1).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def spacing(xp: Any, values: Any) -> Any:
    """The distance from each of ``values`` to the next number of its dtype."""
    size = xp.abs(values)
    return size / (2 * xp.maximum(xp.frexp(size)[0], 0.5)) * xp.finfo(values.dtype).eps


def lower_median(values: Array, present: Array, default: Array | float = 0) -> Array:
    """Along the first axis, that of the entries which are ``present``; ``default`` if none is."""
    xp = namespace(values, present)
    count = xp.broadcast_to(present, values.shape).sum(axis=0, keepdims=True)
    ordered = xp.sort(xp.where(present, values, xp.inf), axis=0)
    middle = xp.take_along_axis(ordered, xp.maximum(count - 1, 0) // 2, axis=0)
    return xp.where(count > 0, middle, default)[0]
