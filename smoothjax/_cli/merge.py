"""`smoothjax merge`."""

from pathlib import Path

import click

import smoothjax as sj
from smoothjax._cli.options import FILE


@click.command()
@click.argument("logs", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
@click.option("--out", type=FILE, required=True, help="The merged log.")
def merge(logs: tuple[str, ...], out: Path) -> None:
    """Join the logs of `certify --shard` into that of the unsplit run."""
    shards = [log for log in logs if not (log.endswith(".json") and log[:-5] in logs)]
    click.echo(sj.report(sj.merge_runs(shards, path=out)), nl=False)
