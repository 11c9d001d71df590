"""What the engine knows of a log-density that integrates some parameters out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Protocol

from jax import Array

from estimax.data.layout import Form
from estimax.model.namespace import Namespace
from estimax.types import Data, Sliceable


class Plan(Protocol):
    """How to integrate for some data. It is compiled in, so it is hashable."""

    def __hash__(self) -> int: ...

    @property
    def is_audited(self) -> bool: ...

    @property
    def work(self) -> int: ...

    @property
    def note(self) -> str: ...


class Integral(ABC):
    restricted: tuple[str, ...]  # the coefficients that a restricted likelihood integrates out too
    advice: str  # for when it has no finite value

    @abstractmethod
    def __call__(self, p: Namespace, data: Data, plan: Plan | None = None) -> Array: ...

    @abstractmethod
    def outline(self, p: Namespace, data: Data) -> Array:
        """The integrand at one point. It uses the data as the integral does, and is quick."""

    @abstractmethod
    def plan(self, form: Form, arrays: Mapping[str, Sliceable]) -> Plan: ...

    @abstractmethod
    def error(self, p: Namespace, data: Data, plan: Plan) -> Array:
        """An estimate of the true value less the one that is computed."""
