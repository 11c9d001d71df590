"""What the engine knows of a log-density that integrates some parameters out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Literal, Protocol

import jax
from jax import Array

from estimax.data.layout import Form
from estimax.model.namespace import Namespace
from estimax.types import Data, Sliceable

type Question = Literal["error", "doubt", "nothing"]
ASKED = jax.make_user_context(None)
"""While it holds a `Question`, every integral gives the answer in place of its value: an estimate
of its error; 1 if that estimate cannot be trusted, and otherwise 0; or just 0."""


type Peak = tuple[Array, object] | None  # where the integrand is highest, and its shape there
TRAIL: ContextVar[tuple[Plan | None, list[Peak]]] = ContextVar("trail")
"""The integral with this plan starts its search from the last peak listed, and adds its own."""


class Plan(Protocol):
    """How to integrate for some data. It is compiled in, so it is hashable."""

    def __hash__(self) -> int: ...

    @property
    def is_audited(self) -> bool: ...

    @property
    def work(self) -> int: ...

    @property
    def note(self) -> str: ...

    @property
    def no_peak(self) -> Peak:
        """Has the shapes of one, for a search with none nearby."""


class Integral(ABC):
    restricted: tuple[str, ...]  # the coefficients that a restricted likelihood integrates out too

    @abstractmethod
    def __call__(self, p: Namespace, data: Data, plan: Plan | None = None) -> Array: ...

    @abstractmethod
    def outline(self, p: Namespace, data: Data) -> Array:
        """The integrand at one point. It uses the data as the integral does, and is quick."""

    @abstractmethod
    def plan(self, form: Form, arrays: Mapping[str, Sliceable]) -> Plan: ...
