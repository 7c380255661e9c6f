"""Where data are worked on: in NumPy float64 on the host, or in JAX on one device or several."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


@contextlib.contextmanager
def host_float64() -> Iterator[None]:
    """Work in float64, and on the CPU unless the user has enabled float64 or ruled the CPU out.

    TPUs have no float64, and most graphics cards have very little.
    """
    platforms = jax.config.values["jax_platforms"] or "cpu"
    stay = jnp.result_type(float) == np.float64 or "cpu" not in platforms.split(",")
    with jax.enable_x64(), contextlib.nullcontext() if stay else jax.default_device("cpu"):
        yield


def on_mesh(mesh: Any, tree: Any) -> Any:
    """``tree``, with a copy of each of its JAX arrays on every device of ``mesh``, if any."""
    if mesh is None:
        return tree
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    everywhere = NamedSharding(mesh, PartitionSpec())

    def place(a: Any) -> Any:
        if not isinstance(a, jax.Array):
            return a
        if everywhere.is_fully_addressable or is_traced(a) or not a.is_fully_addressable:
            return jax.device_put(a, everywhere)
        # Other processes' devices can be given only host values, which all processes share.
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            words = place(jax.random.key_data(a))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(a))
        return jax.device_put(np.asarray(a), everywhere)

    return jax.tree.map(place, tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _no_derivative(name: str, value: Any) -> Any:
    return value


@_no_derivative.defjvp
def _refuse(name: str, *_: Any) -> NoReturn:
    raise TypeError(f"{name} is not differentiable; pass its inputs through jax.lax.stop_gradient.")


def refuse_derivatives(name: str, tree: Any) -> Any:
    """``tree``, such that differentiating the sampler ``name`` raises, rather than misleads."""
    return jax.tree.map(lambda a: _no_derivative(name, a) if is_traced(a) else a, tree)


def is_tracing(*trees: Any) -> bool:
    """Whether any leaf is a tracer, or a caller's ``jit`` would make one of a new constant."""
    return is_traced(trees) or is_traced(jax.device_put(np.float32(0)))


def placed_like(array: Any, given: Any) -> Any:
    """A host ``array``, as a JAX array on the same devices if ``given`` is one."""
    if not isinstance(given, jax.Array):
        return array
    sharding = given.sharding if given.committed else None
    if isinstance(sharding, jax.NamedSharding) and np.shape(array) != given.shape:
        sharding = sharding.update(spec=jax.P())
    with jax.core.eval_context():
        return jax.device_put(array, sharding)


def rearranged(function: Callable[..., Any], array: Any, *others: Any) -> Any:
    """``function(array, *others)``, which only moves entries about.

    A concrete JAX array on one device goes by way of the host, so that nothing is compiled.
    """
    if is_traced(array, others) or (isinstance(array, jax.Array) and len(array.devices()) > 1):
        return function(jnp.asarray(array), *others)
    return placed_like(function(np.asarray(array), *others), array)
