"""Robust Bayesian inference in JAX.

Exports load on first use, so importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrobust import datasets as datasets
    from jaxrobust.bootstrap import DirichletProcess as DirichletProcess
    from jaxrobust.bootstrap import draw_weights as draw_weights
    from jaxrobust.diagnostics import Summary as Summary
    from jaxrobust.diagnostics import summary as summary
    from jaxrobust.location.estimates import median as median
    from jaxrobust.location.estimates import quantile as quantile
    from jaxrobust.location.limit import NormalLimit as NormalLimit
    from jaxrobust.location.limit import normal_limit as normal_limit
    from jaxrobust.location.posteriors import sample_median as sample_median
    from jaxrobust.location.posteriors import sample_quantile as sample_quantile
    from jaxrobust.results import Posterior as Posterior
    from jaxrobust.results import ReliabilityWarning as ReliabilityWarning
    from jaxrobust.results import Solution as Solution
    from jaxrobust.results import Status as Status

__version__ = "0.1.0"

_MODULES = {
    "DirichletProcess": "bootstrap",
    "NormalLimit": "location.limit",
    "Posterior": "results",
    "ReliabilityWarning": "results",
    "Solution": "results",
    "Status": "results",
    "Summary": "diagnostics",
    "datasets": "datasets",
    "draw_weights": "bootstrap",
    "median": "location.estimates",
    "normal_limit": "location.limit",
    "quantile": "location.estimates",
    "sample_median": "location.posteriors",
    "sample_quantile": "location.posteriors",
    "summary": "diagnostics",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'jaxrobust' has no attribute {name!r}")
        module = importlib.import_module(f"jaxrobust.{_MODULES[name]}")
        return module if name == _MODULES[name] else getattr(module, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
