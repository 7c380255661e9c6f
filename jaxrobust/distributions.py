"""NumPyro distributions for your own models: error laws safe in float32, and objective priors."""

import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.distributions import Distribution, SoftLaplace, constraints
from numpyro.distributions.util import promote_shapes, validate_sample

from jaxrobust.core import checks
from jaxrobust_kernels.jax_modes import any_mode
from jaxrobust_kernels.random.philox import seed_from
from jaxrobust_kernels.regression import Noise, Slot, densities, tails

__all__ = ["JeffreysDf", "JeffreysPower", "SafeExponentialPower", "SafeStudentT"]


def _floats(*values: Any) -> list[jax.Array]:
    """``values`` in one floating dtype, and with one rank."""
    dtype = jnp.result_type(*(jnp.asarray(value) for value in values), float)
    return promote_shapes(*(jnp.asarray(value, dtype) for value in values))


class _ErrorLaw(SoftLaplace):  # type: ignore[misc]
    """A symmetric law with a shape, a location and a scale.

    NumPyro truncates only instances of six symmetric classes. This base is the one to which it
    attaches no other formula, and all of its methods are replaced.
    """

    support = constraints.real
    _law: ClassVar[str]
    _shape_name: ClassVar[str]

    def __init__(self, shape: Any, loc: Any, scale: Any, validate_args: bool | None) -> None:
        shape, self.loc, self.scale = _floats(shape, loc, scale)
        setattr(self, self._shape_name, shape)
        batch_shape = lax.broadcast_shapes(shape.shape, self.loc.shape, self.scale.shape)
        Distribution.__init__(self, batch_shape, validate_args=validate_args)

    @any_mode
    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        noise = Noise(seed_from(checks.key(key)), self.loc.dtype)
        shape = getattr(self, self._shape_name)
        errors = noise.errors(self._law, shape, *self.shape(sample_shape))
        errors, loc, scale = _floats(errors, self.loc, self.scale)
        return loc + scale * errors

    def _with_parameters(self, value: Any) -> list[jax.Array]:
        return _floats(value, getattr(self, self._shape_name), self.loc, self.scale)

    @validate_sample  # type: ignore[untyped-decorator]
    @any_mode
    def log_prob(self, value: Any) -> jax.Array:
        value, shape, loc, scale = self._with_parameters(value)
        log_z, z, central = densities.standardised(value - loc, scale)
        if self._law == "t":
            return densities.t_log_density(log_z, 1 / shape, z) - jnp.log(scale)
        peak = jnp.where(central & (shape == 2), z, 0) ** 2 / 2
        return densities.ep_log_density(log_z, shape) - peak - jnp.log(scale)

    def cdf(self, value: Any) -> jax.Array:
        """The probability below ``value``, with all its digits in the lower tail."""
        return jnp.exp(self.logcdf(value))

    # Not "log_cdf". Given that method, NumPyro's two-sided truncation subtracts logs of nearly one
    # in the upper tail. Without it, it reflects the interval into the lower tail.
    @any_mode
    def logcdf(self, value: Any) -> jax.Array:
        """The log of ``cdf``, which holds where that underflows."""
        value, shape, loc, scale = self._with_parameters(value)
        return tails.log_below(value - loc, scale, shape, law=self._law)

    @any_mode
    def logsf(self, value: Any) -> jax.Array:
        """The log probability above ``value``, which holds where ``cdf`` rounds to one."""
        value, shape, loc, scale = self._with_parameters(value)
        return tails.log_below(loc - value, scale, shape, law=self._law)

    @any_mode
    def icdf(self, q: Any) -> jax.Array:
        """The quantile: infinite at 0 and 1, and NaN beyond them."""
        q, shape, loc, scale = self._with_parameters(q)
        return loc + tails.quantile(q, scale, shape, law=self._law)

    @any_mode
    def entropy(self) -> jax.Array:
        """The differential entropy, in nats."""
        shape = getattr(self, self._shape_name)
        if self._law == "t":
            standard = densities.t_entropy(1 / shape)
        else:
            standard = 1 / shape - tails.ep_log_peak(shape)
        return jnp.broadcast_to(standard + jnp.log(self.scale), self.batch_shape)


class SafeStudentT(_ErrorLaw):
    """Student's t, whose density and gradients hold for any df and any size of residual."""

    arg_constraints: ClassVar[dict[str, Any]] = {
        "df": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    reparametrized_params: ClassVar[list[str]] = ["df", "loc", "scale"]
    _law, _shape_name = "t", "df"

    def __init__(
        self, df: Any, loc: Any = 0.0, scale: Any = 1.0, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(df, loc, scale, validate_args)

    @property
    def mean(self) -> jax.Array:
        """``loc``, or NaN for df up to 1."""
        return jnp.broadcast_to(jnp.where(self.df > 1, self.loc, jnp.nan), self.batch_shape)

    @property
    def variance(self) -> jax.Array:
        """Infinite for df up to 2, and NaN for df up to 1."""
        variance = jnp.where(self.df > 2, self.scale**2 / (1 - 2 / self.df), jnp.inf)
        return variance + 0 * self.mean


class SafeExponentialPower(_ErrorLaw):
    """The law with density proportional to ``exp(-|(y - loc) / scale| ** power / power)``.

    Its gradients are finite at ``loc``, and its density does not overflow on the way to its log.
    Below a power of 0.01, its distribution function and quantiles are NaN.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "power": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    reparametrized_params: ClassVar[list[str]] = ["power", "loc", "scale"]
    _law, _shape_name = "ep", "power"

    def __init__(
        self, power: Any, loc: Any = 0.0, scale: Any = 1.0, *, validate_args: bool | None = None
    ) -> None:
        super().__init__(power, loc, scale, validate_args)

    @property
    def mean(self) -> jax.Array:
        """``loc``."""
        return jnp.broadcast_to(self.loc, self.batch_shape)

    @property
    def variance(self) -> jax.Array:
        """``scale ** 2`` at power 2."""
        v = 1 / self.power
        logs = lax.lgamma(1 + 3 * v) - lax.lgamma(1 + v) - 2 * v * jnp.log(v)
        return jnp.broadcast_to(self.scale**2 * jnp.exp(logs) / 3, self.batch_shape)


class _ShapePrior(Distribution):  # type: ignore[misc]
    """A prior normalised by quadrature in a coordinate where its density is smooth and bounded."""

    pytree_aux_fields: ClassVar[tuple[str, ...]] = ("prior", "num_coefficients", "least", "most")

    def __init__(
        self,
        prior: str,
        num_coefficients: Any,
        least: float,
        most: float,
        validate_args: bool | None,
    ) -> None:
        if (prior == "jeffreys-rule") != (num_coefficients is not None):
            raise ValueError('num_coefficients goes with prior="jeffreys-rule", which needs it.')
        self.num_coefficients = checks.positive_integer(
            "num_coefficients", num_coefficients or 0, 0
        )
        self.prior, self.least, self.most = prior, least, most
        super().__init__((), validate_args=validate_args)

    def _ends(self) -> tuple[float, float]:
        """The coordinate's range."""
        raise NotImplementedError

    def _value(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The shape at a coordinate, and the log of the size of its derivative."""
        raise NotImplementedError

    def _log_kernel(self, value: jax.Array) -> jax.Array:
        """The unnormalised log density."""
        raise NotImplementedError

    def _log_masses(self, dtype: Any, num_cells: int) -> jax.Array:
        """The unnormalised log mass of equal cells of the coordinate."""
        (low, high), (nodes, weights) = self._ends(), np.polynomial.legendre.leggauss(8)
        width = (high - low) / num_cells
        u = low + width * (np.arange(num_cells)[:, None] + (1 + nodes) / 2)
        value, log_slope = self._value(jnp.asarray(u, dtype))
        logs = self._log_kernel(value) + log_slope + np.log(weights * width / 2).astype(dtype)[None]
        return jax.nn.logsumexp(logs, axis=1)

    @constraints.dependent_property(is_discrete=False, event_dim=0)  # type: ignore[untyped-decorator]
    def support(self) -> Any:
        if self.most < math.inf:
            return constraints.interval(self.least, self.most)
        return constraints.greater_than_eq(self.least) if self.least else constraints.positive

    @validate_sample  # type: ignore[untyped-decorator]
    @any_mode
    def log_prob(self, value: Any) -> jax.Array:
        (value,) = _floats(value)
        with jax.ensure_compile_time_eval():
            log_total = _log_total(self, value.dtype)
        inside = (self.least <= value) & (value <= self.most)
        return jnp.where(inside, self._log_kernel(value) - log_total, -jnp.inf)

    @any_mode
    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shares = jnp.cumsum(jax.nn.softmax(self._log_masses(jnp.result_type(float), 4096)))
        u = Noise(seed_from(checks.key(key)), shares.dtype).uniform(Slot.SHAPE, *sample_shape)
        edges = jnp.linspace(*self._ends(), len(shares) + 1)
        value, _ = self._value(jnp.interp(u * shares[-1], jnp.append(0.0, shares), edges))
        return jnp.clip(value, self.least, self.most)


@functools.partial(jax.jit, static_argnames="dtype")
def _log_total(prior: _ShapePrior, dtype: Any) -> jax.Array:
    return jax.nn.logsumexp(prior._log_masses(dtype, 128))


class JeffreysDf(_ShapePrior):
    """Jeffreys' prior on the degrees of freedom of Student-t errors. It has no mean.

    Args:
        prior: "independence", which goes with the prior ``1 / scale``, or "jeffreys-rule", which
            goes with ``scale ** -(num_coefficients + 1)``.
        df_min: Where the prior is cut off; static. Tied responses call for more than 1.
        num_coefficients: For "jeffreys-rule".
    """

    def __init__(
        self,
        prior: str = "independence",
        df_min: float = 1.0,
        num_coefficients: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        checks.require_choice("prior", prior, ("independence", "jeffreys-rule"))
        if not 0 <= (least := checks.real("df_min", df_min)) < math.inf:
            raise ValueError(f"df_min must be finite and at least 0, not {least}.")
        super().__init__(prior, num_coefficients, least, math.inf, validate_args)

    def _ends(self) -> tuple[float, float]:
        return 0.0, math.atan2(1, math.sqrt(self.least))

    def _value(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.tan(u) ** -2, jnp.log(2 * jnp.cos(u)) - 3 * jnp.log(jnp.sin(u))

    def _log_kernel(self, value: jax.Array) -> jax.Array:
        return densities.t_log_prior(1 / value, self.num_coefficients) - 2 * jnp.log(value)


class JeffreysPower(_ShapePrior):
    """An objective prior on the power of exponential-power errors, from 1 up.

    Args:
        prior: "reference" or "independence", which go with the prior ``1 / scale``, or
            "jeffreys-rule", which goes with ``scale ** -(num_coefficients + 1)`` in "zzw" form.
        power_max: Where the prior is cut off; static. Only "reference" is proper without it.
        num_coefficients: For "jeffreys-rule".
    """

    def __init__(
        self,
        prior: str = "reference",
        power_max: float | None = None,
        num_coefficients: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        checks.require_choice("prior", prior, ("reference", "independence", "jeffreys-rule"))
        most = math.inf if power_max is None else checks.real("power_max", power_max)
        if not most > 1:
            raise ValueError(f"power_max must be above 1, where the prior starts, not {most}.")
        if prior != "reference" and most == math.inf:
            raise ValueError(f"prior={prior!r} has infinite mass; give a finite power_max.")
        super().__init__(prior, num_coefficients, 1.0, most, validate_args)

    def _ends(self) -> tuple[float, float]:
        return (self.most**-0.5, 1.0) if self.prior == "reference" else (0.0, math.log(self.most))

    def _value(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (
            (u**-2, math.log(2) - 3 * jnp.log(u)) if self.prior == "reference" else (jnp.exp(u), u)
        )

    def _log_kernel(self, value: jax.Array) -> jax.Array:
        logs = densities.ep_log_prior(value**-0.5, self.prior, self.num_coefficients)
        return logs - 1.5 * jnp.log(value) - math.log(2)
