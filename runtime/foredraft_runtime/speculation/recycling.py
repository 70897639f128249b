"""Remembers the target's top candidates after each token, to offer them when that token comes again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

NUM_CANDIDATES = 5

Candidates = tuple[Sequence[int], Sequence[float]]


class RecycledCandidates:
    """The latest candidates by tenant and by the last one or two tokens, for at most `max_entries` keys."""

    def __init__(self, max_entries: int = 32_768) -> None:
        self._max_entries = max_entries
        self._entries: OrderedDict[tuple[bytes, int | None, int], Candidates] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def store(self, tenant: bytes, previous: int | None, token: int, candidates: Candidates) -> None:
        for key in ((tenant, previous, token), (tenant, None, token)):
            self._entries[key] = candidates
            self._entries.move_to_end(key)
        while len(self._entries) > self._max_entries:
            self._entries.popitem(last=False)

    def find(self, tenant: bytes, tail: tuple[int, ...]) -> tuple[int, Candidates] | None:
        """How many tokens of `tail` matched, and the candidates that followed them."""
        if len(tail) > 1 and (found := self._entries.get((tenant, tail[-2], tail[-1]))):
            return 2, found
        found = self._entries.get((tenant, None, tail[-1]))
        return (1, found) if found else None
