"""Reads a config and reports every problem of its form in one pass."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from foredraft.config.document import Document
from foredraft.config.model import Config
from foredraft.config.reader import read_document


def load_config(path: str | os.PathLike[str]) -> Config:
    """Reads a config file or a Truss folder. Raises `ConfigError` with every problem of its form."""
    document, _ = read_document(Path(path))
    return _bind(document)


def config_from_dict(data: dict[str, Any], folder: str | os.PathLike[str] = ".") -> Config:
    """Like `load_config`, for a config held in memory; `folder` is what `LOCAL` is relative to."""
    return _bind(Document(data=data, folder=Path(folder).absolute()))


def _bind(document: Document) -> Config:
    config = Config.model_validate(document.data)
    config._document = document
    return config
