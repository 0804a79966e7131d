"""Downloads a model's files from the Hugging Face hub, and reads their metadata."""

import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from veridical.core.errors import InputError, describe_error
from veridical.core.hashing import hash_file, hash_json

_telemetry_lock = threading.RLock()


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Turn off the hub client's telemetry within the context. It has no per-call argument."""
    from huggingface_hub import constants

    with _telemetry_lock:
        previous, constants.HF_HUB_DISABLE_TELEMETRY = constants.HF_HUB_DISABLE_TELEMETRY, True
        try:
            yield
        finally:
            constants.HF_HUB_DISABLE_TELEMETRY = previous


def download_metadata(hub_id: str, revision: str | None, patterns: Sequence[str] = ()) -> Path:
    """Download the model card and `patterns`. The returned directory is named after the commit."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return _download_files(hub_id, revision, ["README.md", *patterns], quiet=True)
    except InputError as error:
        # If the hub is unreachable, a cache that transformers filled lacks only the model card.
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            with suppress(InputError):
                return _download_files(hub_id, revision, list(patterns), quiet=True, offline=True)
        raise


def download_weights(hub_id: str, directory: Path, patterns: Sequence[str]) -> None:
    """Add `patterns` to the snapshot in `directory`, showing progress unless they are cached."""
    is_cached = any(file for pattern in patterns for file in directory.glob(pattern))
    _download_files(hub_id, directory.name, list(patterns), quiet=is_cached)


def _download_files(
    hub_id: str, revision: str | None, patterns: list[str], *, quiet: bool, offline: bool = False
) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils.tqdm import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        with disable_telemetry():
            directory = snapshot_download(
                hub_id,
                revision=revision,
                allow_patterns=patterns,
                tqdm_class=DisabledProgressBar if quiet else None,
                local_files_only=offline,
            )
    except (OSError, HFValidationError) as error:
        raise InputError(
            f"{hub_id} is not a directory, and cannot be downloaded from the hub "
            f"({describe_error(error)})"
        ) from error
    return Path(directory)


def hash_files(directory: Path, patterns: Iterable[str]) -> str:
    """Hash the files that match `patterns`, as the revision of a local checkpoint."""
    files = (file for pattern in patterns for file in directory.glob(pattern))
    return hash_json({file.relative_to(directory).as_posix(): hash_file(file) for file in files})


def read_licence(directory: Path) -> str | None:
    """Return the licence in the model card, if any."""
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(directory / "README.md") or {}
    except Exception:  # A missing or malformed model card must not prevent an audit.
        return None
    licence = metadata.get("license_name") or metadata.get("license")
    return str(licence) if licence else None


def read_config(file: Path) -> dict[str, Any]:
    """Read one of a model's JSON files."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError(f"{file.parent} has no readable {file.name}") from None
