"""Neither the order of rows, columns or levels, nor their library, changes an answer."""

import functools

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import close, reals

import estimax as ex
from estimax import families

ROWS, SITES = 48, ["east", "north", "west"]
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": RNG.normal(size=ROWS),
        "site": np.resize(SITES, ROWS),
        "arm": RNG.choice(["control", "treated"], ROWS),
        "ward": np.repeat(list("abcdefgh"), 6),
        "count": RNG.integers(1, 4, ROWS),
    }
)
TABLE["y"] = TABLE.x + (TABLE.arm == "treated") + RNG.normal(size=ROWS)
TABLE["y"] += np.repeat(RNG.normal(size=8), 6)
NEW = TABLE.iloc[[5, 2, 11]].drop(columns="y")  # with one site only


def mean(p, d):
    return p.level[d.site] + p.effect * (d.arm == "treated") + p.b * (d.x - d.x.mean())


OWN = ex.Model(
    lambda p, d: dist.Normal(mean(p, d), 1.3),
    {"level": ex.Real(shape=3)} | reals("effect", "b"),
    priors=dict.fromkeys(["level", "effect", "b"], dist.Normal(0, 3)),
    observed="y",
)


def formula(data):
    return ex.mle(families.linear_regression("y ~ x + site + arm", data), data)


def mixed(data):
    model = families.linear_regression(["x"], data, groups="ward")
    return ex.mle(ex.marginalize(model, "effect"), data)


def both(fit):
    return fit.optimum.estimate, fit.errors


def predicted(fit, new):
    found = ex.predict(fit, new)
    return found.mean, found.stderr, *found.interval


QUICK = {
    "mle": lambda data, _: both(ex.mle(OWN, data)),
    "formula": lambda data, _: both(formula(data)),
    "weights": lambda data, _: both(ex.mle(OWN, data, frequency_weights="count")),
    "by": lambda data, _: both(ex.mle(families.normal(observed="y"), data, by=["site", "arm"])),
    "robust": lambda data, _: ex.robust(formula(data), cluster="ward").errors,
    "predict": lambda data, new: predicted(ex.mle(OWN, data), new) + predicted(formula(data), new),
    "simulate": lambda data, new: ex.simulate(ex.mle(OWN, data), data=new, seed=1)["y"],
    "compare": lambda data, _: ex.compare(formula(data), ex.mle(OWN, TABLE)).aic,
}
SLOW = {
    "map_estimate": lambda data, _: both(ex.map_estimate(OWN, data)),
    "interval": lambda data, _: ex.interval(ex.mle(OWN, data), "level"),
    "profile": lambda data, _: ex.profile(ex.mle(OWN, data), "b", values=[0, 1]).drop,
    "derive": lambda data, _: ex.derive(ex.mle(OWN, data), lambda p: p.level[2] - p.b).stderr,
    "bootstrap": lambda data, _: ex.bootstrap(formula(data), cluster="ward", replications=9).cov,
    "lr_test": lambda data, _: ex.lr_test(ex.mle(OWN, data), {"level[1]": 0}).p_value,
    "wald_test": lambda data, _: ex.wald_test(formula(data), {"beta[site[T.west]]": 0}).p_value,
    "score_test": lambda data, _: ex.score_test(ex.mle(OWN, data, fixed={"level[0]": 0})).p_value,
    "information": lambda data, _: ex.fisher_information(ex.mle(OWN, data)).matrix,
    "cramer_rao": lambda data, _: ex.cramer_rao(OWN, ex.mle(OWN, TABLE).params, data).errors,
    "kl_divergence": lambda data, _: ex.kl_divergence(formula(data), ex.mle(OWN, TABLE)).value,
    "laplace": lambda data, _: ex.laplace(OWN, data).samples.mean(axis=1),
    "evidence": lambda data, _: ex.evidence(ex.laplace(OWN, data), method="laplace").log_evidence,
    "grid": lambda data, _: (
        (
            ex.grid_posterior(OWN, data, {"b": [0, 1]}, fixed={"level": [0, 1, 2], "effect": 1})
        ).log_likelihood
    ),
    "moments": lambda data, _: ex.moments(families.normal(observed="y"), data).params.scale,
    "marginalize": lambda data, _: families.random_effects(mixed(data)).modes.effect,
}
LIBRARIES = {
    "pandas": lambda table: table,
    "pandas on Arrow": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "lists": lambda table: table.to_dict("list"),
    "arrays": lambda table: {name: table[name].to_numpy() for name in table},
    "series": lambda table: dict(table.items()),
}


@st.composite
def forms(draw, table, shuffled):
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    table = table.iloc[rng.permutation(len(table))] if shuffled else table
    table = table[rng.permutation(table.columns)]
    for name in draw(st.sets(st.sampled_from(["site", "arm", "ward"]))):
        table[name] = pd.Categorical(table[name], rng.permutation(sorted(set(table[name]))))
    return LIBRARIES[draw(st.sampled_from(list(LIBRARIES)))](table)


@functools.cache
def expected(verb):
    return (QUICK | SLOW)[verb](TABLE, NEW)


@pytest.mark.parametrize("verb", [*QUICK, *(pytest.param(v, marks=pytest.mark.slow) for v in SLOW)])
@seed(0)
@settings(max_examples=20, deadline=None, database=None)
@given(data=forms(TABLE, shuffled=True), new=forms(NEW, shuffled=False))
def test_the_form_of_the_data_changes_no_answer(verb, data, new):
    close((QUICK | SLOW)[verb](data, new), expected(verb), 1e-6, 1e-7)


@pytest.mark.slow
@seed(0)
@settings(max_examples=10, deadline=None, database=None)
@given(data=forms(TABLE, shuffled=True))
def test_nor_a_posterior_beyond_its_monte_carlo_error(data):
    """The model is Gaussian, so its posterior mean is its mode."""
    mode, errors = expected("map_estimate")
    close((ex.sample(OWN, data).samples.mean(axis=(0, 1)) - mode) / errors, 0, atol=0.1)
