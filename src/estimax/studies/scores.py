"""How good an estimator is, from its errors in simulation; each score with its own error."""

import numpy as np
from scipy import special

MEASURES = (
    *("bias", "variance", "mse", "efficiency", "relative_efficiency", "within"),
    *("skewness", "kurtosis", "normal_distance", "coverage"),
)
type Score = tuple[float, float]  # a value and its Monte Carlo error


def score(
    errors: np.ndarray, rival: np.ndarray, bound: float, epsilon: float, covered: np.ndarray | None
) -> dict[str, Score]:
    """`errors` and `rival` are the estimates less the truth, with NaN for a failure."""
    both, valid = np.isfinite(errors + rival), np.isfinite(errors)
    if valid.sum() < 2:
        return dict.fromkeys(MEASURES, (np.nan, np.nan))
    e = errors[valid]
    bias, variance = _mean(e), _mean((e - e.mean()) ** 2)
    with np.errstate(all="ignore"):  # an estimator may be constant
        z = (e - bias[0]) / np.sqrt(variance[0])
        skew, fourth = np.mean(z**3), np.mean(z**4)
        efficiency = bound / variance[0]
        found = {
            "bias": bias,
            "variance": variance,
            "mse": _mean(e**2),
            "efficiency": (efficiency, efficiency * variance[1] / variance[0]),
            "relative_efficiency": _ratio(rival[both] ** 2, errors[both] ** 2),
            "within": _mean(np.abs(e) <= epsilon),
            # The errors of these two allow for the mean and the variance being estimated.
            "skewness": (skew, _mean(z**3 - 3 * z - 1.5 * skew * z**2)[1]),
            "kurtosis": (fourth - 3, _mean(z**4 - 4 * skew * z - 2 * fourth * z**2)[1]),
            "normal_distance": _distance_from_normal(z),
        }
    return found | {"coverage": (np.nan, np.nan) if covered is None else _mean(covered[valid])}


def _mean(values: np.ndarray) -> Score:
    return values.mean(), values.std(ddof=1) / np.sqrt(len(values))


def _ratio(above: np.ndarray, below: np.ndarray) -> Score:
    """Of two means over the same data sets, whose shared noise cancels."""
    if len(above) < 2:
        return np.nan, np.nan
    ratio = above.mean() / below.mean()
    return ratio, _mean(above - ratio * below)[1] / below.mean()


def _distance_from_normal(z: np.ndarray) -> Score:
    """Kolmogorov's: the largest gap between the two distribution functions."""
    normal, count = special.ndtr(np.sort(z)), len(z)
    gaps = np.abs((np.arange(count) + 0.5) / count - normal) + 0.5 / count
    at = normal[np.argmax(gaps)]
    return gaps.max(), np.sqrt(at * (1 - at) / count)
