"""Records the units in flight, so that the next process can attribute a crash to them."""

import faulthandler
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from veridical.results.run import read_stored
from veridical.results.run_directory import CRASHES_FILE, RunDirectory
from veridical.results.schema import StoredModel

MAX_CRASH_COUNT = 2
"""The first crash may be a user's or a scheduler's SIGKILL. At the second, the unit ran alone."""


class _Crash(StoredModel):
    """The crashes during one unit, and the signal of the last one if it was a fault."""

    count: int = 0
    signal_name: str | None = None


class _Crashes(StoredModel):
    by_model: dict[str, dict[str, _Crash]]


class CrashLog:
    """The process crashes of one run, by model label and unit name."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._lock = directory, threading.Lock()
        self._in_flight_path = directory.work_directory / "in-flight.json"
        self._dump_path = directory.work_directory / "fault-dump.txt"
        self._active_counts = Counter[tuple[str, str]]()
        path = directory.path / directory.get_state_name(CRASHES_FILE)
        self._crashes = read_stored(_Crashes, path) if path.exists() else _Crashes(by_model={})
        interrupted_units, signal_name = self._read_last_crash()
        self._file = self._in_flight_path.open("wb", buffering=0)
        for label, unit in interrupted_units:
            crashes = self._crashes.by_model.setdefault(label, {})
            count = crashes.get(unit, _Crash()).count + 1
            crashes[unit] = _Crash(count=count, signal_name=signal_name)
        if interrupted_units:
            self._save_crashes()

    def update_activity(self, label: str, unit: str, change: int) -> None:
        """Record that a request of `unit` enters (`change` is 1) or leaves (-1) the model."""
        with self._lock, suppress(OSError, ValueError):
            self._active_counts += Counter({(label, unit): change})
            # Only the first line is read, so one write replaces the contents.
            self._file.seek(0)
            self._file.write(json.dumps([*self._active_counts]).encode() + b"\n")

    def is_suspect(self, label: str, unit: str) -> bool:
        """Return whether a process died during `unit`, which has not completed since."""
        return unit in self._crashes.by_model.get(label, {})

    def get_failure(self, label: str, unit: str, *, is_retry: bool) -> str | None:
        """Return the failure to record for a suspect unit, or None if it is to run again.

        A kill can be caused by other jobs' memory use, so `is_retry` allows one more attempt.
        """
        crash = self._crashes.by_model[label][unit]
        if crash.count < MAX_CRASH_COUNT + (is_retry and not crash.signal_name):
            return None
        cause = crash.signal_name or "exited or was killed, possibly out of memory"
        return f"crashed the process {crash.count} times ({cause})"

    @contextmanager
    def isolate_unit(self, label: str, unit: str) -> Iterator[None]:
        """Capture any fatal signal while a suspect unit runs, and clear the unit if it ends."""
        is_enabled = faulthandler.is_enabled()  # The host program's handler could not be restored.
        with self._dump_path.open("wb", buffering=0) as dump_file:
            # The model's thread may keep running while another thread handles the signal.
            dump_file.write(json.dumps([[label, unit]]).encode() + b"\n")
            if not is_enabled:
                faulthandler.enable(dump_file, all_threads=False)
            try:
                yield
            finally:
                if not is_enabled:
                    faulthandler.disable()
        self._dump_path.unlink()
        del self._crashes.by_model[label][unit]
        self._save_crashes()

    def close(self) -> None:
        """Record that this process did not die in the model."""
        with self._lock:
            self._file.close()
        self._in_flight_path.unlink(missing_ok=True)

    def _read_last_crash(self) -> tuple[list[list[str]], str | None]:
        units, match = [], None
        with suppress(OSError, ValueError):
            units = json.loads(self._in_flight_path.read_bytes().partition(b"\n")[0])
        with suppress(OSError, ValueError):
            dump = self._dump_path.read_text(errors="replace")
            if match := re.search(r"Fatal Python error: (.+)", dump):
                units = json.loads(dump.partition("\n")[0])
        self._dump_path.unlink(missing_ok=True)
        return units, match[1] if match else None

    def _save_crashes(self) -> None:
        self._directory.write(self._directory.get_state_name(CRASHES_FILE), self._crashes)
