"""Hard problems with known outcomes, for the tests and for `hard.py`.

A sound problem carries its exact estimate and errors, from a closed form or an independent
solver. An unsound one carries the status that names it and, where one exists, its best value.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import optimize
from scipy import special as sp
from scipy import stats as st

import estimax as ex
from estimax import Status


class Problem(NamedTuple):
    name: str
    model: ex.Model
    data: Any
    status: Status = Status.OK
    estimate: Any = None
    errors: Any = None
    best: float | None = None  # the highest log-likelihood
    init: dict | None = None


def _logit(p, d):
    eta = d.X @ p.b
    return d.y * jax.nn.log_sigmoid(eta) + (1 - d.y) * jax.nn.log_sigmoid(-eta)


def _regression(density, size, **others):
    return ex.Model(density, {"b": ex.Real(shape=size), **others})


def _linear(size):
    return _regression(lambda p, d: stats.norm.logpdf(d.y, d.X @ p.b, p.s), size, s=ex.Positive())


def _normal_density(p, y):
    return stats.norm.logpdf(y, p.mu, p.s)


LOCATION_SCALE = {"mu": ex.Real(), "s": ex.Positive()}
NORMAL = ex.Model(_normal_density, LOCATION_SCALE)
GAMMA = ex.Model(
    lambda p, y: stats.gamma.logpdf(y, p.a, scale=p.s), {"a": ex.Positive(), "s": ex.Positive()}
)
STUDENT = ex.Model(
    lambda p, y: stats.t.logpdf(y, p.df, p.mu, p.s), {"df": ex.Positive(init=5), **LOCATION_SCALE}
)
LOGIT, LINEAR = _regression(_logit, 2), _linear(4)
N = 60


def _normal(name, y, model=NORMAL, **rest):
    s = np.std(y - y[0])
    errors = [s / np.sqrt(len(y)), s / np.sqrt(2 * len(y))]
    return Problem(name, model, y, estimate=[y[0] + np.mean(y - y[0]), s], errors=errors, **rest)


def _least_squares(name, centred, to_raw, raw, y):
    """Solved on well-conditioned columns, then carried over exactly."""
    b = np.linalg.lstsq(centred, y)[0]
    s = np.std(y - centred @ b)
    cov = s**2 * to_raw @ np.linalg.inv(centred.T @ centred) @ to_raw.T
    errors = [*np.sqrt(np.diag(cov)), s / np.sqrt(2 * len(y))]
    return Problem(name, LINEAR, {"X": raw, "y": y}, estimate=[*to_raw @ b, s], errors=errors)


def _logistic(name, x, y, unit=1.0, **rest):
    design, b = np.c_[np.ones(len(x)), x], np.zeros(2)
    for _ in range(100):
        mean = sp.expit(design @ b)
        information = design.T * mean * (1 - mean) @ design
        b += np.linalg.solve(information, design.T @ (y - mean))
    errors, units = np.sqrt(np.diag(np.linalg.inv(information))), np.array([1, unit])
    data = {"X": design * units, "y": y * 1.0}
    return Problem(name, LOGIT, data, estimate=b / units, errors=errors / units, **rest)


def _gamma(name, y):
    gap = np.log(y.mean()) - np.log(y).mean()
    a = optimize.brentq(lambda a: np.log(a) - sp.digamma(a) - gap, 1e-4, 1e9, xtol=1e-14)
    s = y.mean() / a
    information = len(y) * np.array([[sp.polygamma(1, a), 1], [1, a]])
    errors = np.sqrt(np.diag(np.linalg.inv(information))) * [1, s]
    return Problem(name, GAMMA, y, estimate=[a, s], errors=errors)


def _check_loss(design, y, level):
    """The least quantile loss, as a linear programme."""
    n, size = design.shape
    costs = np.r_[np.zeros(size), np.full(n, level), np.full(n, 1 - level)]
    bounds = [(None, None)] * size + [(0, None)] * (2 * n)
    return optimize.linprog(
        costs, A_eq=np.c_[design, np.eye(n), -np.eye(n)], b_eq=y, bounds=bounds
    ).fun


def _lasso_best(design, y, penalty):
    b = np.zeros(design.shape[1])
    for _ in range(2000):
        for j, column in enumerate(design.T):
            pull = column @ (y - design @ b) + b[j] * (column @ column)
            b[j] = np.sign(pull) * max(abs(pull) - penalty, 0) / (column @ column)
    return -0.5 * np.sum((y - design @ b) ** 2) - penalty * np.abs(b).sum()


def sound(rng):
    z, x, w = rng.normal(size=(3, N))
    for unit in (1e-12, 1e-6, 1e6, 1e12):
        yield _normal(f"normal in units of {unit:g}", unit * (3 + z))
    yield _normal("mean a billion times the spread", 1e9 + z)
    yield _normal("start 1000 times too high", 3 + z, init={"mu": 3000, "s": 1000})
    yield _normal("start 1000 times too low", 3 + z, init={"mu": 0.003, "s": 0.001})
    yield _normal("start on a bound", 3 + z, init={"s": 0})
    yield _normal("two observations", z[:2])
    shifted = ex.Model(lambda p, y: _normal_density(p, y) + 1e12, LOCATION_SCALE)
    yield _normal("huge constant", 3 + z, shifted)
    unconstrained = ex.Model(
        lambda p, y: -jnp.log(p.s) - 0.5 * ((y - p.mu) / p.s) ** 2,
        {"mu": ex.Real(), "s": ex.Real(init=1)},
    )
    yield _normal("NaN beside the optimum", 1e-3 * z, unconstrained)
    squared = ex.Model(lambda p, y: stats.norm.logpdf(y, p.r**2), {"r": ex.Real()})
    root = np.sqrt(np.mean(4 + z))
    yield Problem(
        "zero gradient at the start", squared, 4 + z, best=st.norm.logpdf(4 + z, root**2).sum()
    )

    y = 1 + 2 * x - w + z
    columns = np.c_[np.ones(N), np.round(x * 1000), w, x * w]
    lift = np.eye(4)
    lift[0, 1] = 1e12
    yield _least_squares("timestamp covariate", columns, np.linalg.inv(lift), columns @ lift, y)
    lift = np.eye(4)
    lift[1, 2], lift[2, 2] = 1, 2.0**-27
    columns = np.round(np.c_[np.ones(N), x, w, x * w] * 1024) / 1024
    yield _least_squares("nearly collinear", columns, np.linalg.inv(lift), columns @ lift, y)
    year = np.arange(N) - 30.0
    lift = np.array([[sp.comb(k, j) * 1990.0 ** (k - j) for k in range(4)] for j in range(4)])
    back = np.array([[sp.comb(k, j) * (-1990.0) ** (k - j) for k in range(4)] for j in range(4)])
    powers = np.vander(year, 4, increasing=True)
    yield _least_squares("cubic in the year", powers, back, powers @ lift, z + year**3 / 1e4)

    event = rng.random(N) < sp.expit(x)
    for unit in (1e-9, 1e9):
        yield _logistic(f"logistic in units of {unit:g}", x, event, unit)
    yield _logistic("logistic from 1000", x, event, init={"b": 1000})
    many = rng.normal(size=20_000)
    yield _logistic("rare events", many, np.arange(20_000) < 3)
    for shape in (0.02, 1e5):
        yield _gamma(f"gamma of shape {shape:g}", rng.gamma(shape, 2, N))
    yield _gamma("gamma in units of 1e12", rng.gamma(3, 1e12, N))
    wild = np.r_[z[3:], 1e6, -1e8, 1e9]
    best = optimize.minimize(
        lambda v: -st.t.logpdf(wild, np.exp(v[0]), v[1], np.exp(v[2])).sum(),
        [0, 0, 0],
        method="Nelder-Mead",
        options={"xatol": 1e-9, "fatol": 1e-12},
    )
    yield Problem("heavy outliers", STUDENT, wild, best=-best.fun)
    counts = rng.poisson(1e9, N) * 1.0
    poisson = ex.Model(lambda p, y: stats.poisson.logpmf(y, p.rate), {"rate": ex.Positive()})
    mean = counts.mean()
    yield Problem(
        "counts of a billion", poisson, counts, estimate=[mean], errors=[np.sqrt(mean / N)]
    )


def unsound(rng):
    z, x, w = rng.normal(size=(3, N))
    ones = np.ones(N)
    endless, flat = Status.NO_FINITE_OPTIMUM, Status.NOT_IDENTIFIED
    yield Problem("separation", LOGIT, {"X": np.c_[ones, x], "y": 1.0 * (x > 0.3)}, endless)
    dose = np.repeat([2010.0, 2011, 2012], N // 3)
    data = {"X": np.c_[ones, dose], "y": 1.0 * (dose + 0.1 * z > 2011)}
    yield Problem("uncentred quasi-separation", LOGIT, data, endless)
    yield Problem("no events", LOGIT, {"X": np.c_[ones, x], "y": 0 * x}, endless)
    yield Problem("constant data", NORMAL, 3.7 * ones, endless)
    yield Problem("constant gamma data", GAMMA, 3.7 * ones, endless)
    design = np.c_[ones, x, w, x * w]
    yield Problem("exact fit", LINEAR, {"X": design, "y": design @ [0.3, 1.7, 2.9, 1]}, endless)
    yield Problem("Student t on light tails", STUDENT, rng.random(N), endless)

    yield Problem("dummy trap", LINEAR, {"X": np.c_[ones, x > 0, x <= 0, w], "y": z}, flat)
    yield Problem(
        "column is a sum", LINEAR, {"X": np.c_[ones, x, w, 0.1 * x + 3 * w], "y": z}, flat
    )
    yield Problem("column of zeros", LINEAR, {"X": np.c_[ones, x, w, 0 * x], "y": z}, flat)
    product = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, p.a * p.b * d.x + p.c),
        {"a": ex.Real(init=1), "b": ex.Positive(), "c": ex.Real()},
    )
    yield Problem("only a product", product, {"x": x, "y": 3 * x + z}, flat)
    variances = ex.Model(
        lambda p, y: stats.norm.logpdf(y, 0, jnp.sqrt(p.u + p.v)),
        {"u": ex.Positive(), "v": ex.Positive(init=2)},
    )
    yield Problem("only a sum of variances", variances, 3 * z, flat)

    bound = Status.AT_BOUNDARY
    coin = ex.Model(
        lambda p, y: y * jnp.log(p.q) + (1 - y) * jnp.log1p(-p.q), {"q": ex.Interval(0, 1)}
    )
    yield Problem("all heads", coin, ones, bound, estimate=[1], best=0)
    extra = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.mu, jnp.sqrt(1 + p.tau**2)),
        {"mu": ex.Real(), "tau": ex.Positive()},
    )
    errors = [N**-0.5, np.nan]
    yield Problem(
        "no extra variance", extra, z / 2, bound, estimate=[z.mean() / 2, 0], errors=errors
    )
    die = ex.Model(lambda p, y: jnp.log(p.q[y]), {"q": ex.Simplex(4)})
    share = np.array([0.2, 0, 0.3, 0.5])
    errors = np.where(share > 0, np.sqrt(share * (1 - share) / 10), np.nan)
    yield Problem("empty category", die, np.repeat([0, 2, 3], [2, 3, 5]), bound, share, errors)

    kink = Status.NOT_SMOOTH
    laplace = ex.Model(lambda p, y: stats.laplace.logpdf(y, p.mu, p.s), LOCATION_SCALE)
    for name, y in {"odd": z[1:], "even": z, "1e9": 1e9 * z[1:]}.items():
        best = st.laplace.logpdf(y, *st.laplace.fit(y)).sum()
        yield Problem(f"Laplace, {name}", laplace, y, kink, best=best)
    design = np.c_[ones, 50 + 10 * x, w, x * w]
    data = {"X": design, "y": design @ [1, 2, 3, 4] + z}
    errors = _regression(lambda p, d: stats.laplace.logpdf(d.y, d.X @ p.b, p.s), 4, s=ex.Positive())
    best = -N * (1 + np.log(4 * _check_loss(design, data["y"], 0.5) / N))
    yield Problem("Laplace regression", errors, data, kink, best=best)
    quantile = _regression(lambda p, d: -(u := d.y - d.X @ p.b) * (0.9 - (u < 0)), 4)
    yield Problem(
        "quantile regression", quantile, data, kink, best=-_check_loss(design, data["y"], 0.9)
    )
    design = rng.normal(size=(N, 30))
    y = design[:, :3] @ [2, -1, 0.5] + z
    lasso = _regression(
        lambda p, d: -0.5 * (d.y - d.X @ p.b) ** 2 - 10 / N * jnp.abs(p.b).sum(), 30
    )
    yield Problem("lasso", lasso, {"X": design, "y": y}, kink, best=_lasso_best(design, y, 10))
    y = 5 + rng.exponential(2, N)
    shifted = ex.Model(lambda p, y: stats.expon.logpdf(y, p.mu, p.s), LOCATION_SCALE)
    yield Problem(
        "shifted exponential", shifted, y, kink, best=-N * (1 + np.log(y.mean() - y.min()))
    )
    uniform = ex.Model(lambda p, y: stats.uniform.logpdf(y, p.mu, p.s), LOCATION_SCALE)
    yield Problem("uniform, both ends", uniform, y, kink, best=-N * np.log(np.ptp(y)))

    stuck = Status.NOT_CONVERGED
    step = ex.Model(lambda p, d: stats.norm.logpdf(d.y, 3 * (d.x > p.cut)), {"cut": ex.Real()})
    yield Problem("change point", step, {"x": x, "y": 3 * (x > 0.4) + z}, stuck)
    bump = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, jnp.exp(-((d.x - p.at) ** 2))),
        {"at": ex.Real(init=1e5)},
    )
    data = {"x": 7e4 + x, "y": np.exp(-(x**2))}
    yield Problem("plateau far from the data", bump, data, best=N * st.norm.logpdf(0))


def problems(seed=0):
    rng = np.random.default_rng(seed)
    return [*sound(rng), *unsound(rng)]


def is_right(problem, estimate, errors, log_likelihood, loose=False):
    """The estimate within a thousandth of its error, errors to 0.1%, and the value to 1e-6.

    If `loose`: a twentieth, 5% and 1e-3.
    """
    share, gap = (0.05, 1e-3) if loose else (1e-3, 1e-6)
    right = problem.best is None or abs(log_likelihood - problem.best) < gap
    if problem.estimate is not None:
        unit = 1e-6 if problem.errors is None else np.nan_to_num(problem.errors, nan=1e-6)
        right &= np.all(np.abs(np.asarray(estimate) - problem.estimate) < share * unit)
    if problem.errors is not None:
        right &= np.allclose(errors, problem.errors, rtol=share, atol=0, equal_nan=True)
    return bool(right)
