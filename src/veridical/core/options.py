"""Typed, immutable options that are set by name from the command line or Python."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from veridical.core.errors import InputError

Settings = Mapping[str, Mapping[str, Any]]
"""Option values by group: "data", a probe's name, "model" or "model.LABEL"."""


def _parse_size(value: object) -> object:
    if not isinstance(value, int | str):
        return value
    if not (sides := re.fullmatch(r"(\d+)(?:x(\d+))?", str(value).lower())):
        raise ValueError("expected an integer or WIDTHxHEIGHT, such as 384 or 640x480")
    return sides[2] or sides[1], sides[1]


_Side = Annotated[int, Field(ge=1, le=8192)]
ImageSize = Annotated[tuple[_Side, _Side], BeforeValidator(_parse_size)]
"""(rows, columns), parsed from that pair, a square's side, or the string WIDTHxHEIGHT."""


def _parse_list(value: object) -> object:
    if isinstance(value, int | float):
        return [value]
    return re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else value


COMMA_SEPARATED = BeforeValidator(_parse_list)
"""Parses a tuple field from a string such as `5,10,15`."""


class Options(BaseModel):
    """A group of options. A field's docstring is its help text in `veridical list`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        validate_by_name=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], *, prefix: str) -> Self:
        """Validate user-supplied option values.

        Args:
            values: By option name, in any letter case, with hyphens or underscores.
            prefix: The prefix of option names in error messages, such as `"collapse."`.

        Raises:
            InputError: An option is unknown, missing or invalid. Only the first is reported.
        """
        aliases = {field.validation_alias: name for name, field in cls.model_fields.items()}
        normalized = {normalize_option_name(name): value for name, value in values.items()}
        try:
            return cls.model_validate({aliases.get(k, k): v for k, v in normalized.items()})
        except ValidationError as error:
            # A misspelt name also causes a missing-field error, so report it first.
            detail = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        name = ".".join(str(part) for part in detail["loc"])
        reason = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            hint = suggest_name(name, cls.model_fields) if len(detail["loc"]) == 1 else "remove it"
            raise InputError(f"{prefix}{name} is not an option; {hint}")
        if detail["type"] == "missing":
            raise InputError(f"{prefix}{name} is required")
        if not name:
            raise InputError(f"{prefix.rstrip('.: ')}: {reason}")
        raise InputError(f"{prefix}{name} = {detail['input']!r}: {reason[0].lower()}{reason[1:]}")

    def with_overrides(self, values: Mapping[str, Any], *, prefix: str) -> Self:
        """Return a copy with `values` applied, validated as in `parse`."""
        return self.parse(self.model_dump(exclude_unset=True) | dict(values), prefix=prefix)


def group_options(options: Mapping[str, Any]) -> Settings:
    """Convert `{"GROUP.NAME": value}`, as `--set` takes it, to `{GROUP: {NAME: value}}`."""
    settings: dict[str, dict[str, Any]] = {}
    for key, value in options.items():
        group, _, name = key.rpartition(".")
        if not (group and name):
            raise InputError(f"{key} has no prefix: use PROBE.{key}, model.{key} or data.{key}")
        settings.setdefault(group, {})[normalize_option_name(name)] = value
    return settings


def check_option_groups(
    settings: Settings, groups: Iterable[str], *, allow_models: bool = True
) -> None:
    """Reject option groups other than `groups`, "data" and, optionally, those of models."""
    allowed = [*groups, "data", "model"] if allow_models else [*groups, "data"]
    for group in settings:
        if group not in allowed and not (allow_models and group.startswith("model.")):
            hint = suggest_name(group, allowed)
            raise InputError(f"options are set for {group}, which is not in this run; {hint}")


def parse_amount(text: str) -> float | None:
    """Parse a number or a percentage. Return None if `text` is neither.

    >>> parse_amount("0.1"), parse_amount("90%"), parse_amount("nan")
    (0.1, 0.9, None)
    """
    match = re.fullmatch(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*", text.lower())
    return float(match[1]) / (100 if match[2] else 1) if match else None


def normalize_option_name(name: str) -> str:
    """Convert an option name to its field name."""
    return name.lower().replace("-", "_")


def suggest_name(name: str, candidates: Iterable[str], *, fallback: str = "") -> str:
    """Return a hint with the closest of `candidates`, or else `fallback` or a list of them.

    >>> suggest_name("colapse", ["collapse", "ladder"])
    'did you mean collapse?'
    """
    choices = list(candidates)
    if matches := get_close_matches(name, choices, n=1):
        return f"did you mean {matches[0]}?"
    return fallback or (f"choose from {', '.join(choices)}" if choices else "there are none")
