"""Tokens a step on the held-out prompts, with the old drafter and with the new one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foredraft.training.traffic import Call, answer
from foredraft.training.workspace import Journal
from foredraft_runtime.api import Engine
from foredraft_runtime.core.errors import ForedraftError

# For each answer: the number of its call, its tokens, and the target's passes.
Counts = list[tuple[int, int, int]]

# Even the shortest run measures this far into one answer.
_MIN_TOKENS = 16
_MIN_GAIN = 1.02


@dataclass(frozen=True)
class Comparison:
    before: float
    after: float
    # Half the width of the 95% interval of `after / before`, from its spread over the prompts.
    margin: float | None
    num_prompts: int
    num_tokens: int

    @property
    def is_better(self) -> bool:
        gain = self.after / self.before
        return gain >= _MIN_GAIN and gain - (self.margin or 0) > 1


def count_steps(engine: Engine, calls: Sequence[Call], seconds: float, journal: Journal) -> Counts:
    numbers = {id(call): number for number, call in enumerate(calls)}
    counts = []
    for call, result in answer(engine, calls, seconds, _MIN_TOKENS):
        if result:
            counts.append((numbers[id(call)], result.usage.completion_tokens, result.usage.steps))
        if journal.is_report_due:
            journal.say(f"measuring: {len(counts)} of {len(calls)} prompts")
    if not counts:
        raise ForedraftError("the engine refused every held-out request", "see the warning above")
    return counts


def compare(engine: Engine, calls: Sequence[Call], before: Counts, journal: Journal) -> Comparison:
    """Runs the new drafter's engine over the very tokens that `before` was counted on."""
    again = [calls[number].changed(max_tokens=num_tokens) for number, num_tokens, _ in before]
    after = count_steps(engine, again, math.inf, journal)
    pairs = np.array([[before[number][1:], counts] for number, *counts in after], float)
    totals, count = pairs.sum(0), len(pairs)
    rates = totals[:, 0] / totals[:, 1]
    # The delta method: each prompt's part in the logarithm of the ratio.
    parts = (pairs / totals * [[-1, 1], [1, -1]]).sum((1, 2))
    margin = 2 * rates[1] / rates[0] * math.sqrt(count) * parts.std(ddof=1) if count > 1 else None
    return Comparison(float(rates[0]), float(rates[1]), margin and float(margin), count, int(totals[1, 0]))
