"""`foredraft build`: from a config to an engine directory."""

from __future__ import annotations

import click

from foredraft.cli.runtime_options import backend_option


@click.command("build")
@click.argument("config")
@click.option("-o", "--output", metavar="DIR", help="Where to put the engine.  [default: in the cache]")
@backend_option
def command(config: str, output: str | None, backend: str) -> None:
    """Build CONFIG, a config file or Truss folder, and print the engine directory's path."""
    from foredraft.building import build

    click.echo(build(config, output, backend))
