"""A model with some of its parameters integrated out."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from estimax.data.arrays import floats
from estimax.data.layout import Form, presented
from estimax.environment import lenient
from estimax.errors import ModelError, check_count, listed, unknown
from estimax.latent import laplace
from estimax.latent.effects import Effects, is_unbounded
from estimax.latent.integrand import Integrand
from estimax.latent.plan import Argument, Options, Plan, Planner, Setup
from estimax.latent.small import inverted
from estimax.latent.systems import Blocks
from estimax.model import integral
from estimax.model.entries import Entries
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.priors import BuiltIn
from estimax.simulate.simulation import can_simulate
from estimax.structure.digest import digest
from estimax.types import Data, Sliceable

type Reml = bool | str | Sequence[str]


class Integral(integral.Integral):
    """Over the `effects`, and after them over any `restricted` coefficients."""

    def __init__(self, effects: Effects, options: Options, restricted: Sequence[str] = ()):
        self.effects, self.options, self.restricted = effects, options, tuple(restricted)
        shapes = dict(effects.model.entries.shapes)
        self._coefficients = Entries(tuple((name, shapes[name]) for name in restricted))

    def declaration(self) -> object:
        """What a snapshot should follow."""
        return self.effects.model, self.effects.names, self.options, self.restricted

    def __call__(self, p: Namespace, data: Data, plan: integral.Plan | None = None) -> Array:
        if (question := integral.ASKED.value) == "nothing":
            return jnp.zeros(())
        function, start = self.integrand(p, data)
        plan = plan if isinstance(plan, Plan) else self._traced_plan(function, start)
        owner, peaks = integral.TRAIL.get((None, []))
        peaks = peaks if owner is plan else [None]
        found = laplace.peak(plan.system, function, start, peaks[-1])
        peaks.append(lax.stop_gradient(found))
        if question is not None:
            answer = plan.error if question == "error" else plan.doubt
            return answer(function, found) if plan.is_audited else jnp.zeros(())
        value = plan.log_integral(function, found)
        if not self.restricted:
            return value
        # The coefficients stay parameters, so that a fit reports them. This term is 0 at their
        # mode, and has their precision as its curvature.
        count, size = self._coefficients.size, len(found.at)
        units = jnp.eye(count, size, size - count)
        cov = jax.vmap(lambda v: laplace.solved(plan.system, function, found, v))(units)[:, -count:]
        offset = self._coefficients.join(p, jnp) - found.at[-count:]
        return value - offset @ inverted(cov)[0] @ offset / 2

    def outline(self, p: Namespace, data: Data) -> Array:
        return self.effects.log_joint(self.effects.start(p, data), p, data)

    def integrand(self, p: Namespace, data: Data) -> tuple[Integrand, Array]:
        """And where to start looking for its peak."""
        start, size = self.effects.start(p, data), sum(self.effects.sizes)

        def function(u: Array) -> Array:
            if not self.restricted:
                return self.effects.log_joint(u, p, data)
            own = Namespace(vars(p) | vars(self._coefficients.split(u[size:])))
            return self.effects.log_joint(u[:size], own, data)

        if self.restricted:
            start = jnp.append(start, lax.stop_gradient(self._coefficients.join(p, jnp)))
        return Integrand.of(function, start), start

    def plan(self, form: Form, arrays: Mapping[str, Sliceable]) -> Plan:
        model, names = self.effects.model, [name for name, _ in form.layout]
        kinds = {n: k for n, k in vars(model.params).items() if n not in self.effects.names}

        def setup(args: Sequence[Array]) -> tuple[Integrand, Array]:
            free = zip(kinds.items(), args[len(names) :], strict=True)
            p = Namespace({name: kind.constrain(0.3 * jnp.cos(x)) for (name, kind), x in free})
            columns = dict(zip(names, args, strict=False))
            with model.running(), presented(form.layout, form.codebook, columns) as view:
                return self.integrand(p, view)

        args = [a if isinstance(a := arrays[n], jax.ShapeDtypeStruct) else floats(a) for n in names]
        args += [jax.ShapeDtypeStruct(kind.free_shape, float) for kind in kinds.values()]
        return self._planned(form, setup, args)

    def _traced_plan(self, function: Integrand, start: Array) -> Plan:
        """For an integral inside another model, which has no plan made from its data."""

        def setup(context: Sequence[Array]) -> tuple[Integrand, Array]:
            return Integrand(list(context), program), jnp.zeros(shape)

        program, shape = function.program, start.shape
        key = digest(lambda context: setup(context)[0](jnp.zeros(shape)), function.context)[0]
        return self._planned((key, *map(jnp.shape, function.context)), setup, function.context)

    def _planned(self, key: object, setup: Setup, args: Sequence[Argument]) -> Plan:
        def planner() -> Planner:
            effects, border = self.effects, self._coefficients.size
            if not effects.names:
                return Planner(setup, args, Blocks(1, (border,)), 0, self.options, 1)
            return Planner(setup, args, effects.groups, border, self.options, effects.fewest)

        return self.effects.model.cached((self, key), planner).plan(args)


class Marginal(Model):
    inner: Model

    def prepare(self, data: Data) -> Data:
        return self.inner.prepare(data)


@lenient
def marginalize(
    model: Model, effects: str | Sequence[str], *, nodes: int | None = None, dense: bool = False
) -> Model:
    """A model of the remaining parameters, with `effects` integrated out.

    The integrand is the likelihood times the priors of the effects. Which effects meet in a term
    is found from the model and the data. If the integrand is Gaussian, the result is exact. If the
    effects fall into groups of up to three, it is by adaptive quadrature. Otherwise it is Laplace's
    approximation, and a fit is `APPROXIMATE` if that may matter.

    Args:
        model: With a prior for each effect, such as `lambda p: dist.Normal(0, p.spread)`, or with
            that term in its log-density.
        effects: The parameters to integrate out.
        nodes: Of the quadrature, in each dimension; by default as many as it needs. `nodes=1` is
            Laplace's approximation. With this given, the error is not estimated.
        dense: Take every effect to meet every other, whatever the data.

    Example:
        >>> table = {"y": [1.0, 2.0, 5.0, 7.0], "school": [0, 0, 1, 1]}
        >>> mixed = ex.families.linear_regression([], table, groups="school")
        >>> ex.marginalize(mixed, "effect")
        Model(intercept, effect_scale, scale; 3 free dimensions)
    """
    check_model(model)
    names = _named(model, effects)
    if not names or len(names) == len(model.params):
        raise ModelError("Integrate out some parameters but not all. For all, use ex.evidence.")
    options = Options(None if nodes is None else check_count("nodes", nodes), bool(dense))
    return _marginal(model, names, options, ())


def for_likelihood(model: Model, reml: Reml = False) -> Model:
    """What `ex.mle` maximises: `model` with any built-in effects integrated out."""
    check_model(model)
    if not isinstance(model.log_density, Integral):
        names = tuple(n for n, part in model.prior.parts.items() if isinstance(part, BuiltIn))
        return (
            _marginal(model, names, Options(), _restricted(model, reml)) if names or reml else model
        )
    if not reml:
        return model
    own = model.log_density
    return _marginal(own.effects.model, own.effects.names, own.options, _restricted(model, reml))


def _restricted(model: Model, reml: Reml) -> tuple[str, ...]:
    if reml is True and not (reml := [n for n in ("intercept", "beta") if n in vars(model.params)]):
        raise ModelError('Name the coefficients to integrate out, as in reml=["a", "b"].')
    names = _named(model, reml or ())
    if bounded := [name for name in names if not is_unbounded(model.params[name])]:
        raise ModelError(
            f"reml= integrates over all real values, but {listed(bounded)} has bounds."
        )
    return names


def _named(model: Model, names: str | Sequence[str]) -> tuple[str, ...]:
    """In the order in which they were declared."""
    for name in (wanted := [names] if isinstance(names, str) else list(names)):
        if name not in vars(model.params):
            raise unknown("parameter", name, model.params)
    return tuple(name for name in model.params if name in wanted)


def _marginal(
    model: Model, names: tuple[str, ...], options: Options, restricted: tuple[str, ...]
) -> Model:
    """The same one for the same arguments, since compiled code lives on it."""
    if (key := (names, options, restricted)) in model.marginals:
        return model.marginals[key]
    if (names and callable(model.priors)) or model.stochastic:
        raise ModelError(
            "ex.marginalize needs priors by name, to tell those of the effects from the others, "
            "and a log-density that takes no key."
        )
    effects = Effects(model, names)
    effects.require_smooth_priors()
    rest = {name: kind for name, kind in vars(model.params).items() if name not in names}
    is_proper = all(model.prior.improper(name) is None for name in names)
    found = model.marginals[key] = Marginal(
        Integral(effects, options, restricted),
        rest,
        priors={name: prior for name, prior in model.prior.parts.items() if name in rest} or None,
        simulate=effects.simulate if is_proper and can_simulate(model) else None,
        independent=False,
    )
    vars(found)["inner"] = model
    return found
