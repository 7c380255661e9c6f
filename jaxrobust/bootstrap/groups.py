"""Any functional, group by group."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxrobust.analysis.contrasts import group_label
from jaxrobust.bootstrap import driver
from jaxrobust.bootstrap.functional import Functional
from jaxrobust.bootstrap.sample import Sample
from jaxrobust.core import checks, sizes
from jaxrobust.core.backend import is_traced
from jaxrobust.core.precision import fits_device
from jaxrobust.core.progress import steps
from jaxrobust.core.results import Axis, Posterior, warn_of_failures
from jaxrobust.core.status import worst
from jaxrobust_kernels import programs
from jaxrobust_kernels.batching import map_side_by_side
from jaxrobust_kernels.numerics.arrays import Array, namespace, stack
from jaxrobust_kernels.random.philox import seed_from

MAX_GROUPS = 100_000
_WIDTH = 16  # Small groups are solved so many at a time, if they fill that twice.
_SMALL_SECONDS = 2e-3


class Groups(NamedTuple):
    """Each row's place among ``labels``, or -1; and the number that each label's key is made of."""

    codes: Array
    labels: tuple[str, ...]
    numbers: Array

    def members(self) -> tuple[Array, Array, Array]:
        """The rows in order of their groups, and each group's start and size in that order."""
        counts = np.bincount(self.codes + 1)
        return np.argsort(self.codes, kind="stable"), np.cumsum(counts)[:-1], counts[1:]


def take_groups(x: Any, groups: Any) -> tuple[Any, Any]:
    """``x`` without the columns that ``groups`` names, and those. Labels pass through."""
    columns = list(getattr(x, "columns", ()))
    if isinstance(groups, str):
        names = [groups]
    elif (
        isinstance(groups, list | tuple)
        and any(isinstance(name, str) and name in columns for name in groups)
        and len(groups) != len(x)
    ):
        names = list(dict.fromkeys(groups))
    else:
        return x, groups
    for name in names:
        if name not in columns:
            raise ValueError(f"x has no column {name!r}; give one label for each row as groups.")
    return x[[name for name in columns if name not in names]], x[names]


def combined_labels(frame: Any, needed: Array | None = None) -> Any:
    """A pandas ``Categorical`` of each row's labels, joined, and ordered column by column."""
    import pandas

    columns = [_encode(frame[name], len(frame), needed) for name in frame.columns]
    whole = np.all([own >= 0 for own, _ in columns], axis=0)
    codes = firsts = np.zeros(whole.sum(), int)
    for own, labels in columns:
        joint = codes * len(labels) + own[whole]
        _, firsts, codes = np.unique(joint, return_index=True, return_inverse=True)
    firsts, spread = np.flatnonzero(whole)[firsts], np.full(len(frame), -1)
    spread[whole] = codes
    joined = [group_label([labels[own[row]] for own, labels in columns]) for row in firsts]
    if len(set(joined)) < len(joined):
        raise ValueError("Different combinations of labels print alike; remove their commas.")
    return pandas.Categorical.from_codes(spread, pandas.Index(joined))


def _encode(groups: Any, n: int, needed: Array | None) -> tuple[Array, list[str]]:
    codes, values = checks.labels("groups", groups, n, needed)
    if len(set(labels := [*map(str, values)])) < len(labels):
        raise ValueError("groups has different labels that print alike; give them all one type.")
    return codes, labels


def checked_groups(groups: Any, num_groups: int | None, sample: Sample) -> Groups:
    """The groups of a sample's rows. One that ``where`` leaves out entirely does not exist."""
    n, where, present = sample.num_rows, sample.where, sample.present
    if is_traced(groups):
        if num_groups is None:
            raise TypeError("groups is traced; pass num_groups, or keep the labels in NumPy.")
        count = checks.positive_integer("num_groups", num_groups)
        checks.require_size("num_groups", count, MAX_GROUPS)
        codes = checks.by_row("groups", groups, n, "label ")
        return Groups(codes, tuple(map(str, range(count))), np.arange(count))
    known = None if is_traced(where) else where
    groups = combined_labels(groups, known) if hasattr(groups, "columns") else groups
    codes, names = _encode(groups, n, known)
    numbers = np.unique(codes if known is None else codes[known])
    labels = tuple(names[number] for number in numbers)
    checks.require_size("The number of groups", len(labels), MAX_GROUPS)
    if num_groups is not None and num_groups != len(labels):
        raise ValueError(f"num_groups is {num_groups}, but groups holds {len(labels)} labels.")
    codes = np.where(np.isin(codes, numbers), np.searchsorted(numbers, codes), -1)
    if present is not None and not is_traced(present):
        totals = np.bincount(codes[present], minlength=len(labels))
        if not totals.all():
            name = "weights" if sample.options.counts is None else "counts"
            raise ValueError(
                f"{name} is all zero in group {labels[totals.argmin()]!r}; drop its rows."
            )
    if (clusters := sample.measure.clusters) is not None and not is_traced(clusters, present):
        pairs = np.stack([codes, clusters])[:, slice(None) if present is None else present]
        spans = np.bincount(np.unique(pairs, axis=1)[0])
        if spans.min() == 1:
            raise ValueError(
                f"Group {labels[spans.argmin()]!r} lies within one cluster, so none of its draws "
                "would differ; drop it, or merge it with another."
            )
    return Groups(codes, labels, numbers)


def sample_by_group(
    key: jax.Array, functional: Functional, sample: Sample, groups: Groups
) -> Posterior:
    """The groups' posteriors, along an axis that follows that of the draws."""
    entries, num_draws = functional.cost(sample).entries, sample.options.num_draws
    checks.require_size(
        "num_draws times the size of one draw", num_draws * entries * len(groups.labels)
    )
    stacked = (_by_mask if is_traced(groups.codes) else _by_rows)(key, functional, sample, groups)
    posterior = dataclasses.replace(
        stacked,
        draws=jax.tree.map(lambda a: a.swapaxes(0, 1), stacked.draws),
        status=worst(stacked.status, 0),
        num_rows=sample.num_rows,
        axes=tuple((name, (Axis("group", groups.labels), *own)) for name, own in stacked.axes),
    )
    warn_of_failures(posterior.status, "draws")
    return posterior


@programs.jit()
def _seed(key: jax.Array, number: Array) -> jax.Array:
    return seed_from(jax.random.fold_in(key, number))


def _seeded(sample: Sample, key: jax.Array, number: Array) -> Sample:
    """Groups are independent, but for the weights of their clusters."""
    seed, measure = _seed(key, number), sample.measure
    prior = measure.prior and dataclasses.replace(measure.prior, seed=seed)
    seed = seed if measure.clusters is None else measure.seed
    return sample._replace(measure=dataclasses.replace(measure, seed=seed, prior=prior))


def _by_mask(key: jax.Array, functional: Functional, sample: Sample, groups: Groups) -> Posterior:
    """Stacked posteriors of all the rows, with no weight outside each group."""
    codes, count = groups.codes, len(groups.labels)
    labelled = (codes >= 0) & (codes < count) & (codes % 1 == 0)
    labelled = labelled.all(where=True if sample.where is None else sample.where)
    sample = sample._replace(valid=sample.valid & labelled, traced=True)

    def one(number: Array) -> Posterior:
        return driver.run(functional, _seeded(sample.masked(codes == number), key, number))

    return lax.map(one, groups.numbers)


class _Bucket(NamedTuple):
    """Groups that share a program: their rows, padded to one size, and which of those are real."""

    numbers: Array
    rows: Array
    real: Array | None


def _by_rows(key: jax.Array, functional: Functional, sample: Sample, groups: Groups) -> Posterior:
    """Stacked posteriors of each group's own rows, padded so that few programs serve them all."""
    (order, starts, counts), parts, places = groups.members(), [], []
    seconds, num_draws = functional.cost(sample).seconds or 0.0, sample.options.num_draws

    def one(group: _Bucket) -> Posterior:
        own = sample.take(group.rows, group.real, len(group.rows))
        return driver.run(functional, _seeded(own, key, group.numbers))

    layouts = list(_layouts(counts, seconds * num_draws, sample.traced))
    costs = [size * width for members, size, width in layouts for _ in members[::width]]
    with contextlib.closing(steps([] if sample.traced else costs, "Groups", costs)) as turns:
        for members, size, width in layouts:
            real = np.arange(size) < counts[members, None]
            index = order[starts[members, None] + np.arange(size) * real]
            whole = sample.traced and real.all()
            bucket = _Bucket(groups.numbers[members], index, None if whole else real)
            if sample.traced and all(_suits_device(a, index) for a in jax.tree.leaves(sample.data)):
                part = map_side_by_side(one, bucket, width)
            else:  # A loop in Python keeps the digits of host data, though a trace unrolls it.
                tasks = _tasks(key, functional, sample, bucket, [groups.labels[i] for i in members])
                width, in_blocks = (1, None) if sample.traced else (width, seconds * len(members))
                part = stack([*_pipelined(functional, tasks, width, in_blocks, turns)])
            parts.append(dataclasses.replace(part, num_rows=0))
            places.append(members)
    back = np.argsort(np.concatenate(places))
    return jax.tree.map(lambda *a: namespace(a).concatenate(a)[back], *parts)


def _tasks(
    key: jax.Array, functional: Functional, sample: Sample, bucket: _Bucket, labels: list[str]
) -> Iterator[driver.Task]:
    for i, label in enumerate(labels):
        number, index, real = jax.tree.map(operator.itemgetter(i), bucket)
        own = sample.take(index, real, len(index) if real is None else int(real.sum()))
        try:
            yield driver.prepare(functional, _seeded(own, key, number))
        except ValueError as error:
            raise ValueError(f"In group {label!r}: {error}") from error


def _pipelined(
    functional: Functional,
    tasks: Iterator[driver.Task],
    width: int,
    seconds: float | None,
    turns: Iterator[Any],
) -> Iterator[Posterior]:
    """The device solves each ``width`` tasks while the host prepares and restores others.

    Each such batch takes one of the ``turns``.
    """
    earlier: list[driver.Task] = []
    blocks: list[Any] = []
    while (batch := list(itertools.islice(tasks, width))) or earlier:
        if batch:
            next(turns, None)
        solved = jax.device_get(blocks) if width > 1 else blocks
        blocks = (
            driver.solve(functional, batch + batch[-1:] * (width - len(batch)), seconds)
            if batch
            else []
        )
        for i, task in enumerate(earlier):
            own = jax.tree.map(operator.itemgetter(i), solved) if width > 1 else solved
            yield dataclasses.replace(driver.restore(functional, task, own), num_rows=0)
        earlier = batch


def _suits_device(array: Array, index: Array) -> bool:
    return isinstance(array, jax.Array) or all(map(fits_device, array[index]))


def _layouts(
    counts: Array, seconds_per_row: float, traced: bool
) -> Iterator[tuple[Array, int, int]]:
    """Groups that share a program, largest first; their padded rows; and how many go at a time."""
    counts = np.asarray(counts)
    left = np.argsort(-counts, kind="stable")
    while len(left):
        size, taken = int(counts[left[0]]), sizes.sharing_a_program(counts[left], seconds_per_row)
        padded = size if traced else sizes.padded_rows(size, seconds_per_row * taken) or size
        if taken >= 2 * _WIDTH and seconds_per_row * padded < _SMALL_SECONDS:
            # Only other small groups could share this program, and their rows are the costliest.
            yield left[:taken], min(padded, sizes.doubled(size)), _WIDTH
        else:
            yield left[:taken], padded, 1
        left = left[taken:]
