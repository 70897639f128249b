"""Finds tool calls in text as it is generated.

The parser is a generator that pauses wherever it needs more text, so the result cannot depend on how the
text is cut into pieces. Whatever turns out not to be a call to an offered tool is handed back as content.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]

OPENERS = ("<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>")
CLOSERS = ("</tool_call>", "<|/tool_call|>")
ARGS = "[ARGS]"
_FUNCTION, _PARAMETER = "<function=", "<parameter="
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of call number `index`. Only its first delta has the name."""

    index: int
    name: str | None
    arguments: str


class ToolParser:
    """One answer's parser. `schemas` holds the parameters of each tool that was offered, by name."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]]) -> None:
        self._schemas = schemas
        self._text = ""
        self._at = 0
        self._is_closed = False
        self._num_calls = 0
        self._content: list[str] = []
        self._deltas: list[tuple[int, str | None, list[str]]] = []
        self._steps = self._answer()

    def feed(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        """The content and the parts of calls that are now certain."""
        self._text += text
        next(self._steps, None)
        content, self._content = "".join(self._content), []
        deltas, self._deltas = self._deltas, []
        return content, [ToolCallDelta(index, name, "".join(parts)) for index, name, parts in deltas]

    def finish(self) -> tuple[str, list[ToolCallDelta]]:
        """What was held back."""
        self._is_closed = True
        return self.feed("")

    def _answer(self) -> Waits[None]:
        # Space next to a call is part of its syntax. JSON without a marker is a call only at the start.
        is_start, follows_call = True, False
        while True:
            space = yield from self._space()
            start, num_calls = self._at, self._num_calls
            yield from self._calls(allow_bare=is_start)
            if self._num_calls > num_calls:
                follows_call = True
                continue
            self._at = start
            character = yield from self._next()
            if character or not follows_call:
                self._content.append(("" if follows_call and is_start else space) + character)
            if not character:
                return
            is_start = follows_call = False

    def _calls(self, *, allow_bare: bool) -> Waits[None]:
        """Read one marked group of calls, if there is one here."""
        is_marked = bool((yield from self._take(*OPENERS)))
        yield from self._space()
        if (yield from self._take(_FUNCTION)):
            yield from self._function()
        elif is_marked or allow_bare:
            is_list = yield from self._take("[")
            yield from self._space()
            if (yield from self._peek()) == "{":
                yield from self._objects(is_marked)
            elif is_marked and not is_list:
                yield from self._name_then_arguments()
            if is_list:
                yield from self._skip("]")
        yield from self._skip(*CLOSERS)

    def _objects(self, is_marked: bool) -> Waits[None]:
        end = self._at
        while (yield from self._object(is_marked)):
            end = self._at
            yield from self._skip(",", ";")
        self._at = end

    def _object(self, is_marked: bool) -> Waits[bool]:
        """`{"name": ..., "arguments": ...}`, with its keys in any order."""
        if not (yield from self._skip("{")):
            return False
        name: Any = None
        held: str | None = None
        has_begun = False
        while (yield from self._skip('"')):
            self._at -= 1
            key = _decode((yield from self._value()))
            if not (yield from self._skip(":")):
                break
            yield from self._space()
            if key in _ARGUMENT_KEYS and name and not has_begun and (yield from self._peek()) == "{":
                has_begun = True
                self._begin(name)
                yield from self._value(is_arguments=True)
            elif key in _ARGUMENT_KEYS:
                held = yield from self._value()
            elif key == "name":
                name = _decode((yield from self._value()))
                if not has_begun and (not isinstance(name, str) or name not in self._schemas):
                    return False
            elif is_marked or has_begun or key in ("type", "id"):
                yield from self._value()
            else:
                return False
            yield from self._skip(",")
        is_whole = yield from self._skip("}")
        if has_begun or not (is_whole and name and (is_marked or held)):
            return has_begun
        # Some models write the arguments as a string of JSON, as the API does.
        arguments = _decode(held or "null")
        self._begin(
            name, "{}" if arguments is None else arguments if isinstance(arguments, str) else held or ""
        )
        return True

    def _name_then_arguments(self) -> Waits[None]:
        """Mistral's `name[ARGS]{...}`."""
        name = yield from self._name()
        if name in self._schemas and (yield from self._take(ARGS)):
            self._begin(name)
            yield from self._space()
            yield from self._value(is_arguments=True)

    def _function(self) -> Waits[None]:
        """`<function=name>`, then JSON (Llama) or `<parameter=key>` elements (Qwen3-Coder)."""
        name = yield from self._name()
        if name not in self._schemas or not (yield from self._take(">")):
            return
        self._begin(name)
        yield from self._space()
        if (yield from self._peek()) == "{":
            yield from self._value(is_arguments=True)
        else:
            self._extend("{")
            separator = ""
            while (yield from self._skip(_PARAMETER)):
                key = yield from self._until(">")
                text = (yield from self._until("</parameter>")).removeprefix("\n").removesuffix("\n")
                pair = json.dumps({key: self._typed(name, key, text)}, ensure_ascii=False)
                self._extend(separator + pair[1:-1])
                separator = ", "
            self._extend("}")
        yield from self._skip("</function>")

    def _typed(self, name: str, key: str, text: str) -> Any:
        """An element's text is JSON, unless the schema asks for a string."""
        properties = self._schemas[name].get("properties")
        schema = properties.get(key) if isinstance(properties, Mapping) else None
        options = [schema, *schema.get("anyOf", ())] if isinstance(schema, Mapping) else []
        kinds = [str(option.get("type")) for option in options if isinstance(option, Mapping)]
        if any("string" in kind for kind in kinds):
            return text
        return _decode({"True": "true", "False": "false", "None": "null"}.get(text, text), otherwise=text)

    def _begin(self, name: str, arguments: str = "") -> None:
        self._deltas.append((self._num_calls, name, [arguments]))
        self._num_calls += 1

    def _extend(self, arguments: str) -> None:
        if not self._deltas:
            self._deltas.append((self._num_calls - 1, None, []))
        self._deltas[-1][2].append(arguments)

    def _value(self, *, is_arguments: bool = False) -> Waits[str]:
        """The text of one JSON value. Only its brackets and quotes are checked."""
        start, depth, in_string, is_escaped = self._at, 0, False, False
        while character := (yield from self._peek()):
            if not in_string and (character == "<" or (depth == 0 and character in ",}]")):
                break  # outside a string, `<` starts the closing tag of a call that the model left open
            self._at += 1
            if is_arguments:
                self._extend(character)
            if in_string:
                in_string = is_escaped or character != '"'
                is_escaped = character == "\\" and not is_escaped
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
            if depth == 0 and not in_string and character in '"}]':
                break
        return self._text[start : self._at]

    def _name(self) -> Waits[str]:
        start = self._at
        while (character := (yield from self._peek())) and (character.isalnum() or character in "_-.:/"):
            self._at += 1
        return self._text[start : self._at]

    def _until(self, end: str) -> Waits[str]:
        start = self._at
        while not (yield from self._take(end)):
            if not (yield from self._next()):
                return self._text[start:]
        return self._text[start : self._at - len(end)]

    def _skip(self, *literals: str) -> Waits[bool]:
        """Pass over space and one of `literals`, or stay put."""
        start = self._at
        yield from self._space()
        if (yield from self._take(*literals)):
            return True
        self._at = start
        return False

    def _take(self, *literals: str) -> Waits[str]:
        while True:
            for literal in literals:
                if self._text.startswith(literal, self._at):
                    self._at += len(literal)
                    return literal
            if self._is_closed or not self._may_become(literals):
                return ""
            yield

    def _may_become(self, literals: Sequence[str]) -> bool:
        return any(literal.startswith(self._text[self._at : self._at + len(literal)]) for literal in literals)

    def _space(self) -> Waits[str]:
        start = self._at
        while (yield from self._peek()).isspace():
            self._at += 1
        return self._text[start : self._at]

    def _next(self) -> Waits[str]:
        character = yield from self._peek()
        self._at += len(character)
        return character

    def _peek(self) -> Waits[str]:
        """The next character, or "" at the end of the answer."""
        while self._at == len(self._text) and not self._is_closed:
            yield
        return self._text[self._at : self._at + 1]


def _decode(text: str, otherwise: str | None = None) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return otherwise
