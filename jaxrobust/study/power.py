"""Power curves: one study at each value of a traced setting, all by one program."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxrobust.core import checks, pytrees
from jaxrobust.core.backend import is_traced, is_tracing
from jaxrobust.core.progress import steps
from jaxrobust.core.results import by_name
from jaxrobust.study import coverage, frames, runner
from jaxrobust.study.experiments import Experiment, trace
from jaxrobust.study.paired import PairedStudy
from jaxrobust.study.totals import Study
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.numerics.arrays import stack

if TYPE_CHECKING:
    import pandas

MAX_SETTINGS = 10_000


@pytrees.result
@dataclasses.dataclass(frozen=True)
class PowerCurve:
    """A study at each of several settings. ``curve[i]`` is the one at setting number ``i``.

    Attributes:
        settings: An array, or a dict of them, with a leading axis of settings.
        study: A ``Study`` or a ``PairedStudy`` whose arrays all have that leading axis, so that
            ``study.power`` has a line for each setting.
    """

    settings: Any
    study: Study | PairedStudy

    def __len__(self) -> int:
        return self.study.num_replicates.shape[-1]

    def __getitem__(self, number: int) -> Study | PairedStudy:
        if self.study.num_replicates.ndim > 1:
            raise ValueError("This is a batch of power curves; take one with jax.tree.map.")
        place = range(len(self))[number]  # JAX would take the last for any number beyond it.
        return jax.tree.map(lambda a: a[place], self.study)

    @property
    def replicates(self) -> "pandas.DataFrame":
        """With ``keep=True``, the studies' frames of replicates, after the settings' columns."""
        return self._joined(lambda study: study.replicates)

    def to_frame(self) -> "pandas.DataFrame":
        """The studies' tables, after a column ``setting``, or one for each name in a dict."""
        return self._joined(lambda study: study.to_frame())

    def contrast(self, first: str, second: str) -> "pandas.DataFrame":
        """``PairedStudy.contrast`` at each setting, with the difference in power."""
        if not isinstance(self.study, PairedStudy):
            raise ValueError("A contrast needs several methods; give fit as a dict of them.")
        return self._joined(lambda study: study.contrast(first, second))

    def _joined(self, frame: Callable[[Any], "pandas.DataFrame"]) -> "pandas.DataFrame":
        import pandas

        host = frames.on_host(self, 0)
        tables = [frame(host[i]) for i in range(len(host))]
        joined = pandas.concat(tables, ignore_index=True)
        named = by_name(
            host.settings if isinstance(host.settings, dict) else {"setting": host.settings}
        )
        columns = frames.columns_of(named, 1, "setting_", joined.columns)
        settings = pandas.DataFrame({name: a.repeat(len(tables[0])) for name, a in columns.items()})
        return settings.join(joined)

    def __repr__(self) -> str:
        if is_traced(self) or self.study.num_replicates.ndim > 1:
            return f"PowerCurve(study={self.study})"
        table = self.to_frame()
        # The settings, the rows and the power come first, and the rest is for the frame.
        first = table.iloc[:, : list(table).index("power_upper") + 1]
        return frames.shown(first.assign(num_failed=table.num_failed))


@any_mode
def power_curve(
    key: jax.Array,
    simulate: Callable[[jax.Array, Any], tuple[Any, Any]],
    fit: coverage.Fit | Mapping[str, coverage.Fit],
    settings: Any,
    *,
    null: Any = 0.0,
    num_replicates: int = 1000,
    level: float = 0.95,
    keep: bool = False,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
) -> PowerCurve:
    """How often a method rejects a null value, at each value of a setting such as an effect.

    The setting is traced, so the whole curve is compiled once. Every setting gets the same keys,
    which makes the curve smooth. The other arguments are those of ``coverage_study``.

    Args:
        simulate: Takes a key and one setting, and returns data and the truth.
        fit: An interval or a region rejects if it does not hold ``null``. A fit may also return
            its own decision: a boolean that is true if it rejects, or a ``LocationTest``.
        settings: An array, or a dict of arrays, whose leading axis runs over the settings.
        null: One number for all entries, or values in the form of the truth.
    """
    options = runner.read_options(key, num_replicates, batch_size, mesh, keep)
    settings, count = _read_settings(settings)
    if null is None or not (
        is_traced(null) or all(np.isfinite(a).all() for a in jax.tree.leaves(null))
    ):
        raise ValueError(f"null must be the finite value that the test assumes, not {null}.")
    scored = coverage.experiment(simulate, fit, checks.level(level), null, options.keep)

    def setting(number: int) -> Any:
        return jax.tree.map(lambda a: a[number], settings)

    def experiment_at(setting: Any) -> Experiment:
        return scored._replace(simulate=Partial(_simulated_at, simulate, setting))

    traced = trace(experiment_at, setting(0), mesh)
    layout = runner.lay_out(traced, options, count)

    def study_at(setting: Any) -> Study | PairedStudy:
        return coverage.run_methods(traced.at(setting), fit, options, layout)

    if is_tracing(options.seed, traced.constants, settings):
        return PowerCurve(settings, lax.map(study_at, settings))
    study = stack([study_at(setting(i)) for i in steps(range(count), "Settings")])
    coverage.warn_of_failures(study)
    return PowerCurve(settings, study)


def _simulated_at(simulate: Callable[..., Any], setting: Any, key: jax.Array) -> Any:
    return simulate(key, setting)


def _read_settings(settings: Any) -> tuple[Any, int]:
    def array(value: Any) -> Any:
        found = jax.numpy.asarray(value) if is_traced(value) else np.asarray(value)
        if not (found.dtype == bool or jax.numpy.issubdtype(found.dtype, np.number)):
            raise TypeError("settings are traced, so they must be numbers, or a dict of them.")
        if not (is_traced(found) or not np.isnan(found).any()):
            raise ValueError("settings must not hold NaN.")
        return found

    named = isinstance(settings, Mapping)
    settings = {n: array(a) for n, a in settings.items()} if named else array(settings)
    lengths = {a.shape[0] if a.ndim else 0 for a in jax.tree.leaves(settings)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(
            "settings must have one leading axis, with an entry for each point of the curve, but "
            f"the shapes are {jax.tree.map(np.shape, settings)}."
        )
    checks.require_size("The number of settings", count := lengths.pop(), MAX_SETTINGS)
    return settings, count
