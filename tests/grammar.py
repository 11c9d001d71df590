"""Random models, as source text so that a failure can be read and run again."""

import os

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from jax.scipy import special, stats

import estimax as ex
from estimax.model.namespace import Namespace

# A long run: ESTIMAX_EXAMPLES=200 python -m pytest tests/routes/test_properties.py
EXAMPLES = int(os.environ.get("ESTIMAX_EXAMPLES", "3"))
SEEDED = settings(
    max_examples=EXAMPLES,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would compile for hours
    suppress_health_check=list(HealthCheck),
)
SEED = int(os.environ.get("ESTIMAX_SEED", "0"))

COLUMNS = [
    "d.x",
    "d.z[:, 1]",
    "(d.x - d.x.mean())",
    "(d.x / d.x.max())",
    "(d.x * 10 / len(d.x))",
    "jnp.roll(d.x, 1)",
    "(jnp.arange(len(d.x)) % 2)",
    "smoothed(d.x, 0.5)",
    "jnp.array([0.3, -1.0, 2.0])[d.k]",
    "(10.0**d.k >= 100)",
]
OF_A_PARAMETER = [
    "p.b * {}",
    "jnp.exp(0.3 * p.b * {})",
    "jax.nn.softplus(p.b + {})",
    "special.gammaln(2 + jnp.exp(0.3 * p.b) + {}**2)",
    "special.digamma(1 + jnp.exp(0.3 * p.b) + {}**2)",
    "(1.5 + {}**2) ** p.b",
    "smoothed(1.0 * {}, jnp.tanh(p.b / 2))",
    "jax.vmap(lambda u, z: jnp.logaddexp(p.b + z, u).mean())(1.0 * {}, d.z)",
    "jax.lax.map(lambda u: jnp.logaddexp(p.b * u, 0.0), 1.0 * {})",
    "jnp.stack([p.b, -p.b, 0.5])[d.k] * {}",
]
JOINS = ["({} + {})", "({} * {})", "jnp.where(d.x > 0.2, {}, {})"]
NOISES = [
    "stats.norm.logpdf(d.y, {}, p.s)",
    "stats.logistic.logpdf(d.y, {}, p.s)",
    "-3 * jnp.log1p(((d.y - ({})) / p.s) ** 2 / 5) - jnp.log(p.s)",
]


def smoothed(x, memory):
    return jax.lax.scan(lambda level, u: (memory * level + u,) * 2, 0.0, x)[1]


def _joined(parts):
    return st.builds(str.format, st.sampled_from(JOINS), parts, parts)


_columns = st.recursive(st.sampled_from(COLUMNS), _joined, max_leaves=2).map("(1.0 * {})".format)
_effects = st.builds(str.format, st.sampled_from(OF_A_PARAMETER), _columns)
means = st.recursive(_effects, _joined, max_leaves=2)
cases = st.tuples(
    means, st.sampled_from(NOISES), st.sampled_from([0.0, 1e3, 1e6]), st.integers(0, 99)
)


def _compiled(source):
    names = {"jax": jax, "jnp": jnp, "special": special, "stats": stats, "smoothed": smoothed}
    return eval(f"lambda p, d: {source}", names)


def model_of(case):
    mean, noise, offset, _ = case
    kinds = {"a": ex.Real(), "b": ex.Real(init=0.5), "s": ex.Positive()}
    return ex.Model(_compiled(noise.format(f"{offset} + p.a + {mean}")), kinds)


def data_of(case, n, number=0):
    mean, _, offset, seed = case
    rng = np.random.default_rng([seed, n, number])
    data = {"x": rng.uniform(-1, 1, n), "z": rng.normal(size=(n, 3)), "k": rng.integers(3, size=n)}
    truth = Namespace({"b": 0.6})
    level = jax.jit(lambda d: _compiled(mean)(truth, Namespace(d)))(data)
    return data | {"y": offset + 0.3 + np.asarray(level) + rng.normal(0, 0.2, n)}
