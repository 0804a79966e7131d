"""The command-line interface: a thin wrapper around the Python API."""

import os
import sys
import traceback
from collections.abc import Sequence

import typer

from veridical.cli.commands import app
from veridical.core.errors import InputError
from veridical.core.redaction import redact_secrets, replace_unprintable

EXIT_BAD_INPUT, EXIT_UNEXPECTED, EXIT_INTERRUPTED = 2, 3, 130
ENVIRONMENT_DEFAULTS = {
    "OPENCV_FFMPEG_LOGLEVEL": "-8",  # A corrupt video is reported as a skipped input instead.
    "ORT_DISABLE_TELEMETRY": "1",  # Without it, an ONNX file has to run in a child process.
}
"""The command owns its process, so it may set these. The library does not."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    arguments = sys.argv[1:] if arguments is None else arguments
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        exit_code = app(list(arguments) or ["--help"], prog_name="veridical", standalone_mode=False)
    except InputError as error:
        return _report_error(str(error), EXIT_BAD_INPUT)
    except typer.TyperException as error:
        return _report_error(f"{error.format_message().rstrip('.')} (see --help)", EXIT_BAD_INPUT)
    except OSError as error:  # A full disk or a permission error needs no traceback.
        return _report_error(str(error), EXIT_UNEXPECTED)
    except Exception:
        print(redact_secrets(traceback.format_exc()), end="", file=sys.stderr)
        return EXIT_UNEXPECTED
    if exit_code == EXIT_INTERRUPTED:
        return _report_error("interrupted; completed work is saved", EXIT_INTERRUPTED)
    return int(exit_code or 0)


def _report_error(message: str, exit_code: int) -> int:
    print(f"veridical: {replace_unprintable(redact_secrets(message))}", file=sys.stderr)
    return exit_code
