"""``coverage_study``: one method or several, on many simulated data sets."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core import checks
from jaxrobust.core.backend import is_traced
from jaxrobust.core.results import warn
from jaxrobust.study import runner
from jaxrobust.study.blocks import Layout
from jaxrobust.study.experiments import Experiment, trace
from jaxrobust.study.paired import MAX_METHODS, PairedStudy, paired_total
from jaxrobust.study.scores import score
from jaxrobust.study.totals import Study, total
from jaxrobust_kernels.jax_modes import any_mode

Simulate = Callable[[jax.Array], tuple[Any, Any]]
Fit = Callable[[jax.Array, Any], Any]


@overload
def coverage_study(
    key: jax.Array,
    simulate: Simulate,
    fit: Fit,
    *,
    num_replicates: int = ...,
    level: float = ...,
    keep: bool = ...,
    batch_size: int | None = ...,
    mesh: Mesh | None = ...,
) -> Study: ...


@overload
def coverage_study(
    key: jax.Array,
    simulate: Simulate,
    fit: Mapping[str, Fit],
    *,
    num_replicates: int = ...,
    level: float = ...,
    keep: bool = ...,
    batch_size: int | None = ...,
    mesh: Mesh | None = ...,
) -> PairedStudy: ...


@any_mode
def coverage_study(
    key: jax.Array,
    simulate: Simulate,
    fit: Fit | Mapping[str, Fit],
    *,
    num_replicates: int = 1000,
    level: float = 0.95,
    keep: bool = False,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> Study | PairedStudy:
    """Fit many simulated data sets, and measure coverage, size, bias and RMSE.

    Replicate ``i`` depends on ``key`` and ``i`` alone. Its draws are reduced where they are made,
    so without ``keep`` memory does not grow with ``num_replicates``.

    Args:
        key: A JAX PRNG key.
        simulate: Takes a key, and returns data and the truth: an array, or a dict by variable.
        fit: Takes a key and those data, and returns a ``Posterior``, a ``RegressionFit``, an
            ``Inference`` such as ``infer`` makes, an estimate, or a test. Both functions must work
            under ``jit``. A dict of fits by name gives a ``PairedStudy``: all get the same data
            and the same key.
        num_replicates: Static.
        level: Of the intervals and regions, unless ``fit`` makes its own.
        keep: Whether to keep every replicate's scores, for ``replicates``.
        batch_size: Replicates in memory at once on a device. The default suits the device.
        mesh: Devices among which to share the replicates.
    """
    options = runner.read_options(key, num_replicates, batch_size, mesh, keep)
    scored = experiment(simulate, fit, checks.level(level), keep=options.keep)
    traced = trace(lambda _: scored, mesh=mesh)
    study = run_methods(traced.at(), fit, options, runner.lay_out(traced, options))
    warn_of_failures(study)
    return study


def experiment(
    simulate: Any, fit: Any, level: float, null: Any = None, keep: bool = False
) -> Experiment:
    """The scoring of one fit, or of a dict of them."""
    fits = {"fit": fit}
    if isinstance(fit, Mapping):
        if not (fit and all(isinstance(name, str) for name in fit)):
            raise ValueError("A dict of fits must hold at least one, and its keys must be strings.")
        checks.require_size("The number of methods", len(fit), MAX_METHODS)
        fits = {f"fit[{name!r}]": function for name, function in fit.items()}
    if not all(map(callable, (simulate, *fits.values()))):
        raise TypeError(
            "simulate and fit must be functions, of a key, and of a key and data. Several fits go "
            "in a dict by name."
        )
    return Experiment(simulate, fits, lambda found, true, _: score(found, true, level, null, keep))


def run_methods(
    replicate: Partial, fit: Any, options: runner.Options, layout: Layout
) -> Study | PairedStudy:
    """The study of a traced ``experiment`` of this ``fit``."""
    if not isinstance(fit, Mapping):
        study, kept = runner.run(replicate, lambda a, which: total(a[0], which), options, layout)
        return dataclasses.replace(study, kept=kept and kept[0])
    add_up = functools.partial(paired_total, methods=tuple(fit))
    paired, kept = runner.run(replicate, add_up, options, layout)
    if kept is None:
        return paired
    studies = (dataclasses.replace(a, kept=b) for a, b in zip(paired.studies, kept, strict=True))
    return dataclasses.replace(paired, studies=tuple(studies))


def warn_of_failures(study: Study | PairedStudy) -> None:
    """Warn if an untraced study, or a batch of them, has failed replicates."""
    if is_traced(study):
        return
    count = np.sum(study.num_replicates)
    if isinstance(study, Study):
        failed = {"": study.num_failed}
    else:
        failed = {f" for {name!r}": a for name, a in study.num_failed.items()}
    parts = [
        f"{n} of {count} replicates failed{who}" for who, a in failed.items() if (n := a.sum())
    ]
    if parts:
        warn(f"{', and '.join(parts)}; they stay in the statistics, and keep=True shows which.")
