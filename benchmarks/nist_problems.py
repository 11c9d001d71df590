"""Reads NIST's nonlinear regression files (itl.nist.gov/div898/strd/nls/nls_main.shtml)."""

import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

FUNCTIONS = {"exp": jnp.exp, "cos": jnp.cos, "sin": jnp.sin, "arctan": jnp.arctan, "pi": np.pi}


class Problem(NamedTuple):
    name: str
    formula: str
    starts: np.ndarray
    certified: np.ndarray
    data: dict

    def mean(self, b, data):
        names = {f"b{i + 1}": b[i] for i in range(len(self.certified))}
        columns = {key: data[key] for key in self.data if key != "y"}
        return eval(self.formula, {"__builtins__": {}}, FUNCTIONS | names | columns)

    def digits(self, estimate):
        error = np.max(np.abs(np.asarray(estimate) / self.certified - 1))
        return -np.log10(max(error, 1e-11)) if np.isfinite(error) else 0.0


def read(path):
    text = path.read_text()
    response, formula = re.search(r"^ *(y|log\[y\]) += (.*?)\+ +e\s*$", text, re.S | re.M).groups()
    formula = " ".join(formula.replace("[", "(").replace("]", ")").split())
    table = np.array([row.split() for row in re.findall(r"^ *b\d+ += (.*)$", text, re.M)], float)
    header, *rows = text.rsplit("Data:", 1)[1].strip().splitlines()
    data = dict(zip(header.split(), np.loadtxt(rows).T, strict=True))
    if response != "y":
        data["y"] = np.log(data["y"])
    return Problem(path.stem, formula, table[:, :2].T, table[:, 2], data)


def read_all(folder):
    return [read(path) for path in sorted(Path(folder).glob("*.dat"))]
