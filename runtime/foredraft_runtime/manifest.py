"""The engine directory's manifest: the contract between the builder and the runtime."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from foredraft_runtime.settings import Backend, RuntimeSettings

FORMAT_VERSION = 1
MANIFEST_NAME = "foredraft.json"


class ModelEntry(BaseModel):
    """One built model. Its folder holds `config.json`, the tokenizer's files and the back end's weights."""

    model_config = ConfigDict(frozen=True)

    folder: str
    source: str
    repo: str
    revision: str | None = None
    architecture: str
    weight_format: str
    # Whatever else the back end's builder tells its loader.
    details: dict[str, Any] = Field(default_factory=dict)


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    foredraft_version: str
    backend: Backend
    target: ModelEntry
    draft: ModelEntry | None = None
    runtime: RuntimeSettings
    # Settings of the config that this engine does not honour as written.
    notices: list[str] = Field(default_factory=list)
    details: dict[str, Any] = Field(default_factory=dict)
    # Size in bytes by relative path, to tell a truncated copy from a whole one.
    files: dict[str, int] = Field(default_factory=dict)
