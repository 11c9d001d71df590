"""The structure that is found, and the algebra on it, against dense derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from support import close

import estimax as ex
from estimax.latent import ordering
from estimax.latent.integrand import Integrand
from estimax.latent.sparse import Sparse
from estimax.latent.systems import Bordered
from estimax.structure import links

RNG = np.random.default_rng(0)
FIRST, SECOND, W = *RNG.integers(12, size=(2, 9)), RNG.normal(size=(3, 3))
TOTALS = {
    "chain": lambda u: 2 * jnp.sum(jnp.cos(u[1:] - u[:-1])) - u @ u,
    "pairs": lambda u: jnp.mean(jax.nn.softplus(u[FIRST] - u[SECOND])),
    "rolled": lambda u: jnp.sum(jnp.exp(u * jnp.roll(u, 5))),
    "rows": lambda u: jnp.sum(jax.nn.logsumexp(u.reshape(4, 3) @ W, axis=1)),
    "columns": lambda u: jnp.sum(jnp.sin(W @ u.reshape(3, 4))),
    "solved": lambda u: jnp.sum(jax.scipy.linalg.solve_triangular(W, u.reshape(4, 3).T) ** 4),
    "segments": lambda u: jnp.sum(jnp.exp(jax.ops.segment_sum(u[:9], FIRST, 12))),
    "padded": lambda u: jnp.sum(jnp.exp(jnp.pad(u[:-2], (2, 0)) + u.at[3].multiply(2.0))),
    "running": lambda u: jnp.sum(jnp.cos(jnp.cumsum(u.reshape(4, 3), axis=1))),
}


def reads_of(function, u, size):
    chain = jax.device_get(jax.jit(function.links)(u))
    return links.reads(
        chain, sparse.eye_array(len(u), size, dtype=bool, format="csr"), 10**6
    ), chain


@pytest.mark.parametrize("name", TOTALS)
def test_terms_read_just_what_the_hessian_shows(name):
    u = np.random.default_rng(1).normal(size=12)
    function = Integrand.of(TOTALS[name], u)
    reads, chain = reads_of(function, u, 12)
    hessian = jax.jit(jax.hessian(TOTALS[name]))(u)
    close(jax.jit(jax.hessian(lambda u: function.terms(u).sum()))(u), hessian, 1e-9, 1e-9)
    apart = ~np.eye(12, dtype=bool)
    assert np.array_equal((reads.T @ reads).toarray()[apart], np.asarray(hessian != 0)[apart])
    marks = np.arange(1, 13)
    assert np.array_equal(
        jax.jit(links.greatest)(chain, marks), (reads.toarray() * marks).max(axis=1)
    )


def test_only_quadratics_pass_for_gaussian():
    def is_gaussian(total):
        return Integrand.of(total, np.zeros(3)).is_gaussian

    assert is_gaussian(lambda u: jnp.sum((W @ u / 2 - 1) ** 2) + u[0] * u[1])
    assert not is_gaussian(lambda u: jnp.sum((u * u[0]) ** 2))
    assert not is_gaussian(lambda u: jnp.sum(jnp.where(u > 0, u**2, 2 * u**2)))
    assert not is_gaussian(lambda u: jnp.sum(1 / (1 + u**2)))


def graphs():
    cells = np.arange(400).reshape(20, 20)
    across = np.c_[
        np.r_[cells[1:].ravel(), cells[:, 1:].ravel()],
        np.r_[cells[:-1].ravel(), cells[:, :-1].ravel()],
    ]
    rng = np.random.default_rng(0)
    return {
        "grid": across,
        "band": np.arange(300)[:, None] + np.arange(3),
        "crossed": np.c_[rng.integers(200, size=3000), 200 + rng.integers(12, size=3000)],
        "slopes": np.c_[
            (g := 2 * rng.integers(90, size=400)), g + 1, 180 + rng.integers(70, size=400)
        ],
    }


@pytest.mark.parametrize(
    ("name", "border"),
    [
        ("crossed", 2),
        *(pytest.param(n, 0, marks=pytest.mark.slow) for n in ("grid", "band", "slopes")),
    ],
)
def test_the_sparse_algebra_is_that_of_the_dense_matrix(name, border):
    table, rng = graphs()[name], np.random.default_rng(0)
    size, slopes = table.max() + 1, rng.normal(size=(len(table), table.shape[1] + border))

    def total(u):
        own = jnp.hstack([u[table], jnp.broadcast_to(u[size:], (len(table), border))])
        return -jnp.sum(jnp.cosh(jnp.sum(own * slopes, axis=1))) - u @ u

    u, v = 0.3 * rng.normal(size=(2, size + border))
    function, dense = Integrand.of(total, u), -jax.jit(jax.hessian(total))(u)
    reads = reads_of(function, u, size)[0]
    pattern = sparse.csr_array(reads.T @ reads)
    system = Sparse(reads, pattern, ordering.colours(pattern))
    system = Bordered(system, border) if border else system

    @jax.jit
    def answers(u):
        entries, change = jax.jvp(lambda u: system.entries(function, u), (u,), (v,))
        factor = system.factor(entries)
        slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, system.slopes(factor), change)))
        roots = jax.vmap(lambda unit: system.solve(factor, None, unit))(jnp.eye(len(u)))
        pairs = system.covariances(factor, *pattern.nonzero())
        return (
            factor.log_det,
            system.quadratic(entries, v),
            system.solve(factor, v),
            roots.T @ roots,
            pairs,
            slope,
        )

    inverse = np.linalg.inv(dense)
    change = -jax.jit(lambda u: jax.jvp(jax.hessian(total), (u,), (v,))[1])(u)
    expected = np.linalg.slogdet(dense)[1], v @ dense @ v, inverse @ v, inverse
    for found, exact in zip(
        answers(u), [*expected, inverse[pattern.nonzero()], np.sum(inverse * change)], strict=True
    ):
        close(found, exact, 1e-9, 1e-12)


def test_a_chain_takes_work_in_proportion_to_its_length():
    def work(size):
        pattern = sparse.csr_array(
            sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(size, size)), dtype=bool
        )
        (stage,) = ordering.stages(pattern, ordering.colours(pattern))
        return stage.neighbours.size

    assert work(20_000) <= 10 * work(2000)


def test_a_factor_that_would_not_fit_is_refused_unbuilt():
    ends = np.random.default_rng(0).integers(30_000, size=(2, 150_000))
    kinds = {"u": ex.Real(shape=30_000), "s": ex.Positive()}
    tangle = ex.Model(lambda p, d: -((p.u[d.i] - p.u[d.j]) ** 2).sum() - p.s * p.u @ p.u, kinds)
    with pytest.raises(ex.ModelError, match="would not fit in memory"):
        ex.mle(ex.marginalize(tangle, "u"), {"i": ends[0], "j": ends[1]})
    with pytest.raises(ex.ModelError, match="30,000 effects are too many"):
        ex.mle(ex.marginalize(tangle, "u", dense=True), {"i": ends[0], "j": ends[1]})
