"""Import this before ``jax.export.deserialize``, which must know the classes of all results."""

import jaxrobust
import jaxrobust.analysis.derived

for _name in dir(jaxrobust):
    getattr(jaxrobust, _name)
