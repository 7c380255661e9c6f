"""What a method must say of itself, for the driver to make a Bayesian bootstrap of it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

from jaxrobust.bootstrap.sample import Sample
from jaxrobust.core import checks
from jaxrobust.core.model import BootstrapModel
from jaxrobust.core.results import Axis
from jaxrobust_kernels.numerics.arrays import Array
from jaxrobust_kernels.plan import Plan
from jaxrobust_kernels.random.measure import RandomMeasure


class Prepared(NamedTuple):
    """A sample that is ready to be solved.

    Attributes:
        job: The pytree that ``solve`` takes.
        measure: The sample's, unless rows were set aside.
        dtype: That of the solve.
        on_host: Whether an untraced call returns NumPy float64.
        context: A pytree of whatever else ``restore`` needs. It never goes to the device.
    """

    job: Any
    measure: RandomMeasure
    dtype: Any
    on_host: bool
    context: Any = None


class Restored(NamedTuple):
    """Draws in the data's units. ``status`` may have further axes after that of the draws."""

    draws: Any
    status: Array
    model: BootstrapModel
    axes: tuple[tuple[str, tuple[Axis, ...]], ...] = ()


class Cost(NamedTuple):
    """The entries of one draw, and about the CPU seconds that a row adds to it, if known.

    ``setup`` is what ``solve`` spends before its first draw, counted in draws.
    """

    entries: int = 1
    seconds: float | None = None
    setup: int = 100


@dataclasses.dataclass(frozen=True)
class Functional(abc.ABC):
    """A function of a distribution of rows. Its fields are the method's own arguments.

    Attributes:
        without_derivative: The sampler's name, if it has none.
        row: What the numbers in one row are, for messages about a prior.
    """

    without_derivative: ClassVar[str | None] = None
    row: ClassVar[str] = "the columns of x"

    def read(self, data: Any, where: Array | None) -> tuple[Any, tuple[str, ...] | None]:
        """Check the data, and the fields against them. Gives a pytree of rows, and names."""
        return checks.data(data, where=where)

    def cost(self, sample: Sample) -> Cost:
        """Only a job whose seconds are known is padded to a size class."""
        return Cost()

    @abc.abstractmethod
    def prepare(self, sample: Sample) -> Prepared:
        """Condition the data."""

    @staticmethod
    @abc.abstractmethod
    def solve(
        job: Any, measure: RandomMeasure, count: int, plan: Plan, batch_size: int | None
    ) -> tuple[Any, Any]:
        """In pure JAX: the first ``count`` draws of the measure, stacked, and the estimate."""

    @abc.abstractmethod
    def restore(self, sample: Sample, prepared: Prepared, draws: Any, estimate: Any) -> Restored:
        """Undo the conditioning of what the kernel gave, which may be on the host or the device."""

    def map(self, function: Callable[[Any], Any]) -> Self:
        """Apply a function of pytrees to the fields."""
        return dataclasses.replace(self, **function(vars(self)))
