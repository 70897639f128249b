"""Chooses the nodes worth verifying, across all the trees of a batch."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foredraft_runtime.speculation.tree import CandidateTree, Node

# Kernels work in tiles, so the price of one more row is judged over a few.
_TILE = 8
# Below this, a node costs more in bookkeeping than it returns.
MIN_PROBABILITY = 0.03


@dataclass(slots=True)
class Pick:
    tree: int
    node: Node
    # The probability that the node is accepted, which is the number of tokens it adds on average.
    probability: float


@dataclass(slots=True)
class Selection:
    picks: list[Pick]
    num_expected_tokens: float
    seconds: float
    # The cost of each further node.
    marginal_seconds: float


def best_first(trees: Sequence[CandidateTree], floor: float = 0.0) -> Iterator[Pick]:
    """Nodes by falling probability, down to `floor`. A node always comes after its parent."""
    heap: list[tuple[float, int, int, Node, int, float]] = []
    order = itertools.count()
    sizes = [0] * len(trees)

    def offer(tree: int, parent: Node, rank: int, reach: float) -> None:
        options = trees[tree].options(parent)
        if rank < len(options) and (probability := reach * options[rank][0]) >= floor:
            heapq.heappush(heap, (-probability, next(order), tree, parent, rank, reach))

    for index, tree in enumerate(trees):
        offer(index, tree.root, 0, 1.0)
    while heap:
        negated, _, index, parent, rank, reach = heapq.heappop(heap)
        if sizes[index] < trees[index].max_nodes:
            sizes[index] += 1
            node = parent.child(trees[index].options(parent)[rank][1])
            yield Pick(index, node, -negated)
            offer(index, parent, rank + 1, reach)
            offer(index, node, 0, -negated)


def select(trees: Sequence[CandidateTree], seconds: Sequence[float], spent: float) -> Selection:
    """The nodes that give the most tokens per second.

    `seconds[n]` is the cost of the target's pass with `n` nodes, and `spent` what drafting has taken.
    """
    limit = len(seconds) - 1
    num_tokens = best_tokens = float(len(trees))
    best_count, best_rate = 0, num_tokens / (seconds[0] + spent)
    picks: list[Pick] = []
    for count, pick in enumerate(itertools.islice(best_first(trees, floor=MIN_PROBABILITY), limit), 1):
        picks.append(pick)
        num_tokens += pick.probability
        rate = num_tokens / (seconds[count] + spent)
        if rate > best_rate:
            best_count, best_rate, best_tokens = count, rate, num_tokens
            continue
        # No later node is likelier than this one: stop if a tile of such nodes would still not pay.
        ahead = min(count + _TILE, limit)
        if (num_tokens + pick.probability * (ahead - count)) / (seconds[ahead] + spent) <= best_rate:
            break
    ahead = min(best_count + _TILE, limit)
    behind = max(ahead - _TILE, 0)
    marginal = (seconds[ahead] - seconds[behind]) / max(ahead - behind, 1)
    return Selection(picks[:best_count], best_tokens, seconds[best_count], marginal)
