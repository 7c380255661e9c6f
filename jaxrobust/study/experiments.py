"""One replicate of a study, as a pytree that says when it must be compiled again."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jax.tree_util import Partial

from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import Posterior
from jaxrobust.study.scoring import Inference, Scores, infer, score
from jaxrobust.study.signatures import signature
from jaxrobust_kernels import footprint


def replicate(
    simulate: Callable[..., Any], fit: Callable[..., Inference], key: jax.Array
) -> Scores:
    """Simulate a data set, fit it, and score the fit."""
    data_key, fit_key = jax.random.split(key)
    simulated = simulate(data_key)
    if not (isinstance(simulated, tuple) and len(simulated) == 2):
        raise TypeError("simulate must return a pair of the data and the truth.")
    return score(fit(fit_key, simulated[0]), simulated[1])


class Traced(NamedTuple):
    """A user's replicate, as it is now.

    Attributes:
        replicate: Takes a key and gives ``Scores``. Its leaves are the arrays that the user's
            functions read, so those can change without a new program.
        data_size: The entries of a data set.
        largest: Those of the largest array that it makes.
        num_equations: The size of its program.
        iterative: Whether the fit runs Markov chains or maximises a likelihood.
    """

    replicate: Partial
    data_size: int
    largest: int
    num_equations: int
    iterative: bool


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Program:
    """A jaxpr that equals any other which computes the same, whatever functions made them."""

    jaxpr: Any = dataclasses.field(compare=False)
    structure: Any
    signature: Hashable

    def run(self, constants: list[Any], key: jax.Array) -> Scores:
        return jax.tree.unflatten(
            self.structure, jax.core.eval_jaxpr(self.jaxpr, [], *constants, key)
        )


def trace(
    key: jax.Array, simulate: Callable[..., Any], fit: Callable[..., Any], level: float
) -> Traced:
    """Run the user's functions afresh, since the globals and closures that they read can change."""
    facts: list[Any] = []

    def inference(key: jax.Array, data: Any) -> Inference:
        result = fit(key, data)
        facts.append(max(1, sum(getattr(a, "size", 1) for a in jax.tree.leaves(data))))
        if isinstance(result, Inference):
            facts.append(False)
            return result
        facts.append(result.markov if isinstance(result, Posterior) else True)
        return infer(result, level=level)

    tracer = jax.make_jaxpr(lambda key: replicate(simulate, inference, key), return_shape=True)
    closed, shapes = tracer(key)
    # While JAX's float32 copy of a NumPy array lives, it hides changes to that array. So the jaxpr
    # that is kept must hold none.
    opened = closed.jaxpr
    inputs = [*opened.constvars, *opened.invars]
    jaxpr = Jaxpr(
        [],
        inputs,
        opened.outvars,
        opened.eqns,
        opened.effects,
        opened.debug_info.with_unknown_names(),
    )
    # Traced constants may be differentiated, by rules that a signature leaves out.
    known = object() if is_traced(closed.consts) else signature(jaxpr)
    program = _Program(jaxpr, jax.tree.structure(shapes), known)
    data_size, iterative = facts
    bound = Partial(_Program.run, program, list(closed.consts))
    return Traced(
        bound, data_size, footprint.largest(closed), footprint.equations(closed), iterative
    )
