"""The public API, flags and routes, one fact a line. `python -m tests.release.surface` records new ones."""

import dataclasses
import inspect
from pathlib import Path

import click
from pydantic import BaseModel

import foredraft
from foredraft.cli.main import COMMANDS, main

RECORD = Path(__file__).with_name("surface.txt")
# Users are given these, and do not construct them.
GIVEN = {"Config", "Encoder", "Engine", "Plan", "Stream", "VerifyReport"}
PROTOCOLS = {"__aenter__", "__aiter__", "__call__", "__enter__", "__iter__", "__len__"}


def parameters(name, function):
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for index, parameter in enumerate(found):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({str(parameter).partition(':')[0]})"
            continue
        place = "by name" if parameter.kind is parameter.KEYWORD_ONLY else f"at {index}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {place}"


def is_ours(owner):
    return owner.__module__.startswith("foredraft")


def members(name, cls):
    for base in cls.__mro__[1:]:
        if base.__name__ in foredraft.__all__ or (issubclass(base, Exception) and not is_ours(base)):
            yield f"{name} is a {base.__name__}"
    if issubclass(cls, BaseModel):
        yield from (f"{name}.{field}" for field in cls.model_fields)
        return
    if dataclasses.is_dataclass(cls):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(cls) if field.name[0] != "_")
    if name not in GIVEN and inspect.isfunction(cls.__init__) and "Protocol" not in str(cls.__bases__):
        yield from parameters(name, cls.__init__)
    for member in vars(cls):
        if member[0] != "_" or member in PROTOCOLS:
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(cls, member)) and callable(value):
                yield from parameters(f"{name}.{member}", value)


def python_api():
    for name in foredraft.__all__:
        value = getattr(foredraft, name)
        yield name
        yield from (members if inspect.isclass(value) else parameters)(name, value)


def flags():
    for name in COMMANDS:
        yield f"foredraft {name}"
        for index, parameter in enumerate(main.get_command(None, name).params):
            if isinstance(parameter, click.Argument):
                yield f"foredraft {name} {parameter.name.upper()} at {index}"
                continue
            choices = getattr(parameter.type, "choices", ["VALUE" * (not parameter.is_flag)])
            for flag in [*parameter.opts, *parameter.secondary_opts]:
                yield from (f"foredraft {name} {flag} {choice}".strip() for choice in choices)


def routes():
    for route in foredraft.create_app(lambda: None).routes:
        yield from (f"{method} {route.path}" for method in route.methods)


def current():
    return {*python_api(), *flags(), *routes()}


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("\n".join(sorted(recorded() | current())) + "\n")
