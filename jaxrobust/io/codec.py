"""A posterior's structure as JSON, with its arrays set aside.

A file names classes only by the tags below, so it can make nothing else be imported or called.
Tags and field names are the stored format: when a class moves, change its place and keep its tag.
"""

import dataclasses
import importlib
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxrobust.core.results import warn
from jaxrobust_kernels.numerics.arrays import Array

CLASSES = {
    "posterior": "core.results.Posterior",
    "axis": "core.results.Axis",
    "location": "location.posterior.LocationModel",
    "depth": "location.depth.DepthModel",
    "difference": "analysis.contrasts.DifferenceModel",
    "draws": "analysis.draws.DrawsModel",
    "derived": "analysis.derived.DerivedModel",
    "derivation": "core.model.Derivation",
    "functional": "bootstrap.model.FunctionalModel",
    "quantile regression": "quantile_regression.posterior.QuantileRegressionModel",
    "regression": "regression.model.RegressionModel",
    "limits": "regression.limits.Limits",
    "mm regression": "mm.posterior.MMRegressionModel",
    "resistant fit": "core.resistant.ResistantFit",
    "fingerprint": "regression.fingerprint.Fingerprint",
    "student t": "regression.families.StudentT",
    "exponential power": "regression.families.ExponentialPower",
    "normal": "regression.families.Normal",
    "formula": "formulas.encoding.Formula",
    "predictors": "formulas.encoding.Predictors",
    "factor": "formulas.encoding.Factor",
    "study target": "study.scores.Target",  # These two are in exported programs only.
    "study match": "study.paired.Match",
    "unsaved prior": "io.codec.UnsavedPrior",
}
_TAGS = {f"jaxrobust.{place}": tag for tag, place in CLASSES.items()}

# The attributes of each distribution that its constructor takes, in order.
PRIORS = {
    **dict.fromkeys(
        ["Normal", "LogNormal", "Cauchy", "Laplace", "Logistic", "Gumbel", "AffineTransform"],
        "loc scale",
    ),
    **dict.fromkeys(["HalfNormal", "HalfCauchy"], "scale"),
    **dict.fromkeys(["Gamma", "InverseGamma"], "concentration rate"),
    **dict.fromkeys(["Uniform", "LogUniform"], "low high"),
    "Beta": "concentration1 concentration0",
    "Chi2": "df",
    "Exponential": "rate",
    "Pareto": "scale alpha",
    **dict.fromkeys(["StudentT", "SafeStudentT"], "df loc scale"),
    "SafeExponentialPower": "power loc scale",
    "Weibull": "scale concentration",
    "LeftTruncatedDistribution": "base_dist low",
    "RightTruncatedDistribution": "base_dist high",
    "TwoSidedTruncatedDistribution": "base_dist low high",
    "ExpandedDistribution": "base_dist batch_shape",
    "Independent": "base_dist reinterpreted_batch_ndims",
    "TransformedDistribution": "base_dist transforms",
    "ExpTransform": "",
    "JeffreysDf": "prior least num_coefficients",
    "JeffreysPower": "prior most num_coefficients",
}
_CONTAINERS: dict[str, type] = {"tuple": tuple, "list": list, "dict": dict, "record": OrderedDict}


@dataclasses.dataclass(frozen=True)
class UnsavedPrior:
    """Stands for a prior of a kind that a file cannot hold. The draws do not need it."""

    name: str


jax.tree_util.register_static(UnsavedPrior)


def class_of(tag: str) -> Any:
    """The class that ``tag`` stands for."""
    module, _, name = CLASSES[tag].rpartition(".")
    return getattr(importlib.import_module(f"jaxrobust.{module}"), name)


def _prior_class(name: str) -> Any:
    from numpyro import distributions as dist

    from jaxrobust import distributions

    known = {**vars(dist.transforms), **vars(dist), **vars(distributions)}
    return {each: known[each] for each in PRIORS}.get(name)


def encode(value: Any, store: Callable[[Array | np.generic], Any]) -> Any:
    """``value`` as JSON, in which what ``store`` returns stands for each array."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.number | np.bool_ | jax.Array):
        return {"array": store(value)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else {"float": str(value)}
    if tag := _TAGS.get(f"{kind.__module__}.{kind.__qualname__}"):
        names = getattr(kind, "_fields", None) or [a.name for a in dataclasses.fields(value)]
        return {"class": tag, "fields": {a: encode(getattr(value, a), store) for a in names}}
    if kind in (tuple, list):
        return {kind.__name__: [encode(item, store) for item in value]}
    if kind in (dict, OrderedDict):
        pairs = [[encode(part, store) for part in item] for item in value.items()]
        return {"dict" if kind is dict else "record": pairs}
    if hasattr(value, "log_prob") or hasattr(value, "log_abs_det_jacobian"):
        return _encode_prior(value, store)
    children, _ = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    if children and not children[0][0]:
        raise TypeError(f"The posterior holds a {kind.__name__}, which is not data to be saved.")
    # A user's own node keeps the names and the order of its children, but not its class.
    named = OrderedDict((jax.tree_util.keystr(path, simple=True), a) for path, a in children)
    return encode(named, store)


def _is_storable(prior: Any) -> bool:
    if type(prior) is not _prior_class(name := type(prior).__name__):
        return False
    parts = [prior.base_dist] if "base_dist" in PRIORS[name] else []
    return all(
        map(_is_storable, parts + (prior.transforms if "transforms" in PRIORS[name] else []))
    )


def _encode_prior(prior: Any, store: Callable[[Array | np.generic], Any]) -> Any:
    name = type(prior).__name__
    if not _is_storable(prior):
        warn(f"The draws are saved whole, but of their prior, a {name}, only the name is.")
        return encode(UnsavedPrior(name), store)
    arguments = [getattr(prior, attribute) for attribute in PRIORS[name].split()]
    if name.startswith("Jeffreys"):
        arguments[-1] = arguments[-1] or None
    return {"prior": name, "arguments": [encode(argument, store) for argument in arguments]}


def decode(node: Any, fetch: Callable[[Any], Array]) -> Any:
    """What ``encode`` was given. ``fetch`` undoes ``store``."""
    match node:
        case None | str() | int() | float():
            return node
        case {"array": place}:
            return fetch(place)
        case {"float": str(text)}:
            return float(text)
        case {"class": str(tag), "fields": dict(fields)} if tag in CLASSES:
            return class_of(tag)(**{name: decode(a, fetch) for name, a in fields.items()})
        case {"prior": str(name), "arguments": list(arguments)} if name in PRIORS:
            return _prior_class(name)(*(decode(argument, fetch) for argument in arguments))
        case {"tuple": list(items)} | {"list": list(items)}:
            return _CONTAINERS[next(iter(node))](decode(item, fetch) for item in items)
        case {"dict": list(pairs)} | {"record": list(pairs)}:
            items = [(decode(name, fetch), decode(item, fetch)) for name, item in pairs]
            return _CONTAINERS[next(iter(node))](items)
    raise ValueError(f"unknown entry {str(node)[:80]!r}")
