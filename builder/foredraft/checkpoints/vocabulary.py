"""Whether two models give the same ids to the same tokens. Equal sizes prove nothing."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's tokens by id or, for a model of the shipped table, only the name of its family."""

    tokens: dict[int, str] = field(default_factory=dict, repr=False)
    # Ids of special and other added tokens, which fine-tunes often rename.
    added_ids: frozenset[int] = field(default=frozenset(), repr=False)
    family: str | None = None


@dataclass(frozen=True)
class Comparison:
    # `close`: every ordinary token that both have is the same, so drafts still mean what they say.
    verdict: Literal["same", "close", "different", "unknown"]
    detail: str = ""


def read_vocabulary(folder: Path) -> Vocabulary | None:
    """`None` if the folder has no readable `tokenizer.json` or `vocab.json`."""
    try:
        if (folder / "tokenizer.json").is_file():
            document = json.loads((folder / "tokenizer.json").read_bytes())
            listed, added_tokens = document["model"]["vocab"], document.get("added_tokens") or []
        else:
            listed, added_tokens = json.loads((folder / "vocab.json").read_bytes()), []
        if isinstance(listed, dict):
            tokens = {int(token_id): token for token, token_id in listed.items()}
        else:  # A unigram model lists (token, score) in order of id.
            tokens = {token_id: str(entry[0]) for token_id, entry in enumerate(listed)}
        added = {int(entry["id"]): str(entry["content"]) for entry in added_tokens}
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    return Vocabulary(tokens | added, frozenset(added)) if tokens else None


def compare_vocabularies(target: Vocabulary | None, draft: Vocabulary | None) -> Comparison:
    if target and draft and target.tokens and draft.tokens:
        return _compare_tokens(target, draft)
    if target and draft and target.family and draft.family:
        if target.family == draft.family:
            return Comparison("same")
        return Comparison("different", f"{draft.family} against {target.family}")
    return Comparison("unknown")


def _compare_tokens(target: Vocabulary, draft: Vocabulary) -> Comparison:
    if target.tokens == draft.tokens:
        return Comparison("same")
    common_ids = sorted(target.tokens.keys() & draft.tokens.keys())
    changed_ids = [i for i in common_ids if target.tokens[i] != draft.tokens[i]]
    added_ids = target.added_ids | draft.added_ids
    ordinary_ids = [i for i in changed_ids if i not in added_ids]
    if changed_ids:
        first = (ordinary_ids or changed_ids)[0]
        detail = (
            f"id {first} is {target.tokens[first]!r} in the target and {draft.tokens[first]!r} in the draft"
        )
        if len(changed_ids) > 1:
            detail += f" ({len(changed_ids):,} ids differ)"
        return Comparison("different" if ordinary_ids else "close", detail)
    return Comparison(
        "close", f"the target has {len(target.tokens):,} tokens, the draft {len(draft.tokens):,}"
    )
