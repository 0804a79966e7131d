"""The exceptions for expected failures."""

from veridical.core.redaction import redact_secrets, sanitize_message

MAX_MESSAGE_LENGTH = 300


class InputError(Exception):
    """Invalid usage or input. The command prints the message and exits with code 2."""

    def __str__(self) -> str:
        return redact_secrets(super().__str__())


class _StoredError(Exception):
    """An error whose message is stored, and therefore has no credentials or absolute paths."""

    def __str__(self) -> str:
        return sanitize_message(super().__str__())


class Skip(_StoredError):
    """One input cannot be tested, for a reason other than the model. The run continues.

    The input counts as unreadable, and fails a gate, unless the exception is `NotApplicable`.
    """


class NotApplicable(Skip):
    """The input is valid, but lacks what the probe measures, such as a wall. It fails no gate."""


class ModelFailure(_StoredError):
    """The model returned no valid output for one input. It counts towards `failure_rate`."""


def truncate_message(text: str) -> str:
    """Return the start of another program's message as one line, without credentials."""
    return " ".join(redact_secrets(text).split())[:MAX_MESSAGE_LENGTH]


def describe_error(error: BaseException) -> str:
    """Format an exception as one line: its type and the start of its message.

    >>> describe_error(ValueError("too big"))
    'ValueError: too big'
    """
    message = truncate_message(str(error))
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
