"""Random terms of a regression, such as `(x|g)`: coefficients that vary by group."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from estimax.data import levels, pairing
from estimax.data.columns import Column
from estimax.data.levels import Labels
from estimax.errors import DataError, ModelError, listed
from estimax.families.base import Kinds, changed
from estimax.families.design import Design, design_for, raw_columns
from estimax.families.formula import raw_column
from estimax.latent.small import root
from estimax.model.namespace import Namespace
from estimax.model.parameters import SINGULAR, Correlation, Interval, Positive, Real
from estimax.types import Data

_RIDGE = 1e-12  # keeps a correlation matrix that has reached its bound positive definite
_INTERCEPT = Design((), True)


@dataclass(frozen=True)
class Grouping:
    """The groups that one or more columns make together."""

    columns: tuple[str, ...]
    levels: tuple[Labels, ...]  # of each column
    cells: tuple[tuple[int, ...], ...]  # each group's code in each column

    @classmethod
    def of(cls, columns: tuple[str, ...], raws: Mapping[str, Data]) -> Grouping:
        return cls(columns, ((),) * len(columns), ()).widened(raws)

    @property
    def codes(self) -> str:
        """The name of the column that `coded` makes."""
        return f"codes of {':'.join(self.columns)}"

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(map(self._label, self.cells))

    def widened(self, raws: Mapping[str, Data]) -> Grouping:
        """With any other groups in these data after its own."""

        def joined(name: str, known: Labels) -> Labels:
            meanings = set(map(levels.meaning, known))
            found = pairing.by_value(name, raw_column(name, raws)).labels or ()
            return *known, *(each for each in found if levels.meaning(each) not in meanings)

        wider = replace(self, levels=tuple(map(joined, self.columns, self.levels, strict=True)))
        return replace(wider, cells=tuple(dict.fromkeys([*self.cells, *wider._cells_in(raws)[0]])))

    def coded(self, raws: Mapping[str, Data]) -> Column:
        cells, which = self._cells_in(raws)
        places = {cell: place for place, cell in enumerate(self.cells)}
        if new := [self._label(cell) for cell in cells if cell not in places]:
            raise DataError(f"There are new groups of {':'.join(self.columns)}: {listed(new)}.")
        return Column(np.array([*map(places.get, cells), np.nan])[which])

    def _cells_in(self, raws: Mapping[str, Data]) -> tuple[list[tuple[int, ...]], np.ndarray]:
        """Those that occur, and which each row is in; -1 if it has a gap."""
        codes = [
            pairing.recode(name, pairing.by_value(name, raw_column(name, raws)), known).values
            for name, known in zip(self.columns, self.levels, strict=True)
        ]
        is_whole, sizes = ~np.isnan(np.sum(codes, axis=0)), [max(len(k), 1) for k in self.levels]
        keys = np.ravel_multi_index([each[is_whole].astype(int) for each in codes], sizes)
        which = np.full(is_whole.shape, -1)
        keys, which[is_whole] = np.unique(keys, return_inverse=True)
        return list(
            zip(*(each.tolist() for each in np.unravel_index(keys, sizes)), strict=True)
        ), which

    def _label(self, cell: tuple[int, ...]) -> str:
        return ":".join(str(known[code]) for known, code in zip(self.levels, cell, strict=True))


@dataclass(frozen=True)
class RandomTerm:
    """Its effects are called `name`, their spreads `name_scale`, and so on."""

    name: str
    grouping: Grouping
    design: Design = _INTERCEPT
    is_correlated: bool = True

    @property
    def slopes(self) -> tuple[str, ...]:
        return ("intercept",) * self.design.intercept + self.design.names

    def kinds(
        self,
        shape: tuple[int, ...],
        classes: tuple[str, ...],
        unit: Callable[[Data], Array | float],
    ) -> Kinds:
        """For a predictor of this `shape`, which varies by about one `unit`."""
        count, groups = len(self.slopes), self.grouping.labels
        last = (count,) * (count > 1)

        def covariance(data: Data) -> Array:
            """That of independent effects of the columns once those are made orthonormal. So the
            start is the same model wherever a column's zero lies, as the estimate is."""
            moments = (columns := self._columns(data)).T @ columns / len(columns)
            own = np.eye(count) * moments
            return jnp.linalg.inv(moments + _RIDGE * own if self.is_correlated else own)

        def scales(data: Data) -> Array:
            return unit(data) * jnp.sqrt(jnp.diag(covariance(data))).reshape(last)

        def correlations(data: Data) -> Array:
            sizes = jnp.sqrt(jnp.diag(found := covariance(data)))
            return (found / sizes / sizes[:, None])[(0, 1) if count == 2 else ...]

        effect = Real(shape=(len(groups), *shape, *last))
        kinds: Kinds = {
            self.name: changed(effect, levels=groups, columns=classes or self.slopes * bool(last)),
            f"{self.name}_scale": changed(
                Positive(shape=last, init=scales), levels=self.slopes * bool(last)
            ),
        }
        if self.is_correlated and count == 2:
            kinds[f"{self.name}_correlation"] = changed(
                Interval(-1, 1, init=correlations), at_bound=SINGULAR
            )
        elif self.is_correlated and count > 2:
            names = {"levels": self.slopes, "columns": self.slopes}
            kinds[f"{self.name}_correlation"] = changed(
                Correlation(count, init=correlations), **names
            )
        return kinds

    def prior(self, p: Namespace) -> dist.Distribution:
        count, scale = len(self.slopes), p[f"{self.name}_scale"]
        if count == 1 or not self.is_correlated:
            return dist.Normal(0, scale)
        matrix = jnp.where(np.eye(count, dtype=bool), 1 + _RIDGE, p[f"{self.name}_correlation"])
        return dist.MultivariateNormal(0 * scale, scale_tril=scale[:, None] * root(matrix))

    def values(self, p: Namespace, data: Data) -> Array:
        """Its part of the linear predictor."""
        own = p[self.name][data[self.grouping.codes]]
        if not self.design.names:
            return own
        own = own if len(self.slopes) > 1 else own[..., None]
        return jnp.sum(own * jnp.expand_dims(self._columns(data), range(1, own.ndim - 1)), axis=-1)

    def added(self, raws: Mapping[str, Data]) -> dict[str, Data]:
        """The columns that it makes. Simulated data may hold those and no others."""
        grouping, made = self.grouping, self.design.added(raws)
        if set(grouping.columns) <= set(raws) or grouping.codes not in raws:
            made[grouping.codes] = grouping.coded(raws)
        return made

    def widened(self, raws: Mapping[str, Data]) -> RandomTerm:
        is_given = set(self.grouping.columns) <= set(raws)
        return replace(self, grouping=self.grouping.widened(raws)) if is_given else self

    def _columns(self, data: Data) -> Array:
        if not self.design.names:
            return jnp.ones((1, 1))
        return jnp.pad(
            self.design.values(data), [(0, 0), (int(self.design.intercept), 0)], constant_values=1
        )


def without_random_terms(formula: str, data: Data, prefix: str) -> tuple[str, list[RandomTerm]]:
    """The rest of a formula, and the terms such as `(x|g)`, `(x||g)` and `(1|a/b)` in it."""
    left, tilde, right = formula.rpartition("~")
    fixed, found = [], list[RandomTerm]()
    for piece in _split(right, "+"):
        bar = re.fullmatch(r"\((.*)\)\s*(-\s*1)?", piece, re.DOTALL)
        sides = _split(bar[1], "|") if bar and _is_balanced(bar[1]) else []
        if len(sides) < 2:
            fixed.append(piece)
            continue
        assert bar is not None
        fixed += ["0"] * bool(bar[2])
        if len(sides) > 3 or any(sides[1:-1]) or not (sides[0] and sides[-1]):
            raise ModelError(f"Write the random term {piece} like (1 + x | group).")
        design = design_for(sides[0], data)
        if not (design.intercept or design.names):
            raise ModelError(f"The random term {piece} has neither an intercept nor a predictor.")
        for columns in _groupings(sides[-1]):
            name = _unused(prefix + "_".join(columns), [term.name for term in found])
            found.append(
                RandomTerm(name, Grouping.of(columns, raw_columns(data)), design, len(sides) == 2)
            )
    return (f"{left}{tilde} {' + '.join(fixed) or 1}" if found else formula), found


def _unused(stem: str, taken: list[str]) -> str:
    names = (stem, *(f"{stem}_{number + 2}" for number in range(len(taken))))
    return next(name for name in names if name not in taken)


def _groupings(text: str) -> Iterator[tuple[str, ...]]:
    """`a/b` stands for `a` and for `a:b`."""
    nested = (tuple(name.strip("`") for name in _split(part, ":")) for part in _split(text, "/"))
    return accumulate(nested)


def _depths(text: str) -> list[int]:
    """How many brackets or quotes are open at each character."""
    bare = re.sub(r"`[^`]*`|'[^']*'|\"[^\"]*\"", lambda m: f"({'_' * (len(m[0]) - 2)})", text)
    return list(accumulate((each in "([{") - (each in ")]}") for each in bare))


def _is_balanced(text: str) -> bool:
    return min(_depths(text), default=0) >= 0


def _split(text: str, mark: str) -> list[str]:
    cuts = [i for i, depth in enumerate(_depths(text)) if text[i] == mark and not depth]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *cuts], [*cuts, len(text)], strict=True)]
