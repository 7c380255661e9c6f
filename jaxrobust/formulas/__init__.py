"""Regressions from a formula and a data frame.

The exports load on first use, so ``syntax`` and ``expressions`` can check a formula without JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
