"""Robust Bayesian inference in JAX.

Exports load on first use, so importing the package does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrobust import datasets as datasets
    from jaxrobust import distributions as distributions
    from jaxrobust import plots as plots
    from jaxrobust import samplers as samplers
    from jaxrobust.bootstrap import DirichletProcess as DirichletProcess
    from jaxrobust.bootstrap import draw_weights as draw_weights
    from jaxrobust.comparisons.groups import difference as difference
    from jaxrobust.comparisons.groups import sample_group_medians as sample_group_medians
    from jaxrobust.comparisons.hypotheses import LocationTest as LocationTest
    from jaxrobust.comparisons.hypotheses import location_test as location_test
    from jaxrobust.diagnostics.convergence import ess_bulk as ess_bulk
    from jaxrobust.diagnostics.convergence import ess_tail as ess_tail
    from jaxrobust.diagnostics.convergence import nested_rhat as nested_rhat
    from jaxrobust.diagnostics.convergence import rhat as rhat
    from jaxrobust.diagnostics.table import Summary as Summary
    from jaxrobust.diagnostics.table import summary as summary
    from jaxrobust.formulas import sample_formula as sample_formula
    from jaxrobust.formulas import sample_quantile_formula as sample_quantile_formula
    from jaxrobust.functionals.minimizer import sample_minimizer as sample_minimizer
    from jaxrobust.functionals.statistic import bayesian_bootstrap as bayesian_bootstrap
    from jaxrobust.io.saving import load as load
    from jaxrobust.io.saving import save as save
    from jaxrobust.location.contours import Contours as Contours
    from jaxrobust.location.contours import sample_contours as sample_contours
    from jaxrobust.location.depth import sample_depth as sample_depth
    from jaxrobust.location.depth import sample_rank as sample_rank
    from jaxrobust.location.depth import spatial_depth as spatial_depth
    from jaxrobust.location.depth import spatial_rank as spatial_rank
    from jaxrobust.location.estimates import median as median
    from jaxrobust.location.estimates import quantile as quantile
    from jaxrobust.location.limit import NormalLimit as NormalLimit
    from jaxrobust.location.limit import normal_limit as normal_limit
    from jaxrobust.location.posteriors import sample_median as sample_median
    from jaxrobust.location.posteriors import sample_quantile as sample_quantile
    from jaxrobust.location.tyler import ShapeSolution as ShapeSolution
    from jaxrobust.location.tyler import hr_median as hr_median
    from jaxrobust.location.tyler import sample_hr_median as sample_hr_median
    from jaxrobust.quantile_regression import (
        sample_quantile_regression as sample_quantile_regression,
    )
    from jaxrobust.regions import Region as Region
    from jaxrobust.regions import confidence_region as confidence_region
    from jaxrobust.regions import credible_region as credible_region
    from jaxrobust.regression.families import ExponentialPower as ExponentialPower
    from jaxrobust.regression.families import Normal as Normal
    from jaxrobust.regression.families import StudentT as StudentT
    from jaxrobust.regression.likelihood import RegressionFit as RegressionFit
    from jaxrobust.regression.likelihood import fit_regression as fit_regression
    from jaxrobust.regression.posterior import sample_regression as sample_regression
    from jaxrobust.regression.predictive import log_likelihood as log_likelihood
    from jaxrobust.regression.predictive import outlier_weights as outlier_weights
    from jaxrobust.regression.predictive import predict as predict
    from jaxrobust.regression.problem import RegressionProblem as RegressionProblem
    from jaxrobust.regression.problem import prepare_regression as prepare_regression
    from jaxrobust.regression.theory import convert_scale as convert_scale
    from jaxrobust.regression.theory import fisher_information as fisher_information
    from jaxrobust.regression.theory import influence as influence
    from jaxrobust.regression.theory import kurtosis as kurtosis
    from jaxrobust.regression.theory import mixture_influence as mixture_influence
    from jaxrobust.regression.validation import Loo as Loo
    from jaxrobust.regression.validation import compare as compare
    from jaxrobust.regression.validation import loo as loo
    from jaxrobust.results import Posterior as Posterior
    from jaxrobust.results import ReliabilityWarning as ReliabilityWarning
    from jaxrobust.results import Solution as Solution
    from jaxrobust.results import Status as Status
    from jaxrobust.study.runner import coverage_study as coverage_study
    from jaxrobust.study.scoring import Inference as Inference
    from jaxrobust.study.scoring import infer as infer
    from jaxrobust.study.store import load_study as load_study
    from jaxrobust.study.totals import Study as Study

__version__ = "0.1.0"

_MODULES = {
    "Contours": "location.contours",
    "DirichletProcess": "bootstrap",
    "ExponentialPower": "regression.families",
    "Inference": "study.scoring",
    "LocationTest": "comparisons.hypotheses",
    "Loo": "regression.validation",
    "Normal": "regression.families",
    "NormalLimit": "location.limit",
    "Posterior": "results",
    "Region": "regions",
    "RegressionFit": "regression.likelihood",
    "RegressionProblem": "regression.problem",
    "ReliabilityWarning": "results",
    "ShapeSolution": "location.tyler",
    "Solution": "results",
    "Status": "results",
    "StudentT": "regression.families",
    "Study": "study.totals",
    "Summary": "diagnostics.table",
    "bayesian_bootstrap": "functionals.statistic",
    "compare": "regression.validation",
    "confidence_region": "regions",
    "convert_scale": "regression.theory",
    "coverage_study": "study.runner",
    "credible_region": "regions",
    "datasets": "datasets",
    "difference": "comparisons.groups",
    "distributions": "distributions",
    "draw_weights": "bootstrap",
    "ess_bulk": "diagnostics.convergence",
    "ess_tail": "diagnostics.convergence",
    "fisher_information": "regression.theory",
    "fit_regression": "regression.likelihood",
    "hr_median": "location.tyler",
    "infer": "study.scoring",
    "influence": "regression.theory",
    "kurtosis": "regression.theory",
    "load": "io.saving",
    "load_study": "study.store",
    "location_test": "comparisons.hypotheses",
    "log_likelihood": "regression.predictive",
    "loo": "regression.validation",
    "median": "location.estimates",
    "mixture_influence": "regression.theory",
    "nested_rhat": "diagnostics.convergence",
    "normal_limit": "location.limit",
    "outlier_weights": "regression.predictive",
    "plots": "plots",
    "predict": "regression.predictive",
    "prepare_regression": "regression.problem",
    "quantile": "location.estimates",
    "rhat": "diagnostics.convergence",
    "sample_contours": "location.contours",
    "sample_depth": "location.depth",
    "sample_formula": "formulas",
    "sample_group_medians": "comparisons.groups",
    "sample_hr_median": "location.tyler",
    "sample_median": "location.posteriors",
    "sample_minimizer": "functionals.minimizer",
    "sample_quantile": "location.posteriors",
    "sample_quantile_formula": "formulas",
    "sample_quantile_regression": "quantile_regression",
    "sample_rank": "location.depth",
    "sample_regression": "regression.posterior",
    "samplers": "samplers",
    "save": "io.saving",
    "spatial_depth": "location.depth",
    "spatial_rank": "location.depth",
    "summary": "diagnostics.table",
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
