"""`foredraft migrate`."""

from __future__ import annotations

import click


@click.command("migrate")
@click.argument("config")
@click.option("--write", is_flag=True, help="Change the file, instead of printing a diff.")
def command(config: str, write: bool) -> None:
    """Update an old Truss config, or convert an eole inference YAML."""
    from foredraft.config.migration import migrate

    migration = migrate(config)
    for change in migration.changes:
        click.echo(change, err=True)
    if not migration.changes:
        click.echo(f"{migration.path} needs no migration", err=True)
    elif write:
        backup = migration.write()
        click.echo(f"wrote {migration.path}" + (f"; the original is {backup}" if backup else ""), err=True)
        click.echo("hint: `foredraft check` shows what is left to decide", err=True)
    else:
        click.echo(migration.diff(), nl=False)
        click.echo("hint: add `--write` to make these changes", err=True)
