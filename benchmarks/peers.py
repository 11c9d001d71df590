"""Other fitters, driven as their documentation suggests, each returning estimates and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from estimax.model.namespace import Namespace


class Unconstrained:
    """What a user of a bare optimiser writes: positive parameters as logarithms."""

    def __init__(self, model):
        kinds = dict(model.params)
        self.model = model
        self.start = model.entries.join({name: kind.init for name, kind in kinds.items()})
        self.positive = model.entries.join(
            {n: np.full(k.shape, k.low == 0) for n, k in kinds.items()}
        )
        self.x0 = np.where(
            self.positive, np.log(np.where(self.positive, self.start, 1)), self.start
        )

    def declared(self, x):
        return jnp.where(self.positive, jnp.exp(x), x)

    def loss(self, x, given):
        data, mask = given
        terms = self.model.log_density(Namespace(self.model.entries.split(self.declared(x))), data)
        return -jnp.sum(terms if mask is None else terms * mask)

    def answer(self, x, given):
        errors = jnp.sqrt(jnp.diag(jnp.linalg.inv(jax.hessian(self.loss)(x, given))))
        return self.declared(x), errors * jnp.where(self.positive, self.declared(x), 1)

    def optimistix(self, given):
        import optimistix

        solver = optimistix.BFGS(rtol=1e-6, atol=1e-6)
        found = optimistix.minimise(self.loss, solver, jnp.asarray(self.x0), given, throw=False)
        return self.answer(found.value, given)

    def optax(self, given):
        def loss(x):
            return self.loss(x, given)

        solver, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

        def step(carry):
            x, state = carry
            value, gradient = evaluate(x, state=state)
            move, state = solver.update(
                gradient, state, x, value=value, grad=gradient, value_fn=loss
            )
            return x + move, state

        def unfinished(carry):
            count, gradient = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
            return (count == 0) | ((count < 100) & (jnp.linalg.norm(gradient) > 1e-4))

        x = jnp.asarray(self.x0)
        return self.answer(jax.lax.while_loop(unfinished, step, (x, solver.init(x)))[0], given)


def minuit(cost, start, limits, hesse=True):
    import iminuit

    fit = iminuit.Minuit(cost, start)
    fit.errordef, fit.limits = 0.5, limits
    fit.migrad()
    return fit.hesse() if hesse else fit


def looped(workload):
    """A function that fits one data set: iminuit with a Numba cost, or else statsmodels."""
    if workload.cost is None:
        import statsmodels.api as sm

        def logit(data):
            fit = sm.Logit(data["y"], data["X"]).fit(disp=0)
            return fit.params, fit.bse

        return logit
    import numba

    cost, flat = numba.njit(workload.cost, fastmath=True), Unconstrained(workload.model)
    limits = [(1e-9, None) if positive else None for positive in flat.positive]

    def fit(data):
        # At its default strategy, MIGRAD already leaves errors behind.
        found = minuit(lambda v: cost(v, data), flat.start, limits, hesse=False)
        return np.array(found.values), np.array(found.errors)

    return fit
