"""Locks and writes an output directory, without overwriting unrelated files."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from veridical.core.errors import InputError
from veridical.core.hashing import hash_json
from veridical.core.paths import WORK_DIRECTORY, is_empty_directory
from veridical.results.run import RECORD_FILE, read_stored
from veridical.results.schema import DirectoryRecord, RunRecord, StoredModel

RETRY_STATE_DIRECTORY = "retry-state"
"""Where a finished run with failed or unreadable inputs keeps its `STATE_FILES`."""
STATE_FILES = JOURNAL_FILE, CRASHES_FILE = "journal.jsonl", "crashes.json"
DATA_PARTS = ("data", "probes' inputs")
"""The parts of a run's identity that repairing an unreadable input changes."""


class RunDirectory:
    """An output directory that this process has locked.

    Attributes:
        work_directory: Holds the lock, the journal and the temporary cache of an unfinished run.
        keep_work_directory: Keep `work_directory` on release, so that a later process can resume.
    """

    def __init__(self, path: Path, record_name: str) -> None:
        self.path, self.work_directory, self._record_name = path, path / WORK_DIRECTORY, record_name
        self.keep_work_directory = True

    @contextmanager
    def write_atomically(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, and rename that file to `name` on success."""
        target, temp_path = self.path / name, self.work_directory / "draft"
        target.parent.mkdir(exist_ok=True)
        yield temp_path
        temp_path.replace(target)

    def write(self, name: str, content: bytes | StoredModel) -> None:
        """Write the file `name` atomically."""
        if isinstance(content, StoredModel):
            content = (content.model_dump_json(indent=2) + "\n").encode()
        with self.write_atomically(name) as temp_path:
            temp_path.write_bytes(content)

    def get_state_name(self, name: str) -> str:
        """Return the path of one of `STATE_FILES`, relative to the run directory."""
        is_retained = (self.path / RETRY_STATE_DIRECTORY / name).is_file()
        return f"{RETRY_STATE_DIRECTORY if is_retained else WORK_DIRECTORY}/{name}"

    def has_journal(self) -> bool:
        """Return whether an earlier process left a journal."""
        return (self.path / self.get_state_name(JOURNAL_FILE)).is_file()

    def finish_run(self, *, keep_state: bool) -> None:
        """Release the work directory, and keep `STATE_FILES` for a retry or delete them."""
        (directory := self.path / RETRY_STATE_DIRECTORY).mkdir(exist_ok=True)
        for name in STATE_FILES:
            if (source := self.path / self.get_state_name(name)).exists():
                if keep_state:
                    source.replace(directory / name)
                else:
                    source.unlink()
        with suppress(OSError):
            directory.rmdir()  # Only if it is empty.
        self.keep_work_directory = False

    def abandon(self) -> None:
        """Delete the record of a run without results, so that the directory can be reused."""
        (self.path / self._record_name).unlink(missing_ok=True)
        self.keep_work_directory = False


def get_default_directory(record: RunRecord, *, resume: bool) -> Path:
    """Return a path under `runs/` derived from the run's identity, so that a rerun finds it.

    If a model has no revision, return an unused path, or with `resume` the latest used one.
    """
    words = [*(model.label for model in record.models[:3]), Path(record.data.source).stem]
    slug = re.sub(r"[^\w.]+", "-", "-".join(words)).strip("-.")[:60]
    base = Path("runs") / f"{slug}-{hash_json(record.get_identity())[:6]}"
    if not _find_unversioned_model(record):
        return base
    latest, candidate, number = base, base, 1
    while candidate.exists():
        number += 1
        latest, candidate = candidate, base.with_name(f"{base.name}-{number}")
    return latest if resume else candidate


def lock_run_directory(
    path: Path, record: RunRecord, *, resume: bool
) -> AbstractContextManager[tuple[RunDirectory, RunRecord | None]]:
    """Lock `path` for a run. Continuing a run of a model with no revision requires `resume`.

    With `resume`, a previous run that has a journal may differ in `DATA_PARTS`. The caller must
    check that difference against the journal.
    """
    reuse_error = None
    if (label := _find_unversioned_model(record)) and not resume:
        reuse_error = (
            f"{path} holds a run of {label}, whose code may have changed since: "
            "pass --resume if it has not, or choose another --out"
        )
    may_be_repaired = resume and RunDirectory(path, RECORD_FILE).has_journal()
    return lock_directory(
        path, RECORD_FILE, record, reuse_error, DATA_PARTS if may_be_repaired else ()
    )


@contextmanager
def lock_directory[RecordT: DirectoryRecord](
    path: Path,
    record_name: str,
    record: RecordT,
    reuse_error: str | None = None,
    ignored_parts: Collection[str] = (),
) -> Iterator[tuple[RunDirectory, RecordT | None]]:
    """Lock a directory that is new, is empty, or holds a record with the same identity.

    Args:
        path: The directory.
        record_name: The file name of the record.
        record: Describes the job that will write to the directory.
        reuse_error: If set, the error to raise even if the identities match.
        ignored_parts: The parts of the identity that may differ.

    Yields:
        The directory, and its previous record if it has one.

    Raises:
        InputError: The directory holds anything else, or another process has locked it.
    """
    read_previous = partial(_read_previous, path, record_name, record, reuse_error, ignored_parts)
    read_previous()  # Validate before creating any file.
    is_new = not path.exists()
    lock = FileLock(path / WORK_DIRECTORY / "lock", timeout=0)
    try:
        (path / WORK_DIRECTORY).mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another {record.command} is writing to {path}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be written to: {error.strerror}") from None

    directory = RunDirectory(path, record_name)
    try:
        if (previous := read_previous()) is None:
            # The user deleted the visible files of an earlier run, so its state is stale.
            for stale in set(directory.work_directory.iterdir()) - {Path(lock.lock_file)}:
                if stale.is_dir():
                    shutil.rmtree(stale)
                else:
                    stale.unlink()
            directory.write(record_name, record)
        yield directory, previous
    finally:
        lock.release()
        if not directory.keep_work_directory:
            shutil.rmtree(directory.work_directory, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    path.rmdir()  # Only if it is empty.


def _read_previous[RecordT: DirectoryRecord](
    path: Path, name: str, record: RecordT, reuse_error: str | None, ignored_parts: Collection[str]
) -> RecordT | None:
    if not path.exists() or is_empty_directory(path):
        return None
    if not path.is_dir():
        raise InputError(f"{path} is a file: choose a directory for --out")
    if not (path / name).exists():
        raise InputError(f"{path} holds other files: choose a new or empty directory for --out")
    previous = read_stored(type(record), path / name)
    expected, actual = record.get_identity(), previous.get_identity()
    for part in expected | actual:
        if part not in ignored_parts and expected.get(part) != actual.get(part):
            raise InputError(
                f"{path} holds a {record.noun} that differs in its {part}: choose another --out"
            )
    if reuse_error:
        raise InputError(reuse_error)
    return previous


def _find_unversioned_model(record: RunRecord) -> str | None:
    return next((model.label for model in record.models if model.revision is None), None)
