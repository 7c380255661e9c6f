"""Tell whether two traced programs compute the same thing, without lowering either."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

# These calls also hold rules for transformations, which are new objects in every trace.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"


def signature(jaxpr: Any) -> Hashable:
    """Equal only for jaxprs with the same operations, wiring, literals and inner constants.

    A parameter of unknown kind, such as a callback, is compared with ``==``. If it cannot be,
    the signature equals no other. Custom rules for derivatives and ``vmap`` are left out.
    """
    objects: dict[Any, int] = {}
    bodies: dict[int, str] = {}

    def number(value: Any) -> int:
        try:
            return objects.setdefault((type(value), value), len(objects))
        except (TypeError, ValueError):
            return objects.setdefault(object(), len(objects))

    def spell(value: Any) -> Any:
        if value is None or isinstance(value, int | float | complex | str):
            return type(value).__name__, repr(value)  # 0, 0.0 and -0.0 are all ==.
        if isinstance(value, tuple | list):
            return number(type(value)), [*map(spell, value)]
        if _is_program(value):
            return body(getattr(value, "jaxpr", value)), spell(getattr(value, "consts", None))
        if isinstance(value, jax.core.Tracer):
            return number(object())
        if hasattr(value, "dtype") and hasattr(value, "__array__") and not isinstance(value, type):
            return number(value.dtype), *_contents(value)
        return number(value)

    def body(jaxpr: Any) -> str:
        if id(jaxpr) not in bodies:
            places: dict[Any, int] = {}

            def name(atom: Any) -> Any:
                if isinstance(atom, Literal):
                    return number(atom.aval), spell(atom.val)
                return number(atom.aval), places.setdefault(atom, len(places))

            lines: list[Any] = [[*map(name, a)] for a in (jaxpr.constvars, jaxpr.invars)]
            for equation in jaxpr.eqns:
                ruled = equation.primitive.name in _WITH_RULES
                parameters = [
                    (key, spell(value))
                    for key, value in equation.params.items()
                    if not ruled or _is_program(value)
                ]
                atoms = [[*map(name, a)] for a in (equation.invars, equation.outvars)]
                context = getattr(equation.ctx, "threefry_partitionable", None)
                lines.append((number(equation.primitive), parameters, atoms, context))
            lines.append([*map(name, jaxpr.outvars)])
            bodies[id(jaxpr)] = _digest(repr(lines).encode())
        return bodies[id(jaxpr)]

    return body(jaxpr), tuple(objects)


def fingerprint(signed: Any, constants: list[Any]) -> str:
    """A digest of a ``signature`` and its program's constants, which another process will share.

    Objects count by their kind, and primitives by their name.
    """
    body, objects = signed
    kinds = [
        (a[1].name if isinstance(a[1], Primitive) else a[0].__name__) if type(a) is tuple else ""
        for a in objects
    ]
    return _digest(repr((body, kinds, [*map(_contents, constants)])).encode())


def _contents(value: Any) -> tuple[tuple[int, ...], str]:
    is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    return array.shape, _digest(array.tobytes())


def _is_program(value: Any) -> bool:
    return hasattr(getattr(value, "jaxpr", value), "eqns")


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()
