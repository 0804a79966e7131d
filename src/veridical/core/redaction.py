"""Removes credentials and absolute paths from text that is stored or shown."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

REDACTED = "[redacted]"
MIN_SECRET_LENGTH = 8
"""Local servers take placeholder keys such as "1", which a response may legitimately contain."""

_SECRET_NAME = re.compile(
    r"(?:key|token|secret|passw(?:or)?d|passphrase|credentials?|authorization|signature|cookie)"
    r"(?![a-z])|(?<![a-z])(?:auth|pass|pat|sig)(?![a-z])"
)
_CREDENTIAL = rf"[\w.~+/=%-]{{{MIN_SECRET_LENGTH},}}"
# Each pattern keeps its first group, and the rest of the match is the secret.
_SECRET_PATTERNS = [
    re.compile(r"(://)[^\s/'\"]+(?=@)"),
    re.compile(r"(?i)(authorization\\?['\"]?\s*[:=,]\s*b?\\?['\"]?(?:[a-z]+ +)?)" + _CREDENTIAL),
    re.compile(r"(?i)(\bbearer +)(?=[\w.~+/=%-]*\d)" + _CREDENTIAL),
    re.compile(
        r"(?i)((?:(?:api|access|secret|private|subscription)[_ -]?key|token|secret|passw(?:or)?d)"
        r"\\?['\"]?\s*[:=]\s*b?\\?['\"]?)(?!\[redacted])"
        rf"[^\s'\"\\&,;<>)}}]{{{MIN_SECRET_LENGTH},}}"
    ),
    re.compile(
        r"(?<![\w-])()(?:(?:sk|xai|glpat|nvapi|xox[a-z])-[\w*-]{16,}|AIza[\w-]{30,}"
        r"|(?:hf|gh[opsru]|gsk|r8|[sr]k_live)_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    ),
]
_QUERY_PARAMETER = re.compile(r"([?&])([\w.-]+)=[^\s&#'\"<>)]+")
_ABSOLUTE_PATH = re.compile(
    r"""(?<=['"])(?:/|[A-Za-z]:\\)[^'"\n]+(?=['"])"""
    r"""|(?:(?<![\w./\\~\]-])(?<!:(?=//))|(?<=file://))(?:/|[A-Za-z]:\\)[^\s'":,;()<>]+"""
)

_registered_secrets: set[str] = set()


def redact_secrets(text: str) -> str:
    """Replace the credentials in `text`. Truncate afterwards, since a partial one is not matched.

    These are the values of environment variables with secret-like names, the values that
    `redact_options` has seen, URL userinfo and query parameters, authorization headers, and the
    key formats of well-known services.

    >>> redact_secrets("401 for https://me:pw@example.org/v1?key=abc&size=2")
    '401 for https://[redacted]@example.org/v1?key=[redacted]&size=2'
    """
    values = [os.environ.get(name, "").strip() for name in os.environ if _is_secret_name(name)]
    secrets = {value for value in values if _is_secret_value(value)} | _registered_secrets
    for secret in sorted(secrets, key=len, reverse=True):
        for variant in (secret, quote(secret, safe="", errors="replace")):
            text = text.replace(variant, REDACTED)
    text = _QUERY_PARAMETER.sub(_redact_query_parameter, text)
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{REDACTED}", text)
    return text


def redact_options(value: Any, *, is_secret: bool = False) -> Any:
    """Return a copy of a JSON value without credentials, and register them for `redact_secrets`.

    Args:
        value: Any JSON value.
        is_secret: `value` is stored under a secret-like key, so all its strings are credentials.

    >>> redact_options({"extra": {"api_key": "abc", "max_tokens": 9}})
    {'extra': {'api_key': '[redacted]', 'max_tokens': 9}}
    """
    if isinstance(value, Mapping):
        return {
            name: redact_options(item, is_secret=is_secret or _is_secret_name(name))
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [redact_options(item, is_secret=is_secret) for item in value]
    if not isinstance(value, str):
        return value
    if is_secret and value:
        # A header's value starts with its scheme, and a server may echo the rest alone.
        _registered_secrets.update(filter(_is_secret_value, [value, value.rpartition(" ")[2]]))
        return REDACTED
    return redact_secrets(value)


def sanitize_message(text: str) -> str:
    """Redact the credentials in `text`, and shorten its absolute paths.

    A path becomes relative if it is under the working directory, and otherwise its last component.
    """
    return _ABSOLUTE_PATH.sub(lambda match: _shorten_path(match[0]), redact_secrets(text))


def replace_unprintable(text: str, replacement: str = " ") -> str:
    """Replace each line break, control code or other unprintable character in `text`."""
    return "".join(character if character.isprintable() else replacement for character in text)


@lru_cache(maxsize=1024)
def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _is_secret_value(value: str) -> bool:
    is_path = os.path.isabs(value) and os.path.exists(value)  # noqa: PTH110, PTH117 (never raise)
    return len(value) >= MIN_SECRET_LENGTH and not is_path


def _redact_query_parameter(match: re.Match[str]) -> str:
    separator, name = match.groups()
    return f"{separator}{name}={REDACTED}" if _is_secret_name(name) else match[0]


def _shorten_path(text: str) -> str:
    path = PurePath(text)
    with suppress(OSError, ValueError):
        # The path of a URL, such as /v1/depth, starts with no directory of this machine.
        if path.is_absolute() and len(path.parts) > 1 and Path(*path.parts[:2]).is_dir():
            if path == Path.home():
                return "~"
            if len(Path.cwd().parts) > 2 and path.is_relative_to(Path.cwd()):
                return str(path.relative_to(Path.cwd()))
            return f".../{path.name}"
    return text
