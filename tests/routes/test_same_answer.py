"""Inputs on which a fast path could change the answer. Expected values are closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from scipy import optimize, special
from scipy import stats as st
from support import close, flagged, reals

import estimax as ex


def centred(**options):
    return ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, p.a + p.b * (d.x - d.x.mean())),
        reals("a", "b"),
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("independent", [None, True])
def test_an_earlier_call_does_not_decide_on_padding(independent):
    rng, group = np.random.default_rng(0), np.repeat([0, 1, 2], [20, 35, 70])
    data = {"g": group, "x": rng.normal(size=125), "y": rng.normal(size=125)}
    data["y"] += 3 * data["x"]
    model, means = centred(independent=independent), np.bincount(group, data["y"]) / [20, 35, 70]
    close(ex.mle(model, data, by="g", fixed={"b": 0}).params.a, means)
    close(ex.mle(model, data, by="g").params.a, means)


def test_an_earlier_call_does_not_decide_on_splitting():
    def terms(p, y):
        return stats.norm.logpdf(y, p.m + p.rho * jnp.concatenate([jnp.zeros(1), y[:-1]]))

    y = np.convolve(np.random.default_rng(0).normal(size=200_000), 0.6 ** np.arange(30))[:200_000]
    model = ex.Model(terms, reals("m", "rho"))
    close(ex.mle(model, y, fixed={"rho": 0}).params.m, y.mean())
    close(ex.mle(model, y).optimum.estimate, np.polyfit(np.r_[0, y[:-1]], y, 1)[::-1])


def test_a_declaration_does_not_change_the_likelihood():
    x = np.linspace(0, 10, 120_000)
    y = 1 + 2 * x + np.sin(np.arange(len(x)))
    fit = ex.mle(centred(independent=True), {"x": x, "y": y})
    close([fit.params.a, fit.params.b], [y.mean(), np.polyfit(x, y, 1)[0]])


@pytest.mark.slow
@pytest.mark.parametrize("length", [len, lambda x: x.shape[0], jnp.size])
def test_a_term_that_reads_the_length_is_not_padded(length):
    def terms(p, x):
        return jnp.log(p.N) + stats.norm.logpdf(x, p.mu, p.s) - p.N / length(x)

    kinds = {"N": ex.Positive(), "mu": ex.Real(init=jnp.mean), "s": ex.Positive()}
    sets = [np.random.default_rng(0).normal(1e7, 1, n) for n in (20, 35)]
    close(ex.mle(ex.Model(terms, kinds), sets, batch=True).params.N, [20, 35])


def test_a_function_is_not_replaced_by_its_name():
    x, y = np.arange(3.0), np.array([2.5, 3, 3.5])
    z = np.array([[0.0, 1, 2], [3, 1, 0], [-2, 0, 2]])

    def row(a, x, z, y):
        return stats.norm.logpdf(y, jnp.logaddexp(a + z, x).mean())

    model = ex.Model(lambda p, d: jax.vmap(row, (None, 0, 0, 0))(p.a, d.x, d.z, d.y), reals("a"))
    close(ex.mle(model, {"x": x, "z": z, "y": y}).params.a, 1.606388)


@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 3000])
def test_a_large_offset_does_not_cancel(n):
    t = 1.7e9 + np.arange(n)
    y = t + 0.25 + np.random.default_rng(0).normal(0, 1e-3, n)
    kinds = {"a": ex.Real(), "s": ex.Positive()}
    model = ex.Model(lambda p, d: stats.norm.logpdf(d.y, d.t + p.a, p.s), kinds)
    fit = ex.mle(model, {"t": t, "y": y})
    close(fit.params.a, (y - t).mean(), 0, np.spacing(1.7e9))
    close([fit.params.s, fit.stderr.a], (y - t).std() * np.array([1, n**-0.5]), 1e-5)


def test_large_counts_keep_their_test_statistic():
    y = np.random.default_rng(0).poisson(1e10, 3000)
    fit = ex.mle(ex.families.poisson(), y)
    null = y.mean() + 2 * np.sqrt(y.mean() / len(y))
    close(ex.lr_test(fit, {"rate": null}).statistic, 4, 0.01)


def test_an_impossible_branch_that_no_row_takes():
    def terms(p, y):
        return jnp.where(y == 0, jnp.log(p.z), jnp.log1p(-p.z) + jnp.log(p.r) - p.r * y)

    kinds, y = {"z": ex.Interval(0, 1), "r": ex.Positive()}, np.linspace(0.1, 3, 100)
    model = ex.Model(terms, kinds, priors={"r": dist.Gamma(2, 1)})
    posterior, exact = ex.sample(model, y, fixed={"z": 0}), st.gamma(102, 0, 1 / (1 + y.sum()))
    assert posterior.ok and posterior.divergences == 0
    close([posterior.mean.r, posterior.sd.r], [exact.mean(), exact.std()], 0, 0.1 * exact.std())


def test_references_keep_their_effects():
    def terms(p, y):
        offset = jax.new_ref(0.0)
        offset[...] += 2
        offset[...] += p.m
        return stats.norm.logpdf(y, offset[...])

    model, y = ex.Model(terms, reals("m")), np.arange(5.0)
    close(ex.mle(model, y).params.m, 0, atol=1e-9)
    close(ex.mle(model, np.stack([y, y + 1]), batch=True).params.m, [0, 1], atol=1e-9)


def test_prints_and_callbacks_run(capsys):
    seen = []

    def terms(p, y):
        jax.debug.print("m is {}", p.m)
        jax.debug.callback(seen.append, p.m)
        return stats.t.logpdf(y, 5, p.m)

    close(ex.mle(ex.Model(terms, reals("m")), [1.0, 2.0, 3.0]).params.m, 2)
    jax.effects_barrier()
    assert "m is" in capsys.readouterr().out
    close(seen[-1], 2, 0.2)


def test_a_kink_inside_a_loop():
    def terms(p, y):
        return jax.lax.map(lambda y: -((y - p.m) ** 2) / 2 - 3 * jax.nn.relu(-p.m), y)

    fit = flagged(ex.Status.NOT_SMOOTH, ex.Model(terms, reals("m")), [-1, -0.5, 0.2, -0.8])
    close(fit.params.m, 0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("independent", [None, False])  # in blocks, and whole
def test_single_precision_keeps_the_log_likelihood(independent):
    y = np.random.default_rng(0).standard_t(5, 4_000_000)
    fit = ex.mle(ex.families.student_t().replace(independent=independent), y, dtype="float32")
    close(
        fit.log_likelihood,
        st.t.logpdf(y, fit.params.df, fit.params.loc, fit.params.scale).sum(),
        0,
        0.01,
    )


def test_members_that_differ_in_effort():
    y = np.random.default_rng(0).gamma(np.geomspace(0.05, 1e4, 300)[:, None], 1, (300, 40))
    model = ex.Model(lambda p, y: stats.gamma.logpdf(y, p.a), {"a": ex.Positive()})
    solve = np.vectorize(lambda t: optimize.brentq(lambda a: special.digamma(a) - t, 1e-3, 1e5))
    close(ex.mle(model, y, batch=True).params.a, solve(np.log(y).mean(axis=1)))
