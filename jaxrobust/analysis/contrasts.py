"""Line up the draws of independent samples, and subtract one from the others."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.analysis.placement import by_way_of_host
from jaxrobust.analysis.regions import variable_name
from jaxrobust.core import pytrees
from jaxrobust.core.backend import is_traced
from jaxrobust.core.model import Evidence, Model, by_sample, model_of
from jaxrobust.core.results import Axis, Posterior
from jaxrobust.core.status import Status, worst
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import Array, absolute, namespace

_SAME_TARGET = 1e-6  # Directions or levels this close differ by their rounding alone.


@pytrees.result
@dataclasses.dataclass(frozen=True, kw_only=True)
class DifferenceModel(Evidence, Model):
    """The samples behind a difference.

    Attributes:
        estimate: The difference of their estimates, or None if their models have none.
        sample_draws: ``(draws, samples, ...)``: their own draws.
        contrast: ``(differences, samples)``: the matrix that was applied to those.
        num_observations: ``(samples,)``.
    """

    estimate: Array | None

    from_rows: ClassVar[bool] = True

    def evidence(self, posterior: Posterior, var: str) -> Evidence:
        """The model itself, less its estimate."""
        parts = {field.name: getattr(self, field.name) for field in dataclasses.fields(Evidence)}
        parts["num_observations"] = by_sample(posterior, self.num_observations)
        return Evidence(**parts)

    def sample_estimate(self) -> Any:
        """``estimate``."""
        return self.estimate


class Samples(NamedTuple):
    """Independent samples, along the axis that follows the draws' or the batch's."""

    posteriors: Sequence[Posterior]
    labels: tuple[str, ...]
    axes: tuple[Axis, ...]
    draws: Array
    estimate: Array | None
    evidence: Sequence[Evidence]
    meanless: bool = False


def is_grouped(posterior: Posterior, var: str | None) -> bool:
    """Whether a posterior holds a variable for each of several groups."""
    name = variable_name(posterior, var)
    return [axis.name for axis in posterior.variables()[name].axes[:1]] == ["group"]


def gather(posteriors: Sequence[Posterior], var: str | None) -> Samples:
    """The groups of one posterior, or several posteriors of one sample each."""
    first, grouped = posteriors[0], [is_grouped(posterior, var) for posterior in posteriors]
    variables = [each.variables()[variable_name(each, var)] for each in posteriors]
    draws, axes = variables[0]
    evidence = [model_of(each).evidence(each, variable_name(each, var)) for each in posteriors]
    if len(posteriors) == 1:
        if not grouped[0]:
            raise ValueError("posterior has no groups; give another, or use sample_group_medians.")
        labels = axes[0].labels or ()
        return Samples(
            posteriors, labels, axes[1:], draws, model_of(first).sample_estimate(), evidence
        )
    if any(grouped) or any(isinstance(each.model, DifferenceModel) for each in posteriors):
        raise ValueError("Each posterior must be of one sample, not of groups or of a difference.")
    for each in posteriors[1:]:
        _require_alike(first, each, var)
    posteriors = [
        _at_targets(evidence[0], *each) for each in zip(posteriors, evidence, strict=True)
    ]
    variables = [each.variables()[variable_name(each, var)] for each in posteriors]

    axis, xp = first.status.ndim - 1, namespace(*(variable.draws for variable in variables))
    # Draws of one number and one key share their weights, which would correlate the samples.
    shift = max(draws.shape[axis] // (2 * len(posteriors)), 1)
    draws = xp.stack([xp.roll(v.draws, i * shift, axis) for i, v in enumerate(variables)], axis + 1)
    rolled = [
        dataclasses.replace(each, status=xp.roll(each.status, i * shift, axis))
        for i, each in enumerate(posteriors)
    ]
    estimate = _stacked([model_of(each).sample_estimate() for each in posteriors], axis)
    if estimate is not None and estimate.shape != draws.shape[:axis] + draws.shape[axis + 1 :]:
        estimate = None
    meanless = any(variable_name(each, var) in each.without_mean for each in posteriors)
    labels = tuple(map(str, range(len(rolled))))
    return Samples(rolled, labels, axes, draws, estimate, evidence, meanless)


def _meaning(posterior: Posterior, var: str | None) -> dict[str, Any]:
    """What must agree between posteriors of one quantity. None agrees with anything."""
    name = variable_name(posterior, var)
    draws, axes = posterior.variables()[name]
    return {
        "shape of draws": draws.shape,
        "batch and number of draws": posterior.status.shape,
        "kind of model": type(posterior.model).__name__,
        **{f"{axis.name} labels": axis.labels for axis in axes},
        **model_of(posterior).meaning(posterior, name),
        **(posterior.formula.meaning(name) if posterior.formula else {}),
    }


def _require_alike(first: Posterior, other: Posterior, var: str | None) -> None:
    others = _meaning(other, var)
    for what, ours in _meaning(first, var).items():
        if None not in (ours, theirs := others.get(what)) and ours != theirs:
            raise ValueError(f"The posteriors differ in their {what}: {ours} and {theirs}.")


def _at_targets(first: Evidence, posterior: Posterior, own: Evidence) -> Posterior:
    """``posterior``, if it has the directions or levels of ``first``. Traced ones may void it."""
    for part, ours, theirs in ("u", first.u, own.u), ("levels", first.levels, own.levels):
        if ours is None or theirs is None:
            continue
        gaps = absolute(ours - theirs).reshape(*posterior.status.shape[:-1], -1)
        apart = gaps.max(axis=-1, keepdims=True) > _SAME_TARGET
        if is_traced(apart):
            posterior = _voided(posterior, apart)
        elif apart.any():
            raise ValueError(f"The posteriors differ in their {part}: {ours} and {theirs}.")
    return posterior


def _voided(posterior: Posterior, where: Array) -> Posterior:
    """NaN and ``INVALID_INPUT`` at the draws ``where``, which broadcasts to ``status``."""

    def void(a: Array) -> Array:
        return jnp.where(where.reshape(where.shape + (1,) * (a.ndim - where.ndim)), jnp.nan, a)

    status = jnp.where(where, np.int32(Status.INVALID_INPUT), posterior.status)
    return dataclasses.replace(posterior, draws=jax.tree.map(void, posterior.draws), status=status)


def _stacked(arrays: Sequence[Any], axis: int) -> Array | None:
    """One array from those of each posterior, or None unless each has one."""
    if not all(isinstance(a, np.ndarray | jax.Array) for a in arrays):
        return None
    return namespace(*arrays).stack(arrays, axis)


def _filled(arrays: list[Any], default: float) -> list[Any]:
    """``arrays``, with a ``default`` in place of those that are None, unless all are."""
    like = next((a for a in arrays if a is not None), None)
    return (
        [namespace(like).full_like(like, default) if a is None else a for a in arrays]
        if like is not None
        else arrays
    )


def against_last(samples: Samples, chosen: Sequence[int] | None = None) -> Posterior:
    """The posterior of each ``chosen`` sample minus the last one chosen; by default, of all."""
    picks = np.arange(len(samples.labels)) if chosen is None else np.asarray(chosen)
    posteriors, xp = samples.posteriors, namespace(samples.draws)
    first, batch = posteriors[0], posteriors[0].status.shape[:-1]

    def subtract(a: Array, axis: int) -> Array:
        a = a * 1.0 if a.dtype.kind in "bu" else a  # These cannot go below zero.
        gaps = xp.take(a, picks[:-1], axis) - xp.take(a, picks[-1:], axis)
        return gaps.squeeze(axis) if len(picks) == 2 else gaps

    axis, count = len(batch), len(picks) - 1
    contrast = np.hstack([np.eye(count), -np.ones((count, 1))])
    evidence = samples.evidence

    def picked(arrays: list[Any]) -> Any:
        """From arrays that have an axis of samples."""
        missing = any(a is None for a in arrays)
        return None if missing else xp.take(xp.concatenate(arrays, axis), picks, axis)

    sizes = picked([each.num_observations for each in evidence])
    clustered = any(each.num_effective is not None for each in evidence)
    model = DifferenceModel(
        estimate=None if samples.estimate is None else subtract(samples.estimate, axis),
        sample_draws=xp.take(samples.draws, picks, axis + 1),
        contrast=xp.broadcast_to(xp.asarray(contrast, sizes.dtype), batch + contrast.shape),
        num_observations=sizes,
        num_effective=picked([each.effective for each in evidence]) if clustered else None,
        concentration=picked([each.prior_mass for each in evidence]),
        parametric=evidence[0].parametric,
        u=_stacked([each.u for each in evidence], axis),
        p=evidence[0].p,
        equivariant=any(each.equivariant for each in evidence),
        columns=evidence[0].columns,
        levels=_stacked([each.levels for each in evidence], axis),
        deciding_rows=_stacked([each.deciding_rows for each in evidence], axis),
        like_quantile=_stacked([each.like_quantile for each in evidence], axis),
        cluster_worth=picked(_filled([each.cluster_worth for each in evidence], 1)),
        entry_rows=picked(_filled([each.entry_rows for each in evidence], np.inf)),
        entry_piles=picked([each.entry_piles for each in evidence]),
        share=picked([each.share for each in evidence]),
        derivations=tuple(own for each in evidence for own in each.derivations),
    )
    labels = tuple(f"{samples.labels[i]} - {samples.labels[picks[-1]]}" for i in picks[:-1])
    axes = (Axis("contrast", labels),) * (count > 1) + samples.axes
    return Posterior(
        draws={"difference": subtract(samples.draws, axis + 1)},
        status=worst(xp.stack([each.status for each in posteriors]), 0),
        model=model,
        num_chains=1,
        num_rows=sum(each.num_rows for each in posteriors),
        names=first.names,
        axes=(("difference", axes),),
        without_mean=("difference",) * samples.meanless,
    )


@any_mode
@by_way_of_host
def difference(
    posterior: Posterior,
    other: Posterior | None = None,
    *,
    between: Sequence[Any] | None = None,
    var: str | None = None,
) -> Posterior:
    """The posterior of a difference between two independent samples.

    For paired data, take the median of the rows' differences instead.

    Args:
        posterior: From ``sample_group_medians``, or any posterior if there is an ``other``.
        other: A posterior to subtract, of the same kind and from other rows. Its draws are
            paired with different draw numbers, so the two may have been given the same key.
        between: The labels ``(a, b)`` of two groups, for a minus b. Two groups need none, and
            give the first minus the second. A group of several columns may be given as a tuple.
        var: Which variable, if there are several.

    Returns:
        A ``Posterior`` of ``draws["difference"]``, which ``confidence_region`` calibrates for both
        sample sizes.

    Example:
        >>> import jax, jaxrobust
        >>> iris = jaxrobust.datasets.iris()[["sepal_length", "sepal_width", "species"]]
        >>> groups = jaxrobust.sample_group_medians(jax.random.key(0), iris, "species")
        >>> gap = jaxrobust.difference(groups, between=("virginica", "setosa"))
        >>> gap.model.estimate.round(1)
        array([ 1.5, -0.4])
    """
    if other is not None and between is not None:
        raise ValueError("Give either another posterior or between=, not both.")
    samples = gather([posterior] if other is None else [posterior, other], var)
    labels = samples.labels
    if between is None:
        if len(labels) != 2:
            raise ValueError(f"between must name two of the groups {list(labels)}.")
        return against_last(samples)
    pair = list(map(group_label, between)) if np.asarray(between, object).ndim else []
    if len(pair) != 2 or len(set(pair) & set(labels)) != 2:
        raise ValueError(f"between must name two of the groups {list(labels)}, not {between!r}.")
    return against_last(samples, [labels.index(label) for label in pair])


def group_label(group: Any) -> str:
    """The name of a group, which joins its labels if it has several."""
    return ", ".join(map(str, group)) if isinstance(group, tuple | list) else str(group)
