"""How much memory a traced function needs, judged before it is compiled."""

from collections.abc import Iterable
from typing import Any

from jax.extend.core import Var


def equations(program: Any) -> int:
    """How many operations a jaxpr holds."""
    return sum(1 + sum(map(equations, _inner(equation))) for equation in _open(program).eqns)


def largest(program: Any) -> int:
    """The size of the largest array that a jaxpr makes."""
    sizes = [0]
    for equation in _open(program).eqns:
        sizes += [_size([made]) for made in equation.outvars]
        sizes += map(largest, _inner(equation))
    return max(sizes)


def peak(program: Any) -> int:
    """The most entries that a jaxpr holds at once, beyond its inputs, if nothing is fused."""
    jaxpr = _open(program)
    # Going backwards, an array is alive from its last use to the equation that makes it.
    inputs = {*jaxpr.invars, *jaxpr.constvars}
    alive = {a for a in jaxpr.outvars if isinstance(a, Var)} - inputs
    held = most = _size(alive)
    for equation in reversed(jaxpr.eqns):
        needed = {a for a in (*equation.invars, *equation.outvars) if isinstance(a, Var)}
        needed = needed - alive - inputs
        alive |= needed
        held += _size(needed)
        most = max(most, held + max(map(peak, _inner(equation)), default=0))
        alive.difference_update(equation.outvars)
        held -= _size(equation.outvars)
    return most


def _open(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _inner(equation: Any) -> list[Any]:
    """The bodies of a call, a loop or a branch."""
    parts = (*equation.params.values(), *equation.params.get("branches", ()))
    return [part for part in parts if hasattr(_open(part), "eqns")]


def _size(variables: Iterable[Any]) -> int:
    return sum(getattr(variable.aval, "size", 1) for variable in variables)
