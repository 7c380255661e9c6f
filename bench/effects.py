"""Size and power of equal_slopes, and speed of predictions and contrast: python bench/effects.py"""

import sys

import jax
import numpy as np
import pandas as pd

import jaxrobust
from measure import announce, seconds, verdict

LEVELS = {2: [0.25, 0.75], 5: [0.1, 0.25, 0.5, 0.75, 0.9], 19: np.arange(1, 20) / 20}
# Rows and levels: the numbers of data sets with equal slopes, and with unequal ones.
DATA_SETS = {
    (100, 2): (400, 100),
    (100, 5): (300, 100),
    (100, 19): (100, 40),
    (500, 2): (300, 60),
    (500, 5): (200, 40),
    (500, 19): (40, 15),
}
MAX_SIZE, MAX_SECONDS = 0.07, {"predictions": 6, "contrast": 0.5}


def size_and_power():
    rng, met = np.random.default_rng(0), []
    for (n, count), (equal, unequal) in DATA_SETS.items():
        rejected = []
        for i in range(equal + unequal):
            x = rng.uniform(0, 2, (n, 2))
            y = x.sum(axis=1) + rng.normal(size=n) * (1 + 0.6 * x[:, 0] * (i >= equal))
            key, levels = jax.random.key(i), LEVELS[count]
            posterior = jaxrobust.sample_quantile_regression(key, x, y, levels, num_draws=300)
            rejected.append(jaxrobust.equal_slopes(posterior).p_value < 0.05)
        print(f"n = {n}, {count} levels: power {np.mean(rejected[equal:]):.2f}")
        met.append(verdict("size at 5%", np.mean(rejected[:equal]), MAX_SIZE))
    return all(met)


def speed(n=100_000):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    data = pd.DataFrame({"x": rng.uniform(0, 2, n), "g": rng.choice(list("abc"), n)})
    data["y"] = data.x + rng.standard_t(3, n)
    posterior = jaxrobust.sample_formula(key, "y ~ g * ns(x, df=4)", data[:500])
    calls = {
        "predictions": lambda: jaxrobust.predictions(key, posterior, data),
        "contrast": lambda: jaxrobust.contrast(posterior, data, "x", by="g"),
    }
    print(f"Seconds for the first call on {n} rows, with 4000 draws")
    met = [verdict(name, seconds(call), MAX_SECONDS[name]) for name, call in calls.items()]
    return all(met)


if __name__ == "__main__":
    announce()
    sys.exit(0 if speed() & size_and_power() else "\nSome targets were missed.")
