"""The regression samplers, for use in your own loop.

Each has ``init(key, target, num_warmup=1000)``, which gives a state, and
``step(key, state, target)``, which gives the next state and an ``Info``. The target comes from
``prepare_regression``. Both handle one chain, and ``vmap`` makes many. Between steps, the
problem's ``with_response`` changes the responses.
"""

from jaxrobust_kernels.regression import gibbs, mixture, nuts

__all__ = ["gibbs", "mixture", "nuts"]
