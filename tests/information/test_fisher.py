import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from jax.scipy import stats
from support import GAMMA, LINE, NORMAL, close, compilations, flagged, reals

import estimax as ex

CAUCHY = ex.Model(lambda p, y: stats.cauchy.logpdf(y, p.m), reals("m"), support=(-np.inf, np.inf))
SHAPED = GAMMA.replace(support=(0, np.inf))
TRUTH = {"a": 1.0, "b": 2.0, "s": 0.5}


def family(make, **kinds):
    return ex.Model(lambda p, y: make(p), kinds, observed=True)


def gamma_information(a, scale):
    return np.array([[scipy.special.polygamma(1, a), 1 / scale], [1 / scale, a / scale**2]])


def test_bernoulli_information_is_one_over_the_variance():
    coin = family(lambda p: dist.Bernoulli(p.theta), theta=ex.Interval(0, 1))
    for theta in (0.01, 0.3, 0.5):
        found = ex.fisher_information(coin, {"theta": theta})
        close(found.matrix, [[1 / (theta * (1 - theta))]], 1e-12)
    close(ex.cramer_rao(coin, {"theta": 0.3}, n=10).cov, [[0.021]], 1e-12)
    logit = family(lambda p: dist.Bernoulli(logits=p.b), b=ex.Real())
    close(ex.fisher_information(logit, {"b": 0.0}, [0, 1, 1, 1], kind="observed").matrix, [[1]])


def test_the_three_kinds_differ():
    y, at = [-1.9, -0.6, 0.1, 0.5, 1.3, 4.2], {"m": 0.22002763}
    expected = {"observed": 0.54818038, "expected": 0.57735027, "score": 0.56793558}
    for kind, error in expected.items():
        close(ex.cramer_rao(CAUCHY, at, y, kind=kind).stderr.m, error, 1e-7)


def test_quadrature_holds_in_any_units_and_at_a_pole():
    for a, scale in [(3.0, 2.0), (0.2, 1e-9), (5e3, 1e7)]:
        found = ex.fisher_information(SHAPED, {"a": a, "scale": scale}, n=7)
        close(found.matrix, 7 * gamma_information(a, scale), 1e-8)
    close(ex.fisher_information(CAUCHY, {"m": 1e6}).matrix, [[0.5]], 1e-8)
    assert "quadrature" in str(found)


def test_a_kink_has_an_expected_information():
    kinds = {"m": ex.Real(), "b": ex.Positive()}
    laplace = ex.Model(
        lambda p, y: stats.laplace.logpdf(y, p.m, p.b), kinds, support=CAUCHY.support
    )
    close(ex.fisher_information(laplace, {"m": 3.0, "b": 2.0}).matrix, np.eye(2) / 4, atol=1e-8)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda v: dist.Gamma(v[0], v[1]), lambda v: scipy.stats.gamma(v[0], scale=1 / v[1])),
        (lambda v: dist.Weibull(v[1], v[0]), lambda v: scipy.stats.weibull_min(v[0], 0, v[1])),
        (lambda v: dist.StudentT(*v), lambda v: scipy.stats.t(*v)),
        (lambda v: dist.Logistic(v[0], v[1]), lambda v: scipy.stats.logistic(v[0], v[1])),
        (lambda v: dist.Cauchy(v[0], v[1]), lambda v: scipy.stats.cauchy(v[0], v[1])),
    ],
)
def test_closed_forms_match_integrals_of_scipy_densities(ours, theirs):
    v = np.array([3.0, 0.7, 1.6])
    y, weights = scipy.special.roots_legendre(200)
    # Bunching the quantiles towards the ends tames the scores there.
    bunched = scipy.stats.beta(3, 3)
    weights, y = weights / 2 * bunched.pdf((y + 1) / 2), theirs(v).ppf(bunched.cdf((y + 1) / 2))
    scores = np.array([theirs(v + h).logpdf(y) - theirs(v - h).logpdf(y) for h in 1e-5 * np.eye(3)])
    found = ex.fisher_information(family(lambda p: ours(p.v), v=ex.Positive(shape=3)), {"v": v})
    close(found.matrix, scores * weights @ scores.T / 4e-10, 1e-6, 1e-8)
    assert found.method == "closed form"


def test_counts_are_summed():
    model = family(lambda p: dist.ZeroInflatedPoisson(0.25, p.mu), mu=ex.Positive())
    for mu in (0.1, 30.0):
        none = 0.75 * np.exp(-mu)
        found = ex.fisher_information(model, {"mu": mu})
        close(found.matrix, [[0.75 / mu - none + none**2 / (0.25 + none)]], 1e-8)
        assert found.method == "sum"


def test_constrained_parameters_have_a_bound_for_every_entry():
    w = np.array([0.2, 0.3, 0.5])
    found = ex.cramer_rao(family(lambda p: dist.Categorical(p.w), w=ex.Simplex(3)), {"w": w}, n=10)
    close(found.cov, (np.diag(w) - np.outer(w, w)) / 10)
    assert found.information.names == ["w[0]", "w[1]"]
    cov = np.array([[2.0, 0.6], [0.6, 1.0]])
    model = family(
        lambda p: dist.MultivariateNormal(p.m, p.S), m=ex.Real(shape=2), S=ex.Covariance(2)
    )
    found = ex.cramer_rao(model, {"m": [0, 1], "S": cov}, n=2)
    close(found.stderr.m**2, np.diag(cov) / 2)
    close(found.stderr.S**2, (cov**2 + np.outer(np.diag(cov), np.diag(cov))) / 2)


def test_monte_carlo_states_its_error():
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.mu, p.s),
        NORMAL.params,
        simulate=lambda key, p, y: p.mu + p.s * jax.random.normal(key, y.shape),
    )
    found = ex.fisher_information(model, {"mu": 1.0, "s": 2.0}, n=20)
    assert found.method == "Monte Carlo"
    assert np.all(np.abs(found.matrix - np.diag([5, 10])) < 4 * found.error)
    assert np.all(found.error < 0.1)


def test_nuisance_parameters_functions_and_designs():
    x = np.array([0.0, 1, 2, 5])
    design = np.column_stack([np.ones(4), x])
    cov = 0.25 * np.linalg.inv(design.T @ design)
    close(ex.cramer_rao(LINE, TRUTH, {"x": x}).cov[:2, :2], cov)
    close(ex.cramer_rao(LINE, TRUTH, {"x": x}, n=400, of="b").stderr, np.sqrt(cov[1, 1]) / 10)
    held = ex.cramer_rao(LINE, TRUTH, {"x": x}, fixed=["a"])
    close([held.stderr.a, held.stderr.b], [0, 0.5 / np.sqrt(30)])
    for number, at in enumerate((3.0, 7.0)):
        with compilations() as seen:
            found = ex.cramer_rao(LINE, TRUTH, {"x": x}, of=lambda p, at=at: p.a + p.b * at)
        close(found.stderr**2, [1, at] @ cov @ [1, at])
        assert not (number and seen)


def test_n_counts_rows_that_differ_by_their_position():
    trend = ex.Model(lambda p, y: dist.Normal(p.b * jnp.arange(len(y))), reals("b"), observed=True)
    close(ex.fisher_information(trend, {"b": 1.0}, n=4).matrix, [[14]])


def test_the_bound_is_differentiable_in_the_design():
    def variance(x):
        return ex.cramer_rao(LINE, TRUTH, {"x": x}, of="b").cov[0, 0]

    def exact(x):
        return 0.25 / jnp.sum((x - x.mean()) ** 2)

    xs = np.array([[0.0, 1, 2, 5], [1, 1, 3, 4]])
    close(*(jax.jit(jax.vmap(jax.grad(f)))(xs) for f in (variance, exact)), atol=1e-12)


def test_a_batch_has_a_bound_for_each_member():
    rng = np.random.default_rng(0)
    fits = ex.mle(NORMAL, [rng.normal(size=n) for n in (9, 12, 14)], batch=True)
    close(ex.cramer_rao(fits).stderr.mu, fits.params.s / np.sqrt([9, 12, 14]))
    assert ex.cramer_rao(fits).to_frame().shape == (3, 4)


@pytest.mark.slow
def test_a_moving_support_has_no_bound():
    uniform = family(lambda p: dist.Uniform(0, p.theta), theta=ex.Positive())
    bare = ex.Model(
        lambda p, y: stats.uniform.logpdf(y, 0, p.theta), uniform.params, support=(0, np.inf)
    )
    for model, kind in [(uniform, "observed"), (bare, "expected")]:
        with pytest.warns(ex.FitWarning, match="support moves with theta.*no Cramér-Rao bound"):
            found = ex.cramer_rao(model, {"theta": 3.7}, [0.9, 3.6, 2.2], kind=kind)
        assert np.isnan(found.stderr.theta)
    y = [0.9, 3.7, 2.2, 1.4, 3.1]
    fit = flagged(ex.Status.NOT_SMOOTH, bare, y, init={"theta": 5})
    with pytest.warns(ex.FitWarning, match="no Cramér-Rao bound"):
        assert np.isnan(ex.cramer_rao(fit, kind="observed").stderr.theta)


def test_an_unnormalised_density_is_reported():
    model = ex.Model(lambda p, y: -p.rate * y, {"rate": ex.Positive()}, support=(0, np.inf))
    with pytest.warns(ex.FitWarning, match="integrates to 0.5,"):
        assert np.isnan(ex.fisher_information(model, {"rate": 2.0}).matrix).all()


def test_only_what_the_design_leaves_open_has_no_bound():
    with pytest.warns(ex.FitWarning, match="no Cramér-Rao bound for a, b"):
        found = ex.cramer_rao(LINE, TRUTH, {"x": np.full(4, 2.0)})
    close(found.errors, [np.nan, np.nan, 0.5 / np.sqrt(8)])
    close(
        ex.cramer_rao(LINE, TRUTH, {"x": np.full(4, 2.0)}, of=lambda p: p.a + 2 * p.b).stderr, 0.25
    )


def test_wrong_calls_name_the_remedy():
    at = {"a": 1.0, "scale": 1.0}
    for data in (None, [1.0, 2.0]):
        with pytest.raises(ex.ModelError, match=r'support=.*simulate=.*kind="observed"'):
            ex.fisher_information(GAMMA, at, data)
    with pytest.raises(ex.ModelError, match="missing for s"):
        ex.cramer_rao(NORMAL, {"mu": 0.0})
    with pytest.raises(ex.DataError, match="observed values"):
        ex.cramer_rao(LINE, TRUTH, {"x": [1.0, 2]}, kind="observed")
    with pytest.raises(ex.DataError, match="missing values in column 'x', row 1"):
        ex.cramer_rao(LINE, TRUTH, {"x": [1.0, np.nan, 2, 3]})
    centred = ex.Model(lambda p, y: dist.Normal(p.m * jnp.roll(y, 1)), reals("m"), observed=True)
    with pytest.raises(ex.ModelError, match="reads the observed values"):
        ex.simulate(centred, {"m": 0.5}, n=5)


def test_simulation_follows_the_model():
    y = ex.simulate(SHAPED, {"a": 0.7, "scale": 30.0}, n=20_000, seed=1)
    assert scipy.stats.kstest(y, scipy.stats.gamma(0.7, scale=30).cdf).pvalue > 0.01
    student = family(lambda p: dist.StudentT(p.df, 1.0, 2.0), df=ex.Positive())
    for df in (0.8, 4.0):
        y = ex.simulate(student, {"df": df}, n=20_000)
        assert scipy.stats.kstest(y, scipy.stats.t(df, 1, 2).cdf).pvalue > 0.01
    x = np.array([0.0, 1, 2, 5])
    many = ex.simulate(LINE, TRUTH, {"x": x}, replications=4000)
    close(many["y"].mean(axis=0), 1 + 2 * x, atol=4 * 0.5 / np.sqrt(4000))
    one = ex.simulate(LINE, TRUTH, {"x": x})
    close(one["y"], many["y"][0])
    close(ex.simulate(ex.mle(LINE, one), n=6)["x"], [0, 1, 2, 5, 0, 1])


def test_a_beta_with_its_mass_at_one_end():
    model = family(lambda p: dist.Beta(p.a, p.b), a=ex.Positive(), b=ex.Positive())
    expected = np.diag(scipy.special.polygamma(1, [2, 0.05])) - scipy.special.polygamma(1, 2.05)
    close(ex.fisher_information(model, {"a": 2, "b": 0.05}).matrix, expected, 1e-10)


def test_a_seed_may_be_traced():
    def draw(seed):
        return ex.simulate(NORMAL, {"mu": 0.0, "s": 1.0}, n=3, seed=seed)

    close(jax.vmap(draw)(jnp.arange(2)), [draw(0), draw(jax.random.key(1))], 1e-12)
