"""Top-k, top-p and min-p, each as a floor on the logits. Tokens that tie with the last one kept stay."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from foredraft_runtime.sampling.sampler import Logits, TokenIds

_LOWEST = float(np.finfo(np.float32).min)
# Most nuclei lie among the tokens that are at least this likely, relative to the best.
_HEAD_WEIGHT = 1e-3
_NUM_GROUPS = 1024


def best_ids(logits: Logits, k: int) -> TokenIds:
    """The `k` best ids and any that tie with the last, in the order of their ids, and none ruled out."""
    floor = _LOWEST
    if 4 * k <= _NUM_GROUPS <= len(logits) // 4:
        # At least k tokens reach the k-th best of the groups' maxima, and few others do.
        maxima = logits[: len(logits) // _NUM_GROUPS * _NUM_GROUPS].reshape(-1, _NUM_GROUPS).max(axis=0)
        floor = max(floor, float(np.partition(maxima, -k)[-k]))
    token_ids = np.flatnonzero(logits >= floor)
    if len(token_ids) > k:
        values = logits[token_ids]
        token_ids = token_ids[values >= np.partition(values, -k)[-k]]
    return token_ids


def ranked_ids(logits: Logits, k: int) -> TokenIds:
    """At most `k` ids, best first; of equals, the lower id comes first."""
    token_ids = best_ids(logits, k)
    return token_ids[np.argsort(-logits[token_ids], kind="stable")[:k]]


def truncate(logits: Logits, top_k: int, top_p: float, min_p: float) -> Logits:
    """Apply the three cuts in that order, each to what the one before has left."""
    if not top_k and top_p >= 1 and not min_p:
        return logits
    top = float(logits.max())
    if not math.isfinite(top):
        return logits
    token_ids = best_ids(logits, top_k) if top_k else None
    values = logits if token_ids is None else logits[token_ids]
    floor = _nucleus_floor(values, top, top_p) if top_p < 1 else _LOWEST
    if min_p:
        floor = max(floor, top + math.log(min_p))
    kept = np.flatnonzero(values >= floor) if token_ids is None else token_ids[values >= floor]
    result = np.full_like(logits, -np.inf)
    result[kept] = logits[kept]
    return result


def _nucleus_floor(logits: Logits, top: float, top_p: float) -> float:
    """The logit of the token at which the probability, summed from the best down, reaches `top_p`."""
    total = None
    if len(logits) > _NUM_GROUPS:
        weights = _weights(logits, top)
        total = float(weights.sum())
        near = np.flatnonzero(weights >= _HEAD_WEIGHT)
        if weights[near].sum() < top_p * total:
            # Together, the tokens under this bound weigh less than what the nucleus leaves out.
            near = np.flatnonzero(weights >= (1 - top_p) * total / len(logits))
        logits = logits[near]
    ordered = np.sort(logits)[::-1]
    sums = np.exp(ordered - top, dtype=np.float64).cumsum()
    index = sums.searchsorted(top_p * (total or sums[-1]))
    return max(float(ordered[min(int(index), len(ordered) - 1)]), _LOWEST)


def _weights(logits: Logits, top: float) -> Logits:
    weights: Logits = logits - np.float32(top)
    if weights.min() < -80:
        # Results under exp(-87) are subnormal and slow, and they add nothing to a sum of 1 or more.
        weights.clip(-80, 0, out=weights)
    return np.exp(weights, out=weights)


def log_normalizer(logits: Logits) -> float:
    """What to subtract from a logit to get its log-probability."""
    top = float(logits.max())
    return top + math.log(_weights(logits, top).sum()) if math.isfinite(top) else top


def softmax(logits: Logits) -> NDArray[np.float64]:
    probs: NDArray[np.float64] = np.exp(logits - logits.max()).astype(np.float64)
    probs /= probs.sum()
    return probs
