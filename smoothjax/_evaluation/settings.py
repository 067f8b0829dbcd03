"""The settings of a run, as they are stored beside its log."""

from pathlib import Path
from typing import Any

from smoothjax._storage import Format

RUN_FORMAT = Format("smoothjax run", 1)


def settings_path(log: Path) -> Path:
    """`run.tsv` keeps its settings in `run.tsv.json`."""
    return log.with_name(log.name + ".json")


def read_settings(log: Path) -> dict[str, Any]:
    """The settings of a log, or nothing if it has none."""
    path = settings_path(log)
    return RUN_FORMAT.parse(path.read_bytes(), path) if path.exists() else {}
