"""Run many iterations of unequal length in bounded memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from jaxrobust_kernels.jax_modes import standard_promotion
from jaxrobust_kernels.numerics.reductions import count, over_vmaps


class Iterate(Protocol):
    """The state of one job, a pytree."""

    @property
    def done(self) -> Array:
        """Whether the job needs no more steps."""


State = TypeVar("State", bound=Iterate)
Tree = TypeVar("Tree")
Inputs = TypeVar("Inputs")
Common = TypeVar("Common")
Job = TypeVar("Job")


def even_size(total: int, most: int) -> int:
    """The size of equal parts, each at most ``most``, that cover ``total`` with little padding."""
    return -(-total // -(-total // max(most, 1)))


def select(condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """``where`` over pytrees; ``condition`` is matched with the leading axes of each leaf."""

    def choose(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(condition.ndim, a.ndim)), a, b)

    return jax.tree.map(choose, if_true, if_false)


def constant_unless(good: Any, inputs: Tree) -> Tree:
    """``inputs``, whose traced parts get a gradient of zero, and not NaN, unless ``good``."""

    def hold(a: Any) -> Any:
        return jnp.where(good, a, lax.stop_gradient(a)) if isinstance(a, jax.core.Tracer) else a

    return jax.tree.map(hold, inputs)


def for_each(function: Callable[..., Tree], *batches: Any) -> Tree:
    """``vmap(function)(*batches)``. A batch of one compiles faster without its axis."""
    if len(jax.tree.leaves(batches)[0]) > 1:
        return jax.vmap(function)(*batches)
    return jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], batches)))


def map_batches(function: Callable[[Array], Tree], total: int, batch_size: int) -> Tree:
    """Apply ``function`` to equal batches of the indices below ``total``, and join the results.

    Unlike ``lax.map``, it compiles no second copy for a remainder: the last index is repeated.
    """
    size = even_size(total, batch_size)
    indices = jnp.minimum(jnp.arange(-(-total // size) * size), total - 1).reshape(-1, size)
    return jax.tree.map(lambda a: lax.collapse(a, 0, 2)[:total], lax.map(function, indices))


def map_side_by_side(function: Callable[[Any], Tree], items: Any, most: int) -> Tree:
    """Map over the leading axis of a pytree, with ``vmap`` over at most so many items at a time."""
    total = len(jax.tree.leaves(items)[0])
    if min(most, total) == 1:  # A batch of one would still turn branches into selections.
        return lax.map(function, items)
    return map_batches(
        lambda indices: jax.vmap(function)(jax.tree.map(lambda a: a[indices], items)), total, most
    )


def share_out(
    run: Callable[[Inputs, Array, int], tuple[Tree, Common]],
    inputs: Inputs,
    total: int,
    mesh: Mesh | None,
) -> tuple[Tree, Common]:
    """Give each device of ``mesh`` an equal run of ``total`` jobs, and join the results.

    ``run(inputs, first, share)`` returns the stacked results of ``share`` jobs from number
    ``first`` on, and anything else that is the same on all devices.
    """
    if mesh is None:
        return run(inputs, jnp.int32(0), total)
    share, whole = -(-total // mesh.size), PartitionSpec()

    def on_device(inputs: Inputs) -> tuple[Tree, Common]:
        results, common = run(inputs, share * lax.axis_index(mesh.axis_names), share)
        results = lax.all_gather(results, mesh.axis_names, tiled=True)
        return jax.tree.map(lambda a: a[:total], results), common

    shared = jax.shard_map(on_device, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return shared(inputs)


def step_until(
    step: Callable[[State], State], batch: State, stragglers: Array | int, real: Array | bool = True
) -> State:
    """Repeat ``step``, which must keep finished jobs' answers, until ``stragglers`` are left.

    Only the jobs marked ``real`` count.
    """
    return lax.while_loop(lambda s: over_vmaps(count(real & ~s.done) > stragglers), step, batch)


def drain(
    load: Callable[[Array], Callable[[State], State]], states: State, widths: Sequence[int]
) -> State:
    """Step every job until it is done, a batch at a time.

    A batch is put down once three quarters of it have finished. Its stragglers keep their
    state and are packed together in the next round, so no job waits for the slowest and none
    depends on its neighbours.

    Args:
        load: Takes the indices of a batch and builds its data. Returns a function that advances
            the batch's states by one step.
        states: The states of all jobs, stacked. Each must finish in finitely many steps.
        widths: Jobs in memory at once, in falling order. Each but the last serves only while
            the jobs left would fill more than a quarter of a batch.
    """
    for width in widths:
        states = _drain_at(load, states, width, last=width == widths[-1])
    return states


def _drain_at(
    load: Callable[[Array], Callable[[State], State]], states: State, width: int, last: bool
) -> State:
    total = states.done.shape[0]
    size, jobs = even_size(total, width), jnp.arange(total)
    spared = 0 if last else size // 4

    def run(indices: Array, batch: State, stragglers: Array | int, real: Array | bool) -> State:
        step = load(indices)
        return step_until(lambda s: select(s.done, s, step(s)), batch, stragglers, real)

    if size == total and last:
        return run(jobs, states, 0, True)

    def one_round(carry: tuple[State, Array]) -> tuple[State, Array]:
        states, left = carry
        queue = jnp.pad(jnp.where(states.done, total, jobs), (0, size), constant_values=total)
        queue = lax.sort(queue, is_stable=False)

        def one_batch(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            states, slots = carry
            # Spare slots repeat the first job of the batch and are not written back.
            indices = jnp.where(slots < total, slots, jnp.minimum(slots[0], total - 1))
            batch = jax.tree.map(lambda a: jnp.take(a, indices, axis=0, mode="clip"), states)
            batch = run(indices, batch, jnp.where(left > size, size // 4, spared), slots < total)
            states = jax.tree.map(lambda a, b: a.at[slots].set(b, mode="drop"), states, batch)
            # Slots are fetched a turn ahead, since XLA does not vectorise what it fuses this into.
            return states, lax.dynamic_slice_in_dim(queue, (number + 1) * size, size)

        # A last batch that would be put down at once is left for the next round.
        batches = jnp.maximum((left - size // 4 + size - 1) // size, 1)
        states, _ = lax.fori_loop(0, batches, one_batch, (states, queue[:size]))
        return states, over_vmaps(count(~states.done))

    start = states, over_vmaps(count(~states.done))
    return lax.while_loop(lambda carry: carry[1] > spared, one_round, start)[0]


def drain_pooled(
    load: Callable[[Inputs, Array], Job],
    step: Callable[[State, Job], State],
    inputs: Inputs,
    states: State,
    widths: Callable[[int], Sequence[int]],
) -> State:
    """``drain``, where the jobs of all members of enclosing ``vmap``s join one queue.

    A member with many unfinished jobs then holds up no other, and memory does not multiply.

    Args:
        load: Builds one job's data from ``inputs`` and its index. It may close over no tracer.
        step: Advances one job's state, given those data. Nor may it.
        inputs: A pytree, without derivatives.
        states: As for ``drain``.
        widths: Gives ``drain``'s for a number of jobs.
    """
    total, (leaves, structure) = states.done.shape[0], jax.tree.flatten(inputs)

    @jax.custom_batching.custom_vmap
    def run(leaves: list[Array], states: State) -> State:
        def load_batch(indices: Array) -> Callable[[State], State]:
            jobs = for_each(functools.partial(load, jax.tree.unflatten(structure, leaves)), indices)
            return lambda batch: for_each(step, batch, jobs)

        return drain(load_batch, states, widths(total))

    @run.def_vmap
    @standard_promotion
    def pool(members: int, mapped: list[Any], leaves: list[Array], states: State) -> Any:
        def load_member(leaves: list[Array], index: Array) -> Job:
            member, index = jnp.divmod(index, total)
            own = [a[member] if varies else a for a, varies in zip(leaves, mapped[0], strict=True)]
            return load(jax.tree.unflatten(structure, own), index)

        def join(a: Array, varies: bool) -> Array:
            return lax.collapse(a if varies else lax.broadcast(a, (members,)), 0, 2)

        states = jax.tree.map(join, states, mapped[1])
        states = drain_pooled(load_member, step, leaves, states, widths) if members else states
        states = jax.tree.map(lambda a: a.reshape(members, total, *a.shape[1:]), states)
        return states, jax.tree.map(lambda _: True, states)

    return run(leaves, states)


class _Redone(NamedTuple):
    result: Any
    done: Array


def redo_unless(
    good: Array,
    result: Tree,
    function: Callable[..., Tree],
    arguments: Sequence[Any],
    widths: Callable[[int], Sequence[int]],
) -> Tree:
    """``result`` if it is ``good``, and else ``function(*arguments)``, without derivatives.

    Under ``vmap`` a branch would run for all members. This runs only for those that need it,
    in batches of ``widths``, as for ``drain_pooled``. ``function`` may close over no tracer.
    """

    def redo() -> Tree:
        states = drain_pooled(
            lambda inputs, _: inputs,
            lambda _, inputs: _Redone(function(*inputs), jnp.array(True)),
            arguments,
            jax.tree.map(lambda a: a[None], _Redone(result, good)),
            widths,
        )
        return jax.tree.map(lambda a: a[0], states.result)

    return lax.cond(over_vmaps(~good), redo, lambda: result)
