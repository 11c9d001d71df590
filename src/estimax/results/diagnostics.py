"""Rank-normalised R-hat and effective sample sizes (Vehtari et al. 2021).

ArviZ works these out one parameter at a time, and takes longer to import than a small model
takes to sample. Here they are vectorised over any leading axes, and tested against it.
"""

from functools import lru_cache

import numpy as np
from scipy import fft, special


def convergence(draws: np.ndarray) -> np.ndarray:
    """R-hat, bulk ESS and tail ESS, stacked on a first axis, for (..., chain, draw)."""
    half = draws.shape[-1] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=-2)
    scores, ordered = _normal_scores(split)
    count = ordered.shape[-1]
    median = (ordered[..., count // 2 - 1] + ordered[..., count // 2])[..., None, None] / 2
    with np.errstate(all="ignore"):
        rhat = np.maximum(_rhat(scores), _rhat(_normal_scores(np.abs(split - median))[0]))
        tails = [split <= ordered[..., int(q * (count - 1)), None, None] for q in (0.05, 0.95)]
        bulk, *tail = effective_size(np.stack([scores, *tails], dtype=np.float32))
    varies = ordered[..., 0] < ordered[..., -1]
    return np.where(varies, np.stack([rhat, bulk, np.minimum(*tail)]), np.nan)


def effective_size(chains: np.ndarray) -> np.ndarray:
    """Of the mean of (..., chain, draw), by Geyer's initial monotone sequence."""
    count, length = chains.shape[-2:]
    means = chains.mean(axis=-1, keepdims=True)
    size = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(chains - means, size)
    power = np.mean(spectrum.real**2 + spectrum.imag**2, axis=-2)
    covariance = fft.irfft(power, size)[..., : length - length % 2 - 2] / length
    within = covariance[..., :1] * length / (length - 1)
    pooled = covariance[..., :1] + (means.var(axis=-2, ddof=1) if count > 1 else 0)
    correlation = 1 - (within - covariance) / pooled
    correlation[..., 0] = 1
    pairs = correlation[..., ::2] + correlation[..., 1::2]
    kept = np.logical_and.accumulate(pairs > 0, axis=-1)
    time = 2 * np.sum(np.minimum.accumulate(pairs, axis=-1), axis=-1, where=kept) - 1
    ending = np.minimum(kept.sum(axis=-1, keepdims=True), pairs.shape[-1] - 1)
    time += np.maximum(np.take_along_axis(correlation[..., ::2], ending, axis=-1)[..., 0], 0)
    return count * length / np.maximum(time, 1 / np.log10(count * length))


def _normal_scores(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each draw's rank as a normal quantile, ties sharing their mean rank; and the sorted draws."""
    flat = chains.reshape(*chains.shape[:-2], -1)
    order = np.argsort(flat, axis=-1)
    ordered, index = np.take_along_axis(flat, order, axis=-1), np.arange(flat.shape[-1])
    rises = np.diff(ordered, axis=-1) > 0
    edge = np.ones((*flat.shape[:-1], 1), bool)
    first = np.maximum.accumulate(np.concatenate([edge, rises], axis=-1) * index, axis=-1)
    last = np.where(np.concatenate([rises, edge], axis=-1), index, len(index))
    last = np.minimum.accumulate(last[..., ::-1], axis=-1)[..., ::-1]
    scores = np.empty(flat.shape)
    np.put_along_axis(scores, order, _quantiles(len(index))[first + last], axis=-1)
    return scores.reshape(chains.shape), ordered


@lru_cache(maxsize=4)
def _quantiles(count: int) -> np.ndarray:
    """Blom's normal scores of every whole and half rank."""
    return special.ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))


def _rhat(chains: np.ndarray) -> np.ndarray:
    between = chains.mean(axis=-1).var(axis=-1, ddof=1)
    return np.sqrt(between / chains.var(axis=-1, ddof=1).mean(axis=-1) + 1 - 1 / chains.shape[-1])
