"""Reading and validation of the response files that the study page saves."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from veridical.core.errors import InputError
from veridical.core.options import Options
from veridical.data.io.files import (
    File,
    FileTree,
    get_natural_sort_key,
    read_text,
    sanitize_filename,
)
from veridical.stimuli.ordinal import Transform
from veridical.workflows.study.build import FLASH_MILLISECONDS

MAX_FILE_BYTES = 10**7
FLASH_TOLERANCE = 0.25


class TrialResponse(Options):
    """The response to one trial."""

    pair: str
    choice: Literal["left", "right"]
    """The chosen point, by its position in the unrotated image."""
    exposure: Literal["flash", "unlimited"]
    transform: Transform
    response_ms: NonNegativeFloat
    shown_ms: NonNegativeFloat | None = None
    """The measured duration of a flash."""
    interrupted: bool = False
    """The page was reloaded during this trial, so the image was shown twice."""


class ParticipantSession(Options):
    """One participant's response file."""

    format: Literal[1]
    study: str
    session: str = Field(min_length=1)
    mode: Literal["study", "game"]
    planned: PositiveInt
    answers: list[TrialResponse]


@dataclass(frozen=True)
class SessionCollection:
    """The valid sessions, each with only its valid responses.

    Attributes:
        exclusions: (file name, reason) for each excluded file or group of responses.
        incomplete_files: File names of incomplete sessions. Their responses are included.
    """

    sessions: list[ParticipantSession]
    file_count: int
    exclusions: list[tuple[str, str]]
    incomplete_files: list[str]


def read_sessions(path: Path, pair_ids: Collection[str]) -> SessionCollection:
    """Read the response file or directory at `path`, keeping valid responses to `pair_ids`."""
    files: dict[str, File] = {path.name: path}
    if not path.is_file():
        files = {key.partition("/")[2]: file for key, file in FileTree(path, "answers").items()}
    parsed, exclusions = list[tuple[str, ParticipantSession]](), list[tuple[str, str]]()
    for name in sorted(files, key=get_natural_sort_key):
        try:
            parsed.append((sanitize_filename(name), _read_session(files[name])))
        except InputError as error:
            exclusions.append((sanitize_filename(name), sanitize_filename(str(error))))

    session_ids, sessions, incomplete_files = set(), [], []
    # Longest first: a participant who saves midway and again at the end produces two files.
    for name, session in sorted(parsed, key=lambda item: -len(item[1].answers)):
        if session.session in session_ids:
            exclusions.append((name, "it duplicates a session in a file that is at least as long"))
            continue
        session_ids.add(session.session)
        checked = [*_check_responses(session, pair_ids)]
        for reason in dict.fromkeys(reason for _, reason in checked if reason):
            exclusions.append((name, f"responses were dropped because {reason}"))
        if not session.answers:
            exclusions.append((name, "it contains no responses"))
        if responses := [response for response, reason in checked if not reason]:
            sessions.append(session.model_copy(update={"answers": responses}))
            if len(session.answers) < session.planned:
                incomplete_files.append(name)
    return SessionCollection(sessions, len(files), exclusions, incomplete_files)


def _read_session(file: File) -> ParticipantSession:
    if file.suffix.lower() not in (".json", ".txt"):
        raise InputError("it is not a .json file")
    if (file.stat().st_size if isinstance(file, Path) else file.size) > MAX_FILE_BYTES:
        raise InputError(f"it exceeds {MAX_FILE_BYTES // 10**6} MB")
    try:
        fields = dict(json.loads(read_text(file)))
    except (ValueError, TypeError, RecursionError):
        raise InputError("it is not a valid JSON object") from None
    if not {"session", "answers"} <= fields.keys():
        raise InputError("it is not a response file of the study page")
    try:
        return ParticipantSession.parse(fields, prefix="")
    except InputError as error:
        raise InputError(f"it is malformed: {str(error)[:200]}") from None


def _check_responses(
    session: ParticipantSession, pair_ids: Collection[str]
) -> Iterator[tuple[TrialResponse, str | None]]:
    """Yield each response with the reason why it is invalid, or None."""
    answered_ids = set()
    for response in session.answers:
        timing_error = abs((response.shown_ms or 0) / FLASH_MILLISECONDS - 1)
        reason = None
        if response.pair not in pair_ids:
            reason = "their pair is not in the run"
        elif response.pair in answered_ids:
            reason = "their pair was already answered"
        elif response.exposure == "flash" and response.interrupted:
            reason = "their flash was shown twice"
        elif response.exposure == "flash" and timing_error > FLASH_TOLERANCE:
            reason = f"their flash was not within {FLASH_TOLERANCE:.0%} of {FLASH_MILLISECONDS} ms"
        yield response, reason
        answered_ids.add(response.pair)
