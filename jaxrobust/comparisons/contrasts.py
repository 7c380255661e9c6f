"""Line up the draws of independent samples, and subtract one from the others."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrobust.checks import is_traced
from jaxrobust.regions.cloud import namespace
from jaxrobust.regions.evidence import Evidence, evidence_of
from jaxrobust.regions.region import variable_name
from jaxrobust.results import Array, Axis, Posterior, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DifferenceModel(Evidence):
    """The samples behind a difference.

    Attributes:
        estimate: The difference of their estimates, or None if their models have none.
        sample_draws: ``(draws, samples, ...)``: their own draws.
        contrast: ``(differences, samples)``: the matrix that was applied to those.
        num_observations: ``(samples,)``.
    """

    estimate: Array | None


class Samples(NamedTuple):
    """Independent samples, along the axis that follows the draws' or the batch's."""

    posteriors: Sequence[Posterior]
    labels: tuple[str, ...]
    axes: tuple[Axis, ...]
    draws: Array
    estimate: Array | None
    evidence: Sequence[Evidence]
    meanless: bool = False


def worst(status: Array, axis: int) -> Array:
    """One status for several along ``axis``. Invalid input, which gives NaN, outranks the rest."""
    invalid = (status == Status.INVALID_INPUT).any(axis=axis)
    return namespace(status).where(invalid, np.int32(Status.INVALID_INPUT), status.max(axis=axis))


def is_grouped(posterior: Posterior, var: str | None) -> bool:
    """Whether a posterior holds a variable for each of several groups."""
    name = variable_name(posterior, var)
    return [axis.name for axis in posterior.variables()[name].axes[:1]] == ["group"]


def gather(posteriors: Sequence[Posterior], var: str | None) -> Samples:
    """The groups of one posterior, or several posteriors of one sample each."""
    first, grouped = posteriors[0], [is_grouped(posterior, var) for posterior in posteriors]
    variables = [each.variables()[variable_name(each, var)] for each in posteriors]
    draws, axes = variables[0]
    evidence = [evidence_of(each, variable_name(each, var)) for each in posteriors]
    if len(posteriors) == 1:
        if not grouped[0]:
            raise ValueError("posterior has no groups; give another, or use sample_group_medians.")
        labels = axes[0].labels or ()
        return Samples(posteriors, labels, axes[1:], draws, first.model.estimate, evidence)
    if any(grouped) or any(isinstance(each.model, DifferenceModel) for each in posteriors):
        raise ValueError("Each posterior must be of one sample, not of groups or of a difference.")
    for each in posteriors[1:]:
        _require_alike(first, each, var)
    posteriors = [first, *(_at_same_targets(first, each) for each in posteriors[1:])]
    variables = [each.variables()[variable_name(each, var)] for each in posteriors]

    axis, xp = first.status.ndim - 1, namespace(*(variable.draws for variable in variables))
    # Draws of one number and one key share their weights, which would correlate the samples.
    shift = max(draws.shape[axis] // (2 * len(posteriors)), 1)
    draws = xp.stack([xp.roll(v.draws, i * shift, axis) for i, v in enumerate(variables)], axis + 1)
    rolled = [
        dataclasses.replace(each, status=xp.roll(each.status, i * shift, axis))
        for i, each in enumerate(posteriors)
    ]
    estimate = _stack(posteriors, "estimate", axis)
    if estimate is not None and estimate.shape != draws.shape[:axis] + draws.shape[axis + 1 :]:
        estimate = None
    meanless = any(variable_name(each, var) in each.without_mean for each in posteriors)
    labels = tuple(map(str, range(len(rolled))))
    return Samples(rolled, labels, axes, draws, estimate, evidence, meanless)


def _meaning(posterior: Posterior, var: str | None) -> dict[str, Any]:
    """What must agree between posteriors of one quantity. None agrees with anything."""
    model, name = posterior.model, variable_name(posterior, var)
    draws, axes = posterior.variables()[name]
    facts = {
        "shape of draws": draws.shape,
        "batch and number of draws": posterior.status.shape,
        "kind of model": type(model).__name__,
        "p": getattr(model, "p", getattr(model, "order", None)),
        "affine equivariance": getattr(model, "equivariant", None),
    }
    facts |= {f"{axis.name} labels": axis.labels for axis in axes}
    if hasattr(model, "order"):  # Depths and ranks share a model, and depths have no column axis.
        facts |= {"variable": name, "columns": posterior.names}
    if name == "scale" and hasattr(model, "family"):
        facts["family, which defines the scale"] = model.family.law
    if (formula := posterior.formula) and name in ("coef", "scale_slope"):
        for factor in (formula.predictors if name == "coef" else formula.scale).factors:
            facts[f"categories of {factor.name}"] = factor.levels
            facts[f"constants that {factor.name} took from the rows"] = factor.state
    return facts


def _require_alike(first: Posterior, other: Posterior, var: str | None) -> None:
    others = _meaning(other, var)
    for what, ours in _meaning(first, var).items():
        if None not in (ours, theirs := others.get(what)) and ours != theirs:
            raise ValueError(f"The posteriors differ in their {what}: {ours} and {theirs}.")


def _at_same_targets(first: Posterior, other: Posterior) -> Posterior:
    """``other``, if it has the directions or levels of ``first``. Traced ones may void it."""
    for part in "u", "levels":
        ours, theirs = (getattr(each.model, part, None) for each in (first, other))
        if ours is None or theirs is None:
            continue
        gaps = abs(ours - theirs).reshape(*other.status.shape[:-1], -1)
        apart = gaps.max(axis=-1, keepdims=True) > 1e-6
        if is_traced(apart):
            other = _voided(other, apart)
        elif apart.any():
            raise ValueError(f"The posteriors differ in their {part}: {ours} and {theirs}.")
    return other


def _voided(posterior: Posterior, where: Array) -> Posterior:
    """NaN and ``INVALID_INPUT`` at the draws ``where``, which broadcasts to ``status``."""

    def void(a: Array) -> Array:
        return jnp.where(where.reshape(where.shape + (1,) * (a.ndim - where.ndim)), jnp.nan, a)

    status = jnp.where(where, np.int32(Status.INVALID_INPUT), posterior.status)
    return dataclasses.replace(posterior, draws=jax.tree.map(void, posterior.draws), status=status)


def _stack(posteriors: Sequence[Posterior], part: str, axis: int) -> Array | None:
    """An array that every model has as ``part``, stacked, or None."""
    arrays: list[Any] = [getattr(each.model, part, None) for each in posteriors]
    if not all(isinstance(a, np.ndarray | jax.Array) for a in arrays):
        return None
    return namespace(*arrays).stack(arrays, axis)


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
    sizes = xp.concatenate([each.num_observations for each in evidence], axis=-1)[..., picks]

    def joined(part: str) -> Array | None:
        arrays: list[Any] = [getattr(each, part) for each in evidence]
        return None if any(a is None for a in arrays) else xp.concatenate(arrays, axis)

    model = DifferenceModel(
        estimate=None if samples.estimate is None else subtract(samples.estimate, axis),
        sample_draws=xp.take(samples.draws, picks, axis + 1),
        contrast=xp.broadcast_to(xp.asarray(contrast, sizes.dtype), batch + contrast.shape),
        num_observations=sizes,
        u=_stack(posteriors, "u", axis),
        levels=_stack(posteriors, "levels", axis),
        p=evidence[0].p,
        equivariant=any(each.equivariant for each in evidence),
        concentration=max(each.concentration for each in evidence),
        deciding_rows=_stack(posteriors, "deciding_rows", axis),
        like_quantile=_stack(posteriors, "like_quantile", axis),
        num_effective=_stack(posteriors, "num_effective", axis),
        entry_rows=joined("entry_rows"),
        entry_piles=joined("entry_piles"),
        share=_stack(posteriors, "share", axis),
        parametric=evidence[0].parametric,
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
