"""The stand-ins for random samplers draw from the distributions that SciPy describes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from support import close

import estimax as ex
from estimax import families as fam

N = 200_003  # not a whole number of blocks
NUMPYRO_BINOMIAL = ex.Model(
    lambda p, y: dist.Binomial(p.n, p.q),
    {"n": ex.Positive(), "q": ex.Interval(0, 1)},
    observed=True,
)
CASES = [
    (fam.normal(), {"loc": 1.0, "scale": 2.0}, stats.norm(1, 2)),
    (fam.student_t(), {"loc": 0.0, "scale": 1.0, "df": 1.5}, stats.t(1.5)),
    *((fam.gamma(), {"shape": a, "scale": 2.0}, stats.gamma(a, 0, 2)) for a in (0.03, 0.9, 1, 1e6)),
    *((fam.beta(), {"a": a, "b": 3.0}, stats.beta(a, 3)) for a in (0.2, 40)),
    *((fam.poisson(), {"rate": r}, stats.poisson(r)) for r in (0, 0.3, 7, 29.9, 30, 99, 400)),
    *(
        (NUMPYRO_BINOMIAL, {"n": n, "q": q}, stats.binom(n, q))
        for n, q in [(1, 0.5), (12, 0), (12, 1), (59, 0.5), (60, 0.5), (900, 0.9), (10**9, 4e-8)]
    ),
    (fam.poisson(), {"rate": 2.0**46}, stats.norm(2.0**46, 2.0**23)),  # its skew is 1e-7
    (fam.binomial(200), {"probability": 0.3}, stats.binom(200, 0.3)),
    (fam.negative_binomial(), {"mean": 40.0, "dispersion": 2.0}, stats.nbinom(0.5, 1 / 81)),
    *(
        (
            fam.truncated(fam.normal(), 0.0, 3.0),
            {"loc": m, "scale": 1.0},
            stats.truncnorm(-m, 3 - m, m),
        )
        for m in (1.0, -3.0, -12.0)
    ),
]


def is_drawn_from(drawn, truth):
    values = np.unique(np.r_[drawn - (drawn.dtype.kind == "i"), drawn])  # both sides of each step
    shares = np.searchsorted(np.sort(drawn), values, side="right") / len(drawn)
    return np.abs(shares - truth.cdf(values)).max() < 1.95 / np.sqrt(len(drawn))  # at 0.1%


@pytest.mark.slow
@pytest.mark.parametrize(("model", "params", "truth"), CASES)
def test_distribution(model, params, truth):
    drawn = ex.simulate(model, params, n=N)
    assert is_drawn_from(drawn, truth)
    if drawn.std():
        ranks = stats.rankdata(drawn)
        assert max(abs(np.corrcoef(ranks[k:], ranks[:-k])[0, 1]) for k in (1, 64)) < 4 / np.sqrt(N)


def test_each_row_has_its_own_rate():
    rates = np.array([0.5, 800.0, 12.0])
    model = ex.Model(lambda p, d: dist.Poisson(p.a * d.x), {"a": ex.Positive()}, observed="y")
    drawn = ex.simulate(model, {"a": 1.0}, {"x": np.tile(rates, 50)}, replications=400)["y"]
    for column, rate in zip(drawn.reshape(-1, 3).T, rates, strict=True):
        assert is_drawn_from(column, stats.poisson(rate))


def test_gamma_draws_move_with_their_shape_at_a_fixed_quantile():
    def draw(a):
        return ex.simulate(fam.gamma(), {"shape": a, "scale": 1.0}, n=5)

    drawn, slope = jax.jvp(draw, (2.0,), (1.0,))
    above, below = (special.gammaincinv(2 + h, special.gammainc(2, drawn)) for h in (1e-5, -1e-5))
    close(slope, (above - below) / 2e-5)


def test_a_users_function_is_not_taken_for_the_librarys():
    @jax.jit
    def logaddexp(a, b):
        return jnp.log(jnp.exp(5 * a) + jnp.exp(5 * b)) / 5

    model = ex.Model(lambda p, y: -((y - logaddexp(p.a, 0.0)) ** 2) / 2, {"a": ex.Real()})
    close(ex.mle(model, [0.2, 0.4]).params.a, np.log(np.expm1(1.5)) / 5)


@pytest.mark.parametrize(
    "build",
    [
        lambda q, n: dist.Binomial(n, q),
        lambda q, n: dist.BetaBinomial(5 * q, 5 - 5 * q, n),
        lambda q, n: dist.ZeroInflatedDistribution(dist.Binomial(n, 2 * q), gate=0.5),
    ],
)
def test_trials_may_be_a_column(build):
    model = ex.Model(lambda p, d: build(p.q, d.n), {"q": ex.Interval(0, 1)}, observed="y")
    drawn = ex.simulate(model, {"q": 0.3}, {"n": [5, 200]}, replications=20_000)["y"]
    close(drawn.mean(axis=0), [1.5, 60], 0.03)


def test_frequency_weights_count_as_repeated_rows():
    model = ex.Model(lambda p, d: dist.Poisson(p.a * d.x), {"a": ex.Positive()}, observed="y")
    data = {"x": [1.0, 2.0, 3.0], "y": [1, 9, 4]}
    fit = ex.mle(model, data, frequency_weights=[2, 0, 3])
    close(ex.simulate(fit)["x"], [1, 1, 3, 3, 3])
    close(ex.simulate(fit, n=7)["x"], [1, 1, 3, 3, 3, 1, 1])
    with pytest.raises(ex.DataError, match="whole number"):
        ex.simulate(ex.mle(model, data, frequency_weights=[0.5, 1, 1]))


@pytest.mark.parametrize(
    ("model", "params", "truth"),
    [case for case in CASES if case[2].mean() < 1000 or case[0] is fam.gamma()],
)
def test_prediction_intervals_are_exact(model, params, truth):
    found = ex.predict(model, params=params, n=2, level=0.9, draws=2).interval
    close(np.transpose(found), [truth.ppf([0.05, 0.95])] * 2, 1e-8)


def test_prediction_intervals_of_large_counts_come_from_draws():
    found = ex.predict(fam.poisson(), params={"rate": 1e6}, n=2).interval
    close(np.transpose(found), [stats.poisson(1e6).interval(0.95)] * 2, atol=200)


def test_prediction_intervals_of_counts_are_counts():
    found = ex.predict(fam.truncated(fam.poisson(), low=0.5), params={"rate": 3.0}, n=1).interval
    close(np.ravel(found), [1, 7])


def test_second_derivatives_pass_through_gamma_draws():
    def mean_square(a):  # which is a * (a + 1)
        return jnp.mean(ex.simulate(fam.gamma(), {"shape": a, "scale": 1.0}, n=20_000) ** 2)

    close(jax.hessian(mean_square)(3.0), 2, 0.02)
