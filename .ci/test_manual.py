"""Runs every example, every `python` block of the manual, and the examples in docstrings."""

import doctest
import os
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import numpyro
import pytest

import estimax

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run(script, folder):
    environment = os.environ | {"MPLBACKEND": "Agg"}
    subprocess.run([sys.executable, script], cwd=folder, env=environment, check=True)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example(example, tmp_path):
    run(example, tmp_path)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda path: path.name)
def test_page(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page)), encoding="utf-8")
    run("page.py", tmp_path)


def test_docstrings():
    names = {"ex": estimax, "jax": jax, "jnp": jax.numpy, "np": np, "numpyro": numpyro}
    names["dist"] = numpyro.distributions
    modules = pkgutil.walk_packages(estimax.__path__, "estimax.")
    results = [doctest.testmod(import_module(each.name), extraglobs=names) for each in modules]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
