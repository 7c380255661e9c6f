"""Let public functions work in JAX's stricter modes, which the code behind them need not know."""

import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Flat = Callable[..., list[jax.Array]]
"""A function from JAX arrays to a list of them."""

_LONG = 1000
_CALLERS_AXES: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("axes", default=())


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a function mix dtypes, whatever its caller's ``jax_numpy_dtype_promotion``.

    Custom rules for derivatives and ``vmap`` need this too, as they are traced after the call.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call


def any_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For strict dtype promotion, explicit mesh axes, and a ``shard_map`` that checks variance."""

    @functools.wraps(function)
    @standard_promotion
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        inputs = _Arrays((args, kwargs))
        types = [jax.typeof(a) for a in inputs.arrays]
        varying = frozenset().union(*map(_varying, types))
        mesh = next((a.sharding.mesh for a in types if a.sharding.mesh.explicit_axes), None)
        if mesh is None and not varying:
            return function(*args, **kwargs)
        if mesh is not None and isinstance(own := kwargs.get("mesh"), Mesh):
            if own.shape_tuple != mesh.shape_tuple:
                raise ValueError(
                    f"mesh has the axes {own.shape_tuple}, but the arguments lie on a mesh with "
                    f"{mesh.shape_tuple}; use one mesh for both."
                )
            inputs = _Arrays((args, kwargs | {"mesh": Mesh(own.devices, own.axis_names)}))

        def in_our_mode(flat: Flat, arrays: list[jax.Array]) -> list[jax.Array]:
            run = flat if mesh is None else _with_auto_axes(flat, mesh)
            return _on_each_device(run, arrays, varying) if varying else run(*arrays)

        return inputs.through(in_our_mode, function)

    return call


def in_callers_mode(function: Callable[..., Result], *args: Any) -> Result:
    """Call a user's function with their explicit axes, as the arrays in its closure need."""
    axes = _CALLERS_AXES.get()
    if not axes or not set(axes) <= set(jax.sharding.get_abstract_mesh().auto_axes):
        return function(*args)

    def explicitly(flat: Flat, arrays: list[jax.Array]) -> list[jax.Array]:
        return jax.sharding.explicit_axes(flat, axes=axes, in_sharding=jax.P())(*arrays)

    # A ``Partial`` holds arrays too.
    return _Arrays(((function, *args), {})).through(explicitly, operator.call)


class _Arrays:
    """The JAX arrays in a pytree. Its other leaves, host data among them, stay as they are."""

    def __init__(self, tree: Any) -> None:
        self._leaves, self._structure = jax.tree.flatten(tree, is_leaf=_stays_whole)
        self.arrays = [a for a in self._leaves if isinstance(a, jax.Array)]

    def given(self, arrays: Any) -> Any:
        others = iter(arrays)
        leaves = (next(others) if isinstance(a, jax.Array) else a for a in self._leaves)
        return jax.tree.unflatten(self._structure, leaves)

    def through(
        self,
        transform: Callable[[Flat, list[jax.Array]], list[jax.Array]],
        function: Callable[..., Result],
    ) -> Result:
        """Call ``function`` with this pair of arguments and keywords, by way of ``transform``."""
        outputs: list[_Arrays] = []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            args, kwargs = self.given(arrays)
            outputs.append(_Arrays(function(*args, **kwargs)))
            return outputs[-1].arrays

        arrays = transform(flat, self.arrays)
        return outputs[-1].given(arrays)


def _stays_whole(node: Any) -> bool:
    """Whether it is a dict whose keys JAX cannot sort, or host data in a list too long to walk."""
    if type(node) is dict:
        return len({isinstance(key, str) for key in node}) > 1
    if type(node) is not list or len(node) < _LONG:
        return False
    return not any(isinstance(a, jax.Array) for a in jax.tree.leaves(node[0]))


def _with_auto_axes(function: Flat, mesh: Any) -> Flat:
    """Gather the arrays, and leave all layout to the compiler. A ``vmap``'s axis stays split."""
    whole = jax.NamedSharding(mesh, jax.P())
    auto = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)

    def gathered(*arrays: jax.Array) -> list[jax.Array]:
        context = contextvars.copy_context()
        context.run(_CALLERS_AXES.set, mesh.explicit_axes)
        return context.run(auto, *jax.sharding.reshard(arrays, whole))

    def run(*arrays: jax.Array) -> list[jax.Array]:
        if not jax.sharding.get_abstract_mesh().empty:
            return gathered(*arrays)
        # A new array's devices are known only under set_mesh, which a trace forbids, or under jit.
        known = (getattr(a.sharding, "mesh", None) for a in arrays if not isinstance(a, Tracer))
        try:
            context = jax.set_mesh(next(a for a in known if isinstance(a, Mesh)))
        except (StopIteration, ValueError):
            return _in_one_program(gathered, list(arrays))
        with context:
            return gathered(*arrays)

    return run


def _on_each_device(
    function: Flat, arrays: list[jax.Array], axes: frozenset[Any]
) -> list[jax.Array]:
    """Run ``function`` within a ``shard_map`` on arrays whose types do not say that they vary.

    JAX would otherwise have every loop's first state declared as varying. No collective runs
    in between, so the types change no value.
    """

    def unmarked(a: Any) -> Any:
        if not isinstance(a, Tracer):
            return a
        # The transpose of this cast sums the gradient of a shared input over the devices.
        a = lax.pcast(a, tuple(axes - _varying(jax.typeof(a))), to="varying")
        return _marked(a, frozenset())

    def closed_over(a: Any) -> Any:
        if isinstance(a, jax.Array) and _varying(jax.typeof(a)):
            raise TypeError(
                "Within shard_map, a function that you pass must not close over an array that "
                "differs between devices; bind it with jax.tree_util.Partial, or give shard_map "
                "check_vma=False."
            )
        return unmarked(a)

    results = _in_one_program(function, [*map(unmarked, arrays)], closed_over)
    return [_marked(a, axes) for a in results]


def _in_one_program(
    function: Flat, arrays: list[jax.Array], closed_over: Callable[[Any], Any] = lambda a: a
) -> list[jax.Array]:
    """Under ``jit``, but concrete arrays stay so. Those that it closes over are mapped first."""
    tracers = {i: a for i, a in enumerate(arrays) if isinstance(a, Tracer)}
    program = jax.make_jaxpr(
        lambda given: function(*(given.get(i, a) for i, a in enumerate(arrays)))
    )(tracers)
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr))
    return run([*map(closed_over, program.consts)], *tracers.values())


def _varying(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _marked(array: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """The same array, with a type that varies over just these ``axes``."""
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = _marked(jax.random.key_data(array), axes)
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return _retype.bind(array, axes=axes)


def _retyped(aval: Any, *, axes: frozenset[Any]) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return aval.update(
        sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes)
    )


_retype = Primitive("jaxrobust_retype")
_retype.def_abstract_eval(_retyped)
_retype.def_impl(lambda a, *, axes: a)
mlir.register_lowering(_retype, lambda _, a, *, axes: [a])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda change, a, *, axes: [_retype.bind(change, axes=_varying(a.aval))])
