"""Keeps credentials out of messages and excerpts."""

from __future__ import annotations

import re

MASK = "***"

_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?#]{0,2048}[?#])[^\s\"'`]+")
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})")
_SIGNATURE = re.compile(r"(?i)((?:sig|signature|credential|token|accountkey)=)[^\s&;\"'`]+")
_SECRET_KEY = re.compile(r"(?i)(token|secret|password|passwd|credentials?|[_-]key|apikey|authorization)$")


def redact(text: str) -> str:
    """`text` without passwords and queries of URLs, or anything shaped like a well-known token."""
    text = _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(MASK, text))
    return _TOKEN.sub(MASK, _SIGNATURE.sub(rf"\1{MASK}", text))


def is_token(text: str) -> bool:
    return _TOKEN.search(text) is not None


def holds_secret(key: object) -> bool:
    """Whether everything under a key of this name is treated as secret."""
    return key in ("secrets", "environment_variables") or bool(_SECRET_KEY.search(str(key)))


def printable(text: str) -> str:
    """`text` with control characters replaced, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
