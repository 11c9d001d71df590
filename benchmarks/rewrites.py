"""What each stand-in and compiler option gains, when it alone is taken away.

Each is timed on a batch that has much use for it.
"""

import warnings
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from harness import heading, race, row, seconds
from jax.scipy import special, stats
from workloads import LOGISTIC, SPOT, Workload

import estimax as ex
from estimax.accelerate.compiler import CPU_OPTIONS
from estimax.accelerate.stand_ins import STAND_INS


def counts(name, terms, size):
    def simulate(rng, count):
        x = rng.uniform(0.1, 1.1, (count, 100))
        return {"x": x, "y": 1.0 * rng.negative_binomial(3, 3 / (3 + 9 * x / (0.4 + x)))}

    kinds = {name: ex.Real(init=0.5) for name in "abc"[:size]}
    return Workload(name, ex.Model(terms, kinds), simulate, None)


def negative_binomial(p, d):
    mean, r = jnp.exp(p.a + p.b * d.x), jnp.exp(p.c * d.x)
    ways = special.gammaln(d.y + r) - special.gammaln(r)
    return ways + r * jnp.log(r / (r + mean)) + d.y * jnp.log(mean / (r + mean))


USES = {
    "lgamma": counts("Negative binomial", negative_binomial, 3),
    "digamma": counts(
        "A digamma curve", lambda p, d: -((d.y - p.a - special.digamma(jnp.exp(p.b) * d.x)) ** 2), 2
    ),
    "pow": counts("A power law", lambda p, d: -((d.y - p.a * d.x**p.b) ** 2), 2),
    "logaddexp": counts(
        "Logistic", lambda p, d: jax.nn.log_sigmoid((p.a + p.b * d.x) * jnp.sign(d.y - 4.5)), 2
    ),
    "_betaln": counts(
        "Beta", lambda p, d: stats.beta.logpdf(d.x / 2, jnp.exp(p.a), jnp.exp(p.b)), 2
    ),
    "div": counts("Negative binomial", negative_binomial, 3),
    "log": counts("Negative binomial", negative_binomial, 3),
    "log1p": counts("Cauchy line", lambda p, d: -jnp.log1p(((p.a + p.b * d.x - d.y) / 4) ** 2), 2),
    "xla_cpu_prefer_vector_width": SPOT,
    "xla_disable_hlo_passes": SPOT,
    "xla_cpu_experimental_ynn_fusion_type": LOGISTIC,
    "xla_backend_optimization_level": SPOT,
}


def main():
    heading("× the time without it", "Rewrite or option", "Workload", "Repeat call", "First call")
    for name, workload in USES.items():
        table = STAND_INS if name in STAND_INS else CPU_OPTIONS["often"]
        data = workload.simulate(np.random.default_rng(0), workload.count // 2)
        calls = [partial(ex.mle, workload.model.replace(), data, batch=True) for _ in range(2)]
        with mock.patch.dict(table):
            del table[name]
            first_without = seconds(lambda calls=calls: [calls[0]()])[0]
        first_with = seconds(lambda calls=calls: [calls[1]()])[0]
        without, with_it = race(*calls)[0]
        row(f"`{name}`", workload.name, without / with_it, first_without / first_with)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ex.FitWarning)
    main()
