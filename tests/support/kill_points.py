"""Runs commands in forked processes, and kills them at a given step, whatever the timing."""

import itertools
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from veridical.cli import main
from veridical.engine.journal import Journal

AUDIT_MODULES = [
    "kill_points",
    "fakes",
    "statsmodels.api",
    "veridical.cli.output",
    "veridical.workflows.audit",
]
TUNING_MODULES = ["veridical.workflows.tuning.training", "transformers.models.dpt.modeling_dpt"]


class KillPoint(NamedTuple):
    """The moment before an operation.

    Attributes:
        event: The audit event "open" or "os.rename", or "journal" for a write to the run's journal.
        pattern: A glob for the opened path, the rename's destination, or the unit's name.
        occurrence: Which match of `event` and `pattern` in this process, counted from 1.
    """

    event: str
    pattern: str = "*"
    occurrence: int = 1


def install_kill_hook(point):
    """Make this process send itself SIGKILL at `point`. An audit hook cannot be removed."""
    match_counter, add_to_journal = itertools.count(1), Journal.add

    def handle_event(event, arguments):
        if event != point.event:
            return
        target = str(arguments[1 if event == "os.rename" else 0])
        if fnmatch(target, point.pattern) and next(match_counter) == point.occurrence:
            os.kill(os.getpid(), signal.SIGKILL)

    def add_with_event(journal, result):
        sys.audit("journal", result.unit)
        add_to_journal(journal, result)

    Journal.add = add_with_event
    sys.addaudithook(handle_event)


def run_until_killed(arguments, point):
    install_kill_hook(point)
    raise SystemExit(main([*map(str, arguments)]))


_preloaded_modules = [*AUDIT_MODULES]


@contextmanager
def preload_torch():
    """Restart the fork server with torch imported once, instead of in every process."""
    multiprocessing.forkserver._forkserver._stop()
    _preloaded_modules.extend(TUNING_MODULES)
    try:
        yield
    finally:
        _preloaded_modules[:] = AUDIT_MODULES
        multiprocessing.forkserver._forkserver._stop()


def start_process(function, *arguments):
    """Fork a process from a server that has already imported the package."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_preloaded_modules])
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def wait_for_exit(process):
    process.join()
    return process.exitcode


def start_command(*arguments, kill_point=None, max_file_bytes=None, stderr_path=os.devnull):
    settings = dict(os.environ), kill_point, max_file_bytes, stderr_path
    return start_process(_run_main, [*map(str, arguments)], *settings)


def run_command(*arguments, **settings):
    """Run `start_command`, and return the exit code."""
    return wait_for_exit(start_command(*arguments, **settings))


def _run_main(arguments, environment, kill_point, max_file_bytes, stderr_path):
    os.environ.update(environment)
    if kill_point:
        install_kill_hook(kill_point)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Path(os.devnull).open("w") as sys.stdout, Path(stderr_path).open("w") as sys.stderr:
        raise SystemExit(main(arguments))
