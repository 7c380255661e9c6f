"""Robust Bayesian inference in JAX.

``__init__.pyi`` lists the exports. They load on first use, so this does not import JAX.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
