"""The JSON Schema that editors use."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from foredraft.config.model import Config
from foredraft.config.sampling import OPTIONS

_TYPES = {int: "integer", float: "number", bool: "boolean"}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema(schema_generator=_Untitled)
    sections = schema["$defs"]
    # The models keep unknown keys, but an editor should underline them.
    for name, section in sections.items():
        section["additionalProperties"] = name == "ModelMetadata"
    v2_runtime = sections["RuntimeConfigurationV2"]["properties"]
    v2_runtime["gated_features"] = {"type": "object", "description": "An older name of `patch_kwargs`."}
    sections["ForedraftSettings"]["properties"]["sampling"] |= {
        "additionalProperties": False,
        "properties": {
            name: {"type": [_TYPES[kind.type], "null"]} if kind.type in _TYPES else {}
            for name, kind in OPTIONS.items()
        },
    }
    schema["properties"]["trt_llm"] = {
        "description": Config.model_fields["trt_llm"].description,
        "if": {"properties": {"inference_stack": {"const": "v2"}}, "required": ["inference_stack"]},
        "then": {"$ref": "#/$defs/TrtLlmV2"},
        "else": {"$ref": "#/$defs/TrtLlmV1"},
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
