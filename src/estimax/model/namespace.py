"""A read-only mapping whose entries are attributes too."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy.typing as npt

from estimax.errors import unknown

type Values = Mapping[str, npt.ArrayLike]  # of parameters, by name or by label, as in "beta[0]"


@jax.tree_util.register_pytree_node_class
class Namespace(Mapping[str, Any]):
    """`p.loc` is `p["loc"]`. An entry called `values` or `items` hides the method."""

    def __init__(self, entries: Mapping[str, object]):
        vars(self).update({name: entries[name] for name in entries})

    def __getitem__(self, name: str) -> Any:
        try:
            return vars(self)[name]
        except KeyError:
            raise unknown("parameter", name, self) from None

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("Parameters and results are read-only. Copy them with dict(...).")

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __repr__(self) -> str:
        return repr(vars(self))

    def tree_flatten(self) -> tuple[list[object], tuple[str, ...]]:
        return list(vars(self).values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: list[object]) -> Namespace:
        return cls(dict(zip(names, values, strict=True)))
