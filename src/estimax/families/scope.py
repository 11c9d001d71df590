"""Several named models with their parameters side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpyro.distributions import Distribution

from estimax.errors import ModelError, listed, unknown
from estimax.families.base import Kinds, predictor_of, united
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Parameter
from estimax.model.priors import BuiltIn, PriorPart


class Scopes:
    """The parameter `loc` of the model `a` is called `a_loc`, or plain `loc` if it is shared."""

    def __init__(self, models: Mapping[str, Model], shared: str | Sequence[str] = ()) -> None:
        if not isinstance(models, Mapping) or not models:
            raise ModelError('Name the models, as in {"signal": first, "background": second}.')
        self.models = dict(models)
        self.shared = (shared,) if isinstance(shared, str) else tuple(shared)
        for model in self.models.values():
            check_model(model)
            if model.stochastic:
                raise ModelError("A log-density with a key cannot be combined with others.")
        for name in self.shared:
            self._check_shared(name)

    def outer(self, part: str, name: str) -> str:
        return name if name in self.shared or not part else f"{part}_{name}"

    def own(self, part: str, p: Namespace) -> Namespace:
        """The parameters of one model, under the names that it knows."""
        names = {name: self.outer(part, name) for name in self.models[part].params}
        names |= {predictor_of(name): predictor_of(outer) for name, outer in names.items()}
        return Namespace({name: p[outer] for name, outer in names.items() if outer in vars(p)})

    def kinds(self, started: Mapping[str, Mapping[str, Parameter]] | None = None) -> Kinds:
        """A shared parameter starts where the first model that has it would start it."""
        started = started or {part: model.params for part, model in self.models.items()}
        common = {
            name: next(kinds[name] for kinds in started.values() if name in list(kinds))
            for name in self.shared
        }
        apart = (
            {self.outer(part, name): kinds[name] for name in kinds if name not in self.shared}
            for part, kinds in started.items()
        )
        return united(common, *apart)

    def priors(self) -> dict[str, PriorPart] | None:
        found: dict[str, PriorPart] = {}
        given: dict[str, PriorPart] = {}
        for part, model in self.models.items():
            if callable(model.priors):
                raise ModelError(
                    f"The prior of {part!r} is one function, which cannot be split by name. Give "
                    "the priors to the combined model, with model.replace(priors=...)."
                )
            for name, prior in model.prior.parts.items():
                outer = self.outer(part, name)
                if given.setdefault(outer, prior) is not prior:
                    raise ModelError(f"The shared {name!r} has two priors. Leave it one.")
                found.setdefault(outer, self._scoped(part, prior))
        return found or None

    def _scoped(self, part: str, prior: PriorPart) -> PriorPart:
        def scoped(p: Namespace) -> Distribution:
            return prior(self.own(part, p))

        if hasattr(prior, "log_prob"):
            return prior
        return BuiltIn(scoped) if isinstance(prior, BuiltIn) else scoped

    def _check_shared(self, name: str) -> None:
        models = self.models.values()
        kinds = [model.params[name] for model in models if name in vars(model.params)]
        if not kinds:
            raise unknown("parameter", name, dict.fromkeys(n for m in models for n in m.params))
        if len(kinds) == 1:
            raise ModelError(f"Only one of the models has {name!r}, so it cannot be shared.")

        def outline(kind: Parameter) -> tuple[object, ...]:
            ends = [np.asarray(getattr(kind, end, 0)).tolist() for end in ("low", "high")]
            return kind.shape, kind.range, kind.levels, ends

        if any(outline(kind) != outline(kinds[0]) for kind in kinds):
            found = listed(f"{k} for {list(k.levels)}" if k.levels else k for k in kinds)
            raise ModelError(
                f"The models declare {name!r} differently: {found}. To share it, give it the "
                "same shape, range and levels in each."
            )
