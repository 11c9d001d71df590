"""Keeps data as they were, or notices that they were changed in place."""

import math
from collections.abc import Iterable, Mapping

import narwhals.stable.v2 as nw
import numpy as np
from xxhash import xxh3_64_intdigest

from estimax.data.index import index_of
from estimax.types import Data, Sliceable

MOST_COPIED = 2**20  # bytes. Results often outnumber their data sets, so larger arrays are shared
_IN_MEMORY, _LAZY = 2**17, 2**22  # numbers in a block; lazy arrays are stored in large chunks


class Seal:
    """Checksums of an array in blocks of rows, so that a few rows can be checked quickly."""

    def __init__(self, values: Sliceable):
        size = _IN_MEMORY if isinstance(values, np.ndarray) else _LAZY
        self._values, self._shape = values, values.shape
        self._rows = max(size // max(math.prod(values.shape[1:]), 1), 1)
        self._sums = list(map(self._checksum, range(-(-values.shape[0] // self._rows))))

    def is_intact(self, rows: np.ndarray | None = None) -> bool:
        blocks: Iterable[int] = (
            range(len(self._sums)) if rows is None else np.unique(rows // self._rows).tolist()
        )
        return self._values.shape == self._shape and all(
            self._checksum(block) == self._sums[block] for block in blocks
        )

    def _checksum(self, block: int) -> int:
        rows = np.asarray(self._values[block * self._rows : (block + 1) * self._rows])
        return xxh3_64_intdigest(rows.ravel("K").view(np.uint8).data)


def detached(data: Data, most: float = MOST_COPIED) -> Data:
    """`data`, out of reach of later changes to its tables and to its arrays of up to `most` bytes.

    The copies of tables share their memory until one of them is written to.
    """
    if isinstance(data, np.ndarray):
        return data.copy("K") if data.nbytes <= most else data
    if isinstance(data, Mapping):
        return {name: detached(data[name], most) for name in data}
    if isinstance(data, list):
        return data.copy()
    if index_of(data) is not None:
        return data.copy(deep=False)
    is_polars = nw.dependencies.is_polars_dataframe(data) or nw.dependencies.is_polars_series(data)
    return data.clone() if is_polars else data
