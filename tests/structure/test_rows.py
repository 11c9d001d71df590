"""The proof that each term reads its own row, on functions whose answer is plain to see."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import estimax as ex
from estimax import families as fam
from estimax.model.batches import make_task
from estimax.model.independence import is_independent, separable_lengths
from estimax.model.task import Request

RNG = np.random.default_rng(0)
DATA = {"x": RNG.random(20), "X": RNG.random((20, 3)), "k": RNG.integers(3, size=20)}
KINDS = {"a": ex.Real(), "v": ex.Real(shape=3)}


def carried(p, d):
    return jax.lax.scan(lambda total, x: (total + x, total * p.a), 0.0, d.x)[1]


def in_a_reference(p, d):
    total = jax.new_ref(0.0)
    total[...] += d.x.sum()
    return p.a * d.x - total[...]


SEPARABLE = {
    "product": lambda p, d: jnp.exp(d.X @ p.v) * jnp.where(d.x > p.a, 1, d.x),
    "gather": lambda p, d: p.v[d.k] + d.X[:, 1] + d.X[:, ::-1].sum(axis=1),
    "own class": lambda p, d: jax.nn.log_softmax(d.X * p.v)[jnp.arange(len(d.k)), d.k],
    "own class, by NumPy": lambda p, d: (d.X * p.v)[np.arange(len(d.k)), d.k],
    "categorical": lambda p, d: dist.Categorical(logits=d.X * p.v).log_prob(d.k),
    "ones": lambda p, d: jnp.column_stack([jnp.ones(len(d.x)), np.ones(len(d.x)), d.x]) @ p.v,
    "set a column": lambda p, d: d.X.at[:, 0].set(p.a).sum(axis=1),
    "within rows": lambda p, d: jnp.sort(jnp.cumsum(d.X * p.v, axis=1), axis=1)[:, 0],
    "vmap": lambda p, d: jax.vmap(lambda row: jnp.outer(row, p.v).trace())(d.X),
    "map": lambda p, d: jax.lax.map(lambda row: row @ p.v, d.X),
    "fixed loop": lambda p, d: jax.lax.fori_loop(0, 3, lambda _, z: jnp.cos(p.a * z), d.x),
    "interpolation": lambda p, d: jnp.interp(d.x, jnp.arange(3.0), p.v),
    "einsum": lambda p, d: jnp.einsum("ij,j->i", d.X, p.v),
    "checkpoint": lambda p, d: jax.checkpoint(lambda x: jnp.sin(p.a * x))(d.x),
    "an axis of 37": lambda p, d: jax.nn.one_hot(d.k.astype(int), 37)[:, :3] @ p.v,
    "vectors": lambda p, d: dist.MultivariateNormal(p.v, jnp.eye(3) * p.a).log_prob(d.X),
}
EXCHANGEABLE = {
    "length": lambda p, d: p.a * d.x / len(d.x),
    "length as a power": lambda p, d: (p.a * d.x) ** len(d.x),
    "total": lambda p, d: jnp.sum((d.x - p.a) ** 2) - len(d.x) * p.v[0],
}
DEPENDENT = {
    "mean": lambda p, d: p.a * (d.x - d.x.mean()),
    "a mean that does not count yet": lambda p, d: d.x + 0 * p.a * d.x.max(),
    "position": lambda p, d: p.a * d.x * jnp.arange(len(d.x)),
    "position, by NumPy": lambda p, d: p.a * d.x * np.linspace(0, 1, len(d.x)),
    "constant": lambda p, d: p.a * d.x * DATA["x"],
    "first row": lambda p, d: p.a * d.x - d.x[0],
    "set a row": lambda p, d: p.a * d.x.at[0].set(0),
    "lag": lambda p, d: p.a * jnp.roll(d.x, 1),
    "shift": lambda p, d: p.a * jax.lax.pad(d.x, 0.0, [(1, -1, 0)]),
    "reverse": lambda p, d: p.a * d.x[::-1] * d.x,
    "sort": lambda p, d: p.a * jnp.sort(d.x) * d.x,
    "running total": lambda p, d: p.a * jnp.cumsum(d.x),
    "another row": lambda p, d: p.a * d.x[d.k],
    "a reversed range": lambda p, d: (d.X * p.v)[jnp.arange(len(d.k))[::-1], d.k],
    "group totals": lambda p, d: p.a * jax.ops.segment_sum(d.x, d.k, 3)[d.k],
    "all pairs": lambda p, d: p.a * (d.x[:, None] * d.x).sum(axis=1),
    "projection": lambda p, d: d.X @ (d.X.T @ d.x) * p.a,
    "reshape": lambda p, d: p.v @ d.X.reshape(3, -1),
    "a turn for each row": lambda p, d: (
        d.x - jax.lax.fori_loop(0, len(d.x), lambda _, s: s + p.a, 0.0)
    ),
    "carry": carried,
    "a map that sees all": lambda p, d: jax.lax.map(lambda x: p.a * jnp.sum(d.x < x), d.x),
    "a loop that mixes": lambda p, d: jax.lax.fori_loop(0, 2, lambda _, z: z - p.a * z.mean(), d.x),
    "until all converge": lambda p, d: jax.lax.while_loop(
        lambda z: z.max() > 0.1, lambda z: z / 2, p.a * d.x
    ),
    "one branch for all": lambda p, d: jax.lax.cond(d.x.sum() > 1, jnp.sin, jnp.cos, p.a * d.x),
    "noise": lambda p, d: p.a * d.x + jax.random.normal(jax.random.key(0), d.x.shape),
    "callback": lambda p, d: p.a * jax.pure_callback(np.cumsum, d.x, d.x),
    "a checkpoint that mixes": lambda p, d: jax.checkpoint(lambda x: p.a * x / x.sum())(d.x),
    "rank": lambda p, d: p.a * jnp.searchsorted(d.x, d.x),
    "reference": in_a_reference,
    "a total of deviations": lambda p, d: jnp.sum(p.a * (d.x - d.x.mean()) ** 2),
}


def verdict(model, data=DATA, lengths=(20, 64)):
    objective = make_task(model, data, Request()).objective
    return separable_lengths(objective, lengths) == set(lengths), is_independent(objective)


@pytest.mark.parametrize("name", [*SEPARABLE, *EXCHANGEABLE, *DEPENDENT])
def test_proof(name):
    model = ex.Model((SEPARABLE | EXCHANGEABLE | DEPENDENT)[name], KINDS)
    assert verdict(model) == (name in SEPARABLE, name not in DEPENDENT)


@pytest.mark.parametrize("length", [len, lambda x: x.shape[0]])
def test_a_branch_on_the_length_is_seen(length):
    model = ex.Model(lambda p, d: p.a * d.x * (2 if length(d.x) > 50 else 1), KINDS)
    objective = make_task(model, DATA, Request()).objective
    assert separable_lengths(objective, range(45, 56)) == set(range(45, 51))


def test_one_special_length_is_seen():
    model = ex.Model(lambda p, d: p.a * d.x * (2 if d.x.shape[0] == 12 else 1), KINDS)
    objective = make_task(model, DATA, Request()).objective
    assert separable_lengths(objective, range(9, 19)) == set(range(9, 19)) - {12}


def test_a_batch_proves_dropping_at_its_own_lengths():
    model = ex.Model(lambda p, y: y * jnp.where(np.arange(len(y)) < 50, p.a, p.v[0]), KINDS)
    with pytest.raises(ex.ModelError, match="own row"):
        ex.mle(model, np.tile(np.r_[np.nan, np.ones(99)], (2, 1)), batch=True, missing="drop")


def test_a_declaration_vouches_only_for_what_is_asked():
    assert verdict(ex.Model(DEPENDENT["mean"], KINDS, independent=True)) == (False, True)
    assert verdict(ex.Model(SEPARABLE["product"], KINDS, independent=False)) == (False, False)


@pytest.mark.parametrize(
    "family",
    [
        fam.student_t(),
        fam.generalized_extreme_value(),
        fam.negative_binomial(),
        fam.categorical(3),
        fam.mixture(fam.gamma(), 2),
        fam.zero_inflated(fam.truncated(fam.poisson(), low=1)),
        fam.censored(fam.log_normal(), high=2.0),
    ],
)
def test_families_are_proved(family):
    assert verdict(family, DATA["k"])[0]


def test_regressions_are_proved():
    data = {"X": DATA["X"], "y": DATA["k"]}
    assert verdict(fam.multinomial_regression(3, classes=3), data)[0]
    assert verdict(fam.multivariate_normal(3), DATA["X"])[0]
