"""Count what a JAX function does as it runs, since its data decide how often its loops turn."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

# These only say where entries lie, and a compiler folds them into their readers.
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "stop_gradient", "iota", "slice"}
_WAIT = np.array([0, 1], np.float32)


def operations_and_waits(function, *arguments):
    """Elementwise operations, and the times that control flow needed a computed answer."""
    program = jax.make_jaxpr(function)(*arguments)
    counts = jax.jit(lambda *leaves: _run(program, *leaves)[1])(*jax.tree.leaves(arguments))
    return tuple(map(float, counts))


def _run(program, *arguments):
    """The results of a jaxpr, and its two counts."""
    jaxpr, counts, operations = getattr(program, "jaxpr", program), jnp.zeros(2), 0
    constants = getattr(program, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables):
        return [a.val if isinstance(a, Literal) else values[a] for a in variables]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, read(equation.invars)
        called = params.get("call_jaxpr") or params.get("call") or params.get("jaxpr")
        if name in _CONTROL:
            outputs, more = _CONTROL[name](inputs, equation)
            counts += more
        elif called and name != "reduce":
            outputs, more = _run(called, *inputs)
            counts += more
        else:
            wide = any(str(a.aval.dtype) == "uint64" for a in equation.outvars)  # As in Philox.
            with jax.enable_x64(wide):
                outputs = equation.primitive.bind(*inputs, **params)
            outputs = outputs if equation.primitive.multiple_results else [outputs]
            operations += _operations(equation) if outputs else 0
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), counts + np.array([operations, 0], np.float32)


def _operations(equation):
    name, first = equation.primitive.name, equation.outvars[0].aval
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        return first.size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    if name.startswith(("reduce", "arg")):
        return sum(a.aval.size for a in equation.invars)
    if name.startswith(("scatter", "dynamic_update")):  # In place.
        return sum(a.aval.size for a in equation.invars[1:])
    return 0 if name in _FREE else first.size


def _while(inputs, equation):
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def unfinished(state):
        return _run(params["cond_jaxpr"], *inputs[:first], *state)[0][0]

    def turn(carry):
        state, counts = _run(params["body_jaxpr"], *inputs[first:second], *carry[0])
        going = unfinished(carry[0])  # Under vmap, each member has its own answer.

        def keep(new, old):
            return jnp.where(jnp.expand_dims(going, range(going.ndim, jnp.ndim(new))), new, old)

        return list(map(keep, state, carry[0])), carry[1] + counts + _WAIT

    return lax.while_loop(lambda carry: unfinished(carry[0]).any(), turn, (inputs[second:], _WAIT))


def _cond(inputs, equation):
    branches = [
        lambda *a, branch=branch: _run(branch, *a) for branch in equation.params["branches"]
    ]
    outputs, counts = lax.switch(inputs[0], branches, *inputs[1:])
    return outputs, counts + _WAIT


def _scan(inputs, equation):
    params, body = equation.params, equation.params["jaxpr"]

    def unsliced(outer, inner):
        return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

    carried, whole = (
        unsliced(equation.outvars, body.out_avals),
        unsliced(equation.invars, body.in_avals),
    )

    def turn(state, slices):
        outputs, counts = _run(body, *inputs[: whole - carried], *state, *slices)
        return outputs[:carried], (outputs[carried:], counts)

    state, (stacked, counts) = lax.scan(
        turn, inputs[whole - carried : whole], inputs[whole:], params["length"], params["reverse"]
    )
    return [*state, *stacked], counts.sum(axis=0)


_CONTROL = {"while": _while, "cond": _cond, "scan": _scan}
