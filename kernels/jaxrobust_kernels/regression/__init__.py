"""Student-t and exponential-power regression on conditioned data.

Shapes are held in coordinates where the light-tailed limit is zero: ``x = 1 / df`` for Student-t,
and ``v = power ** -0.5`` for the exponential-power (EP) law.
"""
