"""One replicate of a study, as a pytree that says when it must be compiled again."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core import callbacks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior, warn
from jaxrobust.regression.likelihood import RegressionFit
from jaxrobust.study.signatures import signature
from jaxrobust_kernels import footprint
from jaxrobust_kernels.numerics.arrays import Array, operand
from jaxrobust_kernels.plan import device_for
from jaxrobust_kernels.random.philox import key_from


class Keys(NamedTuple):
    """All the randomness of a replicate: for ``simulate``, for every fit, and to break ties."""

    data: jax.Array
    fit: jax.Array
    ties: jax.Array


def keys_of(seed: Array, number: Any) -> Keys:
    """The keys of a study's replicate of this number."""
    key = jax.random.fold_in(key_from(operand(seed)), number)
    data, fit = jax.random.split(key)
    return Keys(data, fit, jax.random.split(key, 3)[2])


class Experiment(NamedTuple):
    """A user's functions, and what a study takes from them.

    Attributes:
        fits: By the name that a message gives to each.
        judge: Takes a fit's result, the truth and a key, and gives a pytree of arrays.
    """

    simulate: Callable[[jax.Array], Any]
    fits: Mapping[str, Callable[[jax.Array, Any], Any]]
    judge: Callable[[Any, Any, jax.Array], Any]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr that equals any other which computes the same, whatever functions made them."""

    jaxpr: Any = dataclasses.field(compare=False)
    structure: Any
    signature: Hashable

    def run(self, constants: list[Any], setting: Any, keys: Keys) -> Any:
        inputs = *constants, *keys, *jax.tree.leaves(setting)
        return jax.tree.unflatten(self.structure, jax.core.eval_jaxpr(self.jaxpr, [], *inputs))


class Traced(NamedTuple):
    """A user's replicate, as it is now.

    Attributes:
        constants: The arrays that the user's functions read. They can change without a new program.
        shapes: Those of its result, a tuple with an entry for each fit.
        data_size: The entries of a data set.
        largest: Those of the largest array that it makes.
        num_equations: The size of its program.
        iterative: Whether it runs Markov chains or maximises a likelihood, and draws nothing else.
    """

    program: _Program
    constants: list[Any]
    shapes: tuple[Any, ...]
    data_size: int
    largest: int
    num_equations: int
    iterative: bool

    def at(self, setting: Any = None) -> Partial:
        """The replicate as a function of ``Keys``, at a setting like the one that was traced."""
        return Partial(_Program.run, self.program, self.constants, setting)


def trace(
    experiment_at: Callable[[Any], Experiment], setting: Any = None, mesh: Mesh | None = None
) -> Traced:
    """Run the user's functions afresh, since the globals and closures that they read can change."""
    facts: list[Any] = []

    def replicate(keys: Keys, setting: Any) -> tuple[Any, ...]:
        simulate, fits, judge = experiment_at(setting)
        simulated = callbacks.call("simulate", simulate, keys.data)
        if not (isinstance(simulated, tuple) and len(simulated) == 2):
            raise TypeError("simulate must return a pair of the data and the truth.")
        (data, truth), results, judged = simulated, [], []
        for name, fit in fits.items():
            results.append(callbacks.call(name, fit, keys.fit, data))
            try:
                judged.append(judge(results[-1], truth, keys.ties))
            except (TypeError, ValueError) as error:
                if len(fits) > 1:
                    error.args = (f"{name}: {error}",)
                raise
        facts.append(max(1, sum(getattr(a, "size", 1) for a in jax.tree.leaves(data))))
        facts.append(_are_iterative(results))
        return tuple(judged)

    # With a mesh the replicate runs on each device alone, whatever mesh the caller has set.
    context = (
        jax.sharding.get_abstract_mesh() if mesh is None else jax.sharding.AbstractMesh((), ())
    )
    key = jax.eval_shape(key_from, np.zeros(2, np.uint32))
    with jax.default_device(device_for(mesh=mesh)), jax.sharding.use_abstract_mesh(context):
        closed, shapes = jax.make_jaxpr(replicate, return_shape=True)(Keys(key, key, key), setting)
    opened = closed.jaxpr
    _warn_unless_random(opened)
    # While JAX's float32 copy of a NumPy array lives, it hides changes to that array. So the jaxpr
    # that is kept must hold none.
    jaxpr = Jaxpr(
        [],
        [*opened.constvars, *opened.invars],
        opened.outvars,
        opened.eqns,
        opened.effects,
        opened.debug_info.with_unknown_names(),
    )
    # Traced constants may be differentiated, by rules that a signature leaves out.
    known = object() if is_traced(closed.consts) else signature(jaxpr)
    program = _Program(jaxpr, jax.tree.structure(shapes), known)
    data_size, iterative = facts
    sizes = data_size, footprint.largest(closed), footprint.equations(closed)
    return Traced(program, list(closed.consts), shapes, *sizes, iterative)


def _are_iterative(results: list[Any]) -> bool:
    markov = [a.markov for a in results if isinstance(a, Posterior)]
    return all(markov) if markov else any(isinstance(a, RegressionFit) for a in results)


def _warn_unless_random(jaxpr: Any) -> None:
    """NumPy's random numbers raise no error under ``jit``: they are just drawn only once."""
    data_key = jaxpr.invars[0]
    if not (jaxpr.effects or any(a is data_key for eqn in jaxpr.eqns for a in eqn.invars)):
        warn(
            "simulate does not use its key, so every replicate has the same data. It is compiled "
            "by JAX: write it with jax.random and jax.numpy, not with NumPy's random numbers."
        )
