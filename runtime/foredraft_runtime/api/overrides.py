"""Runtime settings that a caller changes at load."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from foredraft_runtime.errors import EngineLoadError
from foredraft_runtime.settings import RuntimeSettings, SpeculationSettings


def apply_overrides(settings: RuntimeSettings, overrides: Mapping[str, Any]) -> RuntimeSettings:
    """A mapping given for `speculation` or `sampling_defaults` changes only the keys that it has."""
    if not overrides:
        return settings
    values = settings.model_dump()
    for name, value in overrides.items():
        is_partial = isinstance(value, Mapping) and isinstance(values.get(name), dict)
        values[name] = {**values[name], **value} if is_partial else value
    try:
        return RuntimeSettings.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    path = [str(part) for part in problem["loc"]]
    name = ".".join(path)
    if problem["type"] != "extra_forbidden":
        raise EngineLoadError(f"`{name}` cannot be {problem['input']!r}", problem["msg"].lower())
    known = list((SpeculationSettings if len(path) > 1 else RuntimeSettings).model_fields)
    close = difflib.get_close_matches(path[-1], known, n=1)
    hint = f"did you mean `{close[0]}`?" if close else f"the settings are {', '.join(known)}"
    raise EngineLoadError(f"`{name}` is not a runtime setting", hint)
