"""Turns what the drafters say about a token into the probability that the target will choose it."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence

from foredraft_runtime.speculation.recycling import Candidates
from foredraft_runtime.speculation.suffix import Matches

# Candidate token -> its features, each a name and a value from 0 to 1.
Evidence = dict[int, list[tuple[str, float]]]

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 24)
_LEARNING_RATE = 0.04
# The bias follows about the last 25 tokens.
_BIAS_DECAY = 0.96
_MAX_WEIGHT = 16.0


def _by_match_length(prefix: str, *weights: float) -> dict[str, float]:
    return {f"{prefix}{length}": weight for length, weight in zip(_MATCH_LENGTHS, weights, strict=True)}


# Starting values only, rounded from a fit to SmolLM2's answers to mixed prompts: every verified token
# corrects them. A name that begins with `+` applies where the draft model has read the node, which leaves
# the other sources less to tell.
_INITIAL_WEIGHTS = {
    "bias": -2.7,
    **_by_match_length("match", 0.0, 0.8, 1.7, 2.4, 3.3, 3.8, 5.5, 7.0),
    "repeated": 1.0,
    "outmatched": -0.4,
    "recycled1": 2.1,
    "recycled2": 2.6,
    "pool": 0.3,
    "+bias": -4.0,
    "+model": 7.3,
    "+first": -0.4,
    "+sure": 2.1,
    **_by_match_length("+match", -0.3, 0.0, 0.0, 0.1, 0.8, 1.5, 2.0, 2.4),
    "+repeated": -0.5,
    "+outmatched": 0.3,
    "+recycled1": 1.9,
    "+recycled2": 2.3,
    "+pool": 0.0,
}


def _strength(probability: float, floor: float) -> float:
    """A probability on a log scale, from 0 at `floor` to 1."""
    return 1 - math.log(probability) / math.log(floor) if probability > floor else 0.0


def gather_evidence(
    matches: Matches,
    recycled: tuple[int, Candidates] | None,
    pooled: Sequence[int],
    guesses: Candidates | None,
) -> Evidence:
    """Describe each token that any source proposes at one node. `guesses` are the draft model's."""
    mark = "" if guesses is None else "+"
    evidence: Evidence = {}
    if guesses is not None:
        for rank, (token, probability) in enumerate(zip(*guesses, strict=True)):
            evidence[token] = [("+model", _strength(probability, 0.003))]
            if rank == 0:
                evidence[token] += [("+first", 1.0), ("+sure", probability**8)]
    longest = max(matches.values(), default=(0, 0))[0]
    for token, (length, count) in matches.items():
        features = evidence.setdefault(token, [])
        features.append((f"{mark}match{_MATCH_LENGTHS[bisect_right(_MATCH_LENGTHS, length) - 1]}", 1.0))
        if count > 1:
            features.append((f"{mark}repeated", 1 - 1 / count))
        if length < longest:
            features.append((f"{mark}outmatched", 1.0))
    if recycled is not None:
        name = f"{mark}recycled{recycled[0]}"
        for token, probability in zip(*recycled[1], strict=True):
            if strength := _strength(probability, 0.01):
                evidence.setdefault(token, []).append((name, strength))
    for token in pooled:
        evidence.setdefault(token, []).append((f"{mark}pool", 1.0))
    for features in evidence.values():
        features.append((f"{mark}bias", 1.0))  # always last
    return evidence


class Calibration:
    """A multinomial logistic model over a node's candidates and "none of them", trained online."""

    def __init__(self) -> None:
        self.weights = dict(_INITIAL_WEIGHTS)
        self._information = {"bias": 2.5, "+bias": 2.0}

    def probabilities(self, evidence: Evidence) -> dict[int, float]:
        weights = self.weights
        odds = {
            token: math.exp(sum([weights[name] * value for name, value in features]))
            for token, features in evidence.items()
        }
        total = 1 + sum(odds.values())
        return {token: value / total for token, value in odds.items()}

    def learn(self, evidence: Evidence, chosen: int) -> None:
        probabilities = self.probabilities(evidence)
        for token, probability in probabilities.items():
            for name, value in evidence[token][:-1]:
                self._move(name, _LEARNING_RATE * ((token == chosen) - probability) * value)
        # Gradient steps shrink with the probabilities, and would take hundreds of tokens to give up on
        # useless drafts. So the bias takes Newton steps, which keep their size.
        bias, covered = next(iter(evidence.values()))[-1][0], sum(probabilities.values())
        self._information[bias] = max(self._information[bias] * _BIAS_DECAY + covered * (1 - covered), 0.7)
        self._move(bias, ((chosen in evidence) - covered) / self._information[bias])

    def _move(self, name: str, step: float) -> None:
        self.weights[name] = min(max(self.weights[name] + step, -_MAX_WEIGHT), _MAX_WEIGHT)
