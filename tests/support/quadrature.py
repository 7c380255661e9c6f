"""Regression posteriors in float64 from SciPy's densities, by quasi-Monte Carlo quadrature."""

import numpy as np
from scipy import special, stats

import jaxrobust

PROBS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])


def t_prior(df, k=0):
    """Jeffreys' prior as published, continued by its leading term where that cancels."""
    trigamma = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
    bracket = np.where(df < 2000, trigamma - 2 * (df + 3) / (df * (df + 1) ** 2), 6 / df**4)
    return np.log(df / (df + 3) * bracket) / 2 + k / 2 * np.log((df + 1) / (df + 3))


def ep_prior(p, name, k=0):
    a = (1 + 1 / p) * special.polygamma(1, 1 + 1 / p)
    if name == "reference":
        return np.log(a) / 2 - 1.5 * np.log(p)
    rule = k / 2 * (special.gammaln(1 / p) + special.gammaln(2 - 1 / p))
    return np.log(a - 1) / 2 - np.log(p) + rule * (name == "jeffreys-rule")


def log_likelihood(family, r, scale, shape):
    if isinstance(family, jaxrobust.Normal):
        return stats.norm.logpdf(r, scale=scale)
    if isinstance(family, jaxrobust.ExponentialPower):
        return stats.gennorm.logpdf(r, shape, scale=scale * shape ** (1 / shape))
    if family.rounding is None:
        return stats.t.logpdf(r, shape, scale=scale)
    ends = [special.stdtr(shape, (side * family.rounding / 2 - abs(r)) / scale) for side in (1, -1)]
    return np.log(ends[0] - ends[1])


def table(posterior):
    """The draws as ``(chain, draw, quantity)``: coef, scale_slope, scale, then df or power."""
    chains = posterior.by_chain()
    names = [name for name in ("coef", "scale_slope", "scale", "df", "power") if name in chains]
    return np.concatenate([np.atleast_3d(chains[name]) for name in names], axis=2).astype(float)


def assert_quantiles(chains, quantiles, slack=0.002):
    """The share of draws below each quantile is within four Monte Carlo errors of its level."""
    assert np.isfinite(chains).all()
    ess = np.minimum(jaxrobust.ess_bulk(chains), jaxrobust.ess_tail(chains))[:, None]
    shares = (chains[..., None] < np.asarray(quantiles)).mean(axis=(0, 1))
    np.testing.assert_array_less(
        abs(shares - PROBS), 4 * np.sqrt(PROBS * (1 - PROBS) / ess) + slack
    )


def censored_log_likelihood(family, y, fitted, scale, shape, lower, upper):
    half = (getattr(family, "rounding", None) or 0) / 2
    logs = log_likelihood(family, y - fitted, scale, shape)
    for rows, margins in (y <= lower, lower - fitted), (y >= upper, fitted - upper):
        z = ((margins + half) / scale)[:, rows]
        normal = isinstance(family, jaxrobust.Normal)
        logs[:, rows] = special.log_ndtr(z) if normal else np.log(special.stdtr(shape, z))
    return logs


def assert_right(
    posterior,
    family,
    x,
    y,
    z=None,
    bounds=(1, np.inf),
    log_prior=None,
    size=17,
    censored=(-np.inf, np.inf),
    log_coef_prior=lambda *coef: 0,
):
    """Compare with quadrature. The draws only say where to put the ``2 ** size`` nodes."""
    chains, (least, most) = table(posterior), bounds
    x = np.ones((len(y), 1)) if x is None else np.c_[np.ones(len(y)), x]
    z = np.zeros((len(y), 0)) if z is None else z - z.mean(axis=0)
    k, q, draws = x.shape[1], z.shape[1], chains.reshape(-1, chains.shape[2]).copy()
    free = draws.shape[1] > k + q + 1
    draws[:, k + q :] = np.log(np.maximum(draws[:, k + q :] - [0, least][: 1 + free], 1e-9))
    cube = stats.qmc.Sobol(draws.shape[1], seed=0).random_base2(size)
    spread = np.linalg.cholesky(np.corrcoef(draws.T)) * draws.std(axis=0)[:, None]
    standard = stats.t.ppf(cube, 3)
    nodes = draws.mean(axis=0) + standard @ spread.T
    logs = -stats.t.logpdf(standard, 3).sum(axis=1)
    logs -= ((nodes[:, k : k + q] * z.std(axis=0)[None]) ** 2).sum(axis=1) / 2
    with np.errstate(all="ignore"):
        nodes[:, k + q :] = np.exp(nodes[:, k + q :]) + [0, least][: 1 + free]
        scale = nodes[:, k + q]
        shape = nodes[:, -1] if free else np.full_like(scale, getattr(family, family.shape_name, 0))
        rule = isinstance(family.prior, str) and family.prior == "jeffreys-rule"
        ep = isinstance(family, jaxrobust.ExponentialPower)
        if free:
            logs += np.where(shape <= most, np.log(shape - least), -np.inf)
            if log_prior:
                logs += log_prior(shape)
            else:
                logs += ep_prior(shape, family.prior, k) if ep else t_prior(shape, k * rule)
        if rule:
            zzw = shape ** (1 / shape) * special.gamma(1 + 1 / shape) if ep else 1
            logs -= k * np.log(scale * zzw)
        scales = scale[:, None] * np.exp(nodes[:, k : k + q] @ z.T)
        rows = np.asarray(y), nodes[:, :k] @ x.T, scales, shape[:, None], *censored
        logs += censored_log_likelihood(family, *rows).sum(axis=1) + log_coef_prior(*nodes.T[:k])
    weights = special.softmax(np.nan_to_num(logs, nan=-np.inf, posinf=-np.inf))
    assert 1 / (weights**2).sum() > 4000
    quantiles = [np.quantile(a, PROBS, weights=weights, method="inverted_cdf") for a in nodes.T]
    assert_quantiles(
        chains, quantiles, 0.002 + np.sqrt(4 * PROBS * (1 - PROBS) * (weights**2).sum())
    )
