"""Finding a model's files, in a folder or on Hugging Face, and reading its settings.

Files from the hub go to its cache, where all those of one commit lie in one folder.
"""

import json
import re
from pathlib import Path
from typing import Any

from smoothjax._files.atomic import PathLike
from smoothjax._validation import import_extra

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Repository:
    """A folder, or a repository on Hugging Face.

    Attributes:
        revision: Once a file has been found, its commit, so that all files are from that one.
    """

    def __init__(self, name: PathLike, revision: str | None) -> None:
        folder = Path(name).expanduser()
        self._folder = folder if folder.is_dir() else None
        self._name = str(self._folder or name)
        self.revision = revision
        if self._folder is None and not (isinstance(name, str) and is_hub_name(name)):
            raise FileNotFoundError(f"{name} is neither a folder nor a name on Hugging Face.")
        if self._folder is not None and revision is not None:
            raise ValueError(f"`revision` is for a name on Hugging Face, but {name} is a folder.")

    def __str__(self) -> str:
        return self._name

    def find(self, *names: str) -> Path:
        """The first of these files that exists."""
        if self._folder is None:
            path = self._fetch(names)
        else:
            path = next(filter(Path.is_file, (self._folder / name for name in names)), None)
        if path is not None:
            return path
        message = f"{self} has no {' or '.join(names)}."
        if "safetensors" in names[0]:
            message += " Pickles, such as .bin files, are never read."
        raise FileNotFoundError(message)

    def _fetch(self, names: tuple[str, ...]) -> Path | None:
        hub = import_extra("huggingface_hub", "hub")
        # Cached files come first, so that a model that was fetched once loads offline.
        for name in names:
            cached = hub.try_to_load_from_cache(self._name, name, revision=self.revision)
            if isinstance(cached, str):
                return self._pinned_to(Path(cached), name)
        for name in names:
            try:
                fetched = hub.hf_hub_download(self._name, name, revision=self.revision)
            except hub.errors.LocalEntryNotFoundError as error:  # The file may well exist.
                raise OSError(
                    f"Cannot fetch {name} of {self}, at {self.revision or 'main'}, from Hugging "
                    "Face. Check the name, the revision and the connection, or pass a folder."
                ) from error
            except hub.errors.EntryNotFoundError:
                continue
            return self._pinned_to(Path(fetched), name)
        return None

    def _pinned_to(self, path: Path, name: str) -> Path:
        """Notes the commit of a cached file. The cache names a folder after it."""
        self.revision = path.parents[name.count("/")].name
        return path


def is_hub_name(name: str) -> bool:
    """Whether it has the form of a repository's name, and no file has it."""
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name).exists()


def read_config(path: Path) -> dict[str, Any]:
    """Reads a JSON object."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(config).__name__}.")
    return config
