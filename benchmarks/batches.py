"""Fits a second on batches, beside vmapped JAX optimisers and a compiled loop.

`card.py` times them on a GPU. With `--no-loop` it needs only Optimistix besides estimax.
"""

import argparse
import warnings
from functools import partial

import jax
import numpy as np
from harness import geometric_mean, heading, race, row
from peers import Unconstrained, looped
from untuned import UNTUNED
from workloads import WORKLOADS

import estimax as ex

LOOPED = 200


def member(data, index):
    return {name: data[name][index] for name in data} if isinstance(data, dict) else data[index]


def rectangular(data):
    """Ragged data padded and masked, which is how one vmaps over them."""
    if not isinstance(data, list):
        return data, None
    mask = np.arange(max(map(len, data))) < np.array(list(map(len, data)))[:, None]
    padded = np.ones(mask.shape)
    padded[mask] = np.concatenate(data)
    return padded, mask * 1.0


def vmapped(solve, data, size):
    """Fits every data set, `size` at a time, from data that are already on the device."""
    compiled = jax.jit(jax.vmap(solve))
    given = rectangular(data)
    count = len(jax.tree.leaves(given)[0])
    chunks = [
        jax.tree.map(lambda a, i=i: jax.numpy.asarray(a[i : i + size]), given)
        for i in range(0, count, size)
    ]
    return lambda: jax.tree.map(lambda *parts: np.concatenate(parts), *map(compiled, chunks))


def agreement(fits, estimates):
    """The share of OK fits on which a peer is within a twentieth of a standard error."""
    count = len(estimates)
    near = np.abs(estimates - fits.optimum.estimate[:count]) < 0.05 * fits.errors[:count]
    return near.all(axis=1)[fits.ok[:count]].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-loop", action="store_true")
    parser.add_argument("--untuned", action="store_true", help="three other models, with no loop")
    parser.add_argument("--dtype", default="float64", help="of estimax; the peers use float64")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ex.FitWarning)

    heading(
        "Fits a second",
        "Workload",
        "estimax",
        "Optimistix",
        "optax",
        "Loop",
        "× JAX peer",
        "× loop",
        "Agree",
    )
    over_jax, over_loop = [], []
    for workload in UNTUNED if options.untuned else WORKLOADS:
        count, sample = workload.count, 2048
        data = workload.simulate(np.random.default_rng(0), count)
        flat, some = Unconstrained(workload.model), member(data, slice(sample))
        racers = [partial(ex.mle, workload.model, data, batch=True, dtype=options.dtype)]
        racers += [vmapped(solve, some, sample) for solve in (flat.optimistix, flat.optax)]
        if not (options.no_loop or options.untuned):
            fit = looped(workload)
            racers.append(
                lambda fit=fit, data=data: [
                    np.array([fit(member(data, i))[0] for i in range(LOOPED)])
                ]
            )
        times, (fits, *answers) = race(*racers)
        ours, *theirs = (
            n / t for n, t in zip([count, sample, sample, LOOPED], times, strict=False)
        )
        loop = theirs[2] if theirs[2:] else np.nan
        over_jax.append(ours / max(theirs[:2]))
        over_loop.append(ours / loop)
        agree = min(agreement(fits, answer[0]) for answer in answers)
        row(workload.name, ours, *theirs[:2], loop, over_jax[-1], over_loop[-1], f"{agree:.1%}")
    row("Geometric mean", "", "", "", "", geometric_mean(over_jax), geometric_mean(over_loop), "")


if __name__ == "__main__":
    main()
