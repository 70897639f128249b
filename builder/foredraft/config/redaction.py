"""Keeps credentials out of messages and excerpts."""

from __future__ import annotations

import re

MASK = "***"

_USER_INFO = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?#]{0,2048}[?#])[^\s\"'`]+")
_TOKEN = re.compile(r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})")
_SIGNATURE = re.compile(r"(?i)((?:sig|signature|credential|token|accountkey)=)[^\s&;\"'`]+")
_SECRET_KEY = re.compile(r"(?i)(token|secret|password|passwd|credentials?|[_-]key|apikey|authorization)$")
_ENTRY = re.compile(r"""([\w-]{1,80})["']?\s{0,80}[:=]\s{0,80}(?=\S)""")
_NOTHING = re.compile(r"(null|~|\{\}|true|false)?\s*")


def redact(text: str) -> str:
    """`text` without passwords and queries of URLs, or anything shaped like a well-known token."""
    text = _QUERY.sub(rf"\1{MASK}", _USER_INFO.sub(MASK, text))
    return _TOKEN.sub(MASK, _SIGNATURE.sub(rf"\1{MASK}", text))


def mask_line(line: str, holds_a_secret: bool = False) -> str:
    """A line of YAML or a comment, cut off where a secret's value starts."""
    text = line.rstrip("\r\n")
    entries = list(_ENTRY.finditer(text))
    secret = next((entry for entry in entries if holds_secret(entry[1])), None)
    if secret is not None and not _NOTHING.fullmatch(text, secret.end()):
        masked = text[: secret.end()] + MASK
    elif holds_a_secret and secret is None:
        key = re.match(r"""\s*(["']?[\w.-]+["']?:\s+)?""", text)
        masked = f"{key[0] if key else ''}{MASK}"
    else:
        masked = text
    return redact(masked) + line[len(text) :]


def is_token(text: str) -> bool:
    return _TOKEN.search(text) is not None


def holds_secret(key: object) -> bool:
    """Whether everything under a key of this name is treated as secret."""
    return key in ("secrets", "environment_variables") or bool(_SECRET_KEY.search(str(key)))


def printable(text: str) -> str:
    """`text` with control characters replaced, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)
