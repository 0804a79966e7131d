"""Read TOML, JSON Lines and delimited tables, tolerating hand edits and spreadsheet exports."""

import csv
import json
import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from veridical.core.errors import InputError
from veridical.data.io.files import File, read_text

IMAGE_HEADINGS = {"image", "img", "photo", "frame", "file", "filename"}

NameMatcher = Callable[[str], str | None]
"""Maps a user-written image name to a unit name, or to None if there is no unique match."""


def read_toml(file: File) -> dict[str, Any]:
    """Read a TOML file."""
    try:
        return tomllib.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}") from None


def read_json_lines(file: File) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location (for error messages) and the JSON object of each non-empty line."""
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            location = f"{file}, line {line_number}"
            try:
                fields = dict(json.loads(line))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{location}: it is not a JSON object") from None
            yield location, fields


def read_table(
    file: File, is_header: Callable[[set[str]], bool], required_columns: str
) -> list[tuple[int, dict[str, str]]]:
    """Return the line number and the cells, by lower-case heading, of each non-empty row.

    Args:
        file: Delimited by commas, semicolons, tabs or pipes. A title may precede the header.
        is_header: Returns whether a row's lower-case cells are the header.
        required_columns: The column names to list in the error if no row is the header.
    """
    lines = read_text(file).splitlines()
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        candidates = ([cell.lower() for cell in row] for row in rows)
        try:
            if not (header := next((row for row in candidates if is_header(set(row))), None)):
                continue
            table = [(reader.line_num, row) for row in rows if any(row)]
        except csv.Error as error:
            raise InputError(f"{file}, line {reader.line_num}: {error}") from None
        for line, row in table:
            if any(row[len(header) :]):
                raise InputError(f"{file}, line {line}: more cells than the header has columns")
        padding = [""] * len(header)
        return [(line, dict(zip(header, row + padding, strict=False))) for line, row in table]
    raise InputError(f"{file} needs a header row with the columns {required_columns}")


def read_number(text: str, location: str) -> float:
    """Parse a non-negative number that has a decimal point or a decimal comma."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(f"{location}: {text} could be thousands or a decimal; omit the comma")
    if not re.fullmatch(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", text.lower()):
        raise InputError(f"{location}: {text!r} is not a number of 0 or more")
    return float(text.replace(",", "."))


def make_name_matcher(names: Iterable[tuple[str, str]]) -> NameMatcher:
    """Build a matcher from (unit name, file name) pairs.

    Matching ignores the extension, letter case and leading zeros (spreadsheets save 0001 as 1).
    A name that matches two units matches neither.
    """
    exact_names, names_by_key = set(), dict[str, str | None]()
    for name, filename in names:
        exact_names.add(name)
        for alias in {name, filename, name.rpartition(".")[0], filename.rpartition(".")[0]} - {""}:
            key = _make_match_key(alias)
            names_by_key[key] = name if names_by_key.get(key, name) == name else None
    return lambda text: text if text in exact_names else names_by_key.get(_make_match_key(text))


def normalize_label(text: str) -> str:
    """Apply NFKC normalisation and case folding, and strip trailing full stops."""
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def _make_match_key(name: str) -> str:
    return normalize_label(name).replace("\\", "/").lstrip("0")
