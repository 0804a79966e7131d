"""The parsed MODEL argument, from which each adapter decides whether it handles the model."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from veridical.core.errors import InputError
from veridical.models import hub
from veridical.models.aliases import Alias


@dataclass(frozen=True)
class ModelSource:
    """A MODEL argument without its label.

    Attributes:
        text: The argument, with an alias replaced by its hub id.
        name: The default label.
        path: The resolved path, if the argument is a directory or was passed as a `Path`.
        is_hub_id: `text` has the form OWNER/NAME, and is not a directory.
        alias: The entry of `ALIASES` for `text`, if any.
    """

    text: str
    name: str
    path: Path | None = None
    is_hub_id: bool = False
    alias: Alias | None = None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config.json of a directory, or of a hub id without an alias. Empty if missing."""
        if self.path and (self.path / "config.json").is_file():
            return hub.read_config(self.path / "config.json")
        if self.is_hub_id and not self.alias:
            # `get_info` reports a failure later, or succeeds with `model.revision`.
            with suppress(InputError):
                directory = hub.download_metadata(self.text, None, ["config.json"])
                return hub.read_config(directory / "config.json")
        return {}
