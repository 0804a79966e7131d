"""Rule-based parsing of a distance or a choice from a VLM's response, without another model.

An ambiguous response is a parse failure. It is never replaced by a guess or by 0.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from veridical.metrics.parsing.numerals import NUMBER, convert_words_to_digits, parse_number

ParseFailure = Literal["truncated", "refused", "ambiguous", "no answer"]
MAX_RESPONSE_CHARACTERS = 20_000
"""Only the end of a longer response is parsed."""
MAX_AGREEMENT_RATIO = 1.15
"""Lengths within this ratio are one value in two units, as in "1.5 m (5 feet)"."""

_UNITS = {
    r"millimet(?:er|re)s?|mm": 0.001,
    r"centimet(?:er|re)s?|cm": 0.01,
    r"decimet(?:er|re)s?|dm": 0.1,
    r"kilomet(?:er|re)s?|km": 1000.0,
    r"met(?:er|re)s?|m": 1.0,
    r"inch(?:es)?|in(?!\s+[a-z])|\"": 0.0254,
    r"feet|foot|ft|'": 0.3048,
    r"yards?|yds?": 0.9144,
    r"miles?": 1609.344,
}
UNIT = rf"(?:{'|'.join(_UNITS)})(?![a-z²³/^])"
_TERM = re.compile(rf"(?<![\w.])({NUMBER})(?:[ -]?({UNIT}))?")
_NON_LENGTH_NUMBER = re.compile(
    rf"""\b(?:region|box|object|point|step|image|area|label|mask)s?\s*[\[(<#_]?\s*\d+(?![.,]?\d)
        (?!\s*{UNIT})[\])>]?(?:\s+and\s+\[?\d\]?(?![.,]?\d)(?!\s*{UNIT}))?
    | [\[(]\s*\d[\d.]*(?:\s*,\s+\d[\d.]*|(?:,\d[\d.]*){{2,}})+\s*[\])]  # Coordinates.
    | \[\d\] | \b[23]-?d\b
    | ^[ ]*\d[.)]\s+(?=(?!{UNIT})[a-z])  # List numbering.
    """,
    re.VERBOSE | re.MULTILINE,
)
_REFUSAL = re.compile(
    r"\b(?:can ?not|can't|unable|not (?:be )?(?:possible|able)|impossible|no way|don't know"
    r"|don't have|not enough|insufficient|sorry|unknown)\b"
)
_CONCLUSION_CUE = re.compile(
    r"\b(?:answer|therefore|thus|hence|so|final(?:ly)?|distance|apart|estimate|guess|between)\b"
)
_FINAL_CUE = re.compile(r"\b(?:answer|therefore|thus|hence|so|final(?:ly)?|actually)\b|[=≈]")
_DIMENSION_SUFFIX = re.compile(
    r"\s*\)?\s*(?:tall|high|wide|long|deep|thick|(?:in )?(?:height|width)"
    r"|(?:away )?from (?:the )?(?:camera|viewer))"
)
_BOUND_PREFIX = re.compile(
    r"(?:\b(?:(?:more|less|greater|farther|further|closer) than|at (?:least|most)|over|under|not)"
    r"\s*|[<>]\s*|(?<![\w)])-)$"
)


class ParsedDistance(NamedTuple):
    """A distance in metres, or NaN and the reason that parsing failed."""

    metres: float
    why: ParseFailure | None = None


@dataclass(frozen=True)
class _Length:
    """A number in a response, its unit in metres (None if absent), and its character span."""

    number: float
    unit: float | None
    start: int
    end: int


def parse_distance(response: str, *, truncated: bool = False) -> ParsedDistance:
    """Parse the distance in `response`. The default unit is metres. A range yields its midpoint.

    >>> parse_distance("Region[0] is about 150 cm from Region[1].").metres
    1.5
    >>> tuple(parse_distance("I cannot tell."))
    (nan, 'refused')
    """
    if (answer := _extract_answer(response, truncated)) is None:
        return ParsedDistance(math.nan, "truncated")
    text = convert_words_to_digits(_NON_LENGTH_NUMBER.sub(" _ ", answer.lower()), UNIT)
    lengths = [term for term in _find_lengths(text) if not _DIMENSION_SUFFIX.match(text, term.end)]
    lengths = [term for term in lengths if term.unit] or [*_find_unitless(text, lengths)]

    if refusals := [*_REFUSAL.finditer(text)]:
        # Ignore lengths after a refusal ("doors are usually 2 m") until an estimate is offered.
        hedge = re.search(r"\b(?:but|however|guess|estimate)\b", text[refusals[0].end() :])
        refusal_end = refusals[0].end() + hedge.start() if hedge else len(text)
        lengths = [term for term in lengths if not refusals[0].start() < term.start < refusal_end]
    if not lengths:
        return ParsedDistance(math.nan, "refused" if refusals else "no answer")

    concluding = [term for term in lengths if _CONCLUSION_CUE.search(_get_sentence(text, term))]
    cues = [cue.start() for cue in _FINAL_CUE.finditer(text, 0, lengths[-1].start)]
    final = [term for term in lengths if cues and term.start > cues[-1]]
    for candidates in (lengths, concluding, final):
        metres = [term.number * (term.unit or 1) for term in candidates]
        if metres and max(metres) <= MAX_AGREEMENT_RATIO * min(metres):
            if _BOUND_PREFIX.search(text[: candidates[0].start][-20:]) or not metres[0] < 1e9:
                break
            return ParsedDistance(round(metres[0], 9))
    return ParsedDistance(math.nan, "ambiguous")


def parse_choice(response: str, *, truncated: bool = False) -> Literal["a", "b"] | None:
    """Parse which of the points A and B is closer according to `response`, or return None.

    >>> parse_choice("B."), parse_choice("Point A is farther than B."), parse_choice("A or B")
    ('b', 'b', None)
    """
    text = _extract_answer(response, truncated) or ""
    # "A" before a noun is the article.
    text = re.sub(
        r"\bA (?!is\b|and\b|or\b|appears|looks|seems|which\b|because\b)(?=[a-z])", "", text
    )
    text = re.sub(r"(?i)^\W*([ab])\W*$|\bpoint ([ab])\b", lambda m: (m[1] or m[2]).upper(), text)
    text = re.sub(r"(?i)\bred\b", "A", re.sub(r"(?i)\bblue\b", "B", text))
    choices = set(re.findall(r"(?i:answer)(?: is)?\W+([AB])\b(?! or| and)", text)[-1:])
    is_hedged = re.search(r"(?i)\b(?:whether|if|equal(?:ly)?|same)\b", text)
    claims = re.finditer(
        r"\b([AB])\b[^AB.,;]*?(\bnot |n't )?(?:the )?(?:(closer|nearer|closest|in front)|"
        r"(?:farther|further|farthest|behind))|(?:closer|nearer) (?:point|one) is\W+([AB])\b",
        "" if choices or is_hedged else text,
    )
    for claim in claims:
        is_closer = bool(claim[3]) != bool(claim[2])
        choices.add(claim[4] or (claim[1] if is_closer else "AB".replace(claim[1], "")))
    if not choices and not _REFUSAL.search(text.lower()):
        choices = set(re.findall(r"\b[AB]\b", text))
    return None if len(choices) != 1 else "a" if "A" in choices else "b"


def _extract_answer(response: str, truncated: bool) -> str | None:
    """Return the final answer in `response` as plain text, or None if it ends before one."""
    text = response[-MAX_RESPONSE_CHARACTERS:].translate(str.maketrans("’′”″“−–—", '\'\'"""---'))
    text = re.split(r"(?i)</think(?:ing)?>", text)[-1]
    if tagged := re.findall(r"(?is)<answer>((?:(?!<answer>).)*?)</answer>", text):
        text = tagged[-1]
    elif truncated or re.search(r"(?i)<(?:think(?:ing)?|answer)>", text):
        return None
    text = re.sub(r"\\(?:text|mathrm|textbf)\s*\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)
    if boxed := re.findall(r"\\boxed\s*\{([^{}]*)\}[\\)\]$ ]*([a-z]*)", text):
        inside, after = boxed[-1]
        text = f"{inside} {after}" if re.fullmatch(UNIT, after) else inside
    text = _extract_json_answer(text) or text
    text = text.replace(r"\approx", "≈").replace("''", '"')
    return re.sub(r"[ \t]+", " ", re.sub(r"\\[,;: ()\[\]]|[*$`~\u00a0\u202f]", " ", text))


def _extract_json_answer(text: str) -> str | None:
    for json_text in reversed(re.findall(r"\{[^{}]*\}", text)):
        try:
            fields = {key.lower(): value for key, value in json.loads(json_text).items()}
        except (ValueError, RecursionError):
            continue
        keywords = "dist", "answer", "value", "met", "closer"
        keys = (key for word in keywords for key in fields if word in key and "unit" not in key)
        if key := next(keys, None):
            units = [str(value) for name, value in fields.items() if "unit" in name]
            suffix = re.search(rf"(?:\b|_){UNIT}", key)
            unit = "".join(units[:1]) or (suffix[0].lstrip("_") if suffix else "")
            has_unit = re.search(r"[a-z'\"]\W*$", str(fields[key]))
            return f"{fields[key]} {'' if has_unit else unit}"
    return None


def _find_lengths(text: str) -> Iterator[_Length]:
    """Yield the numbers in `text`, merging those that form one length, such as 5'3" or a range."""
    pending = None
    for term in _TERM.finditer(text):
        length = _Length(parse_number(term[1]), _parse_unit(term[2] or ""), *term.span())
        merged = _merge_lengths(pending, length, text) if pending else None
        if pending and not merged:
            yield pending
        pending = merged or length
    if pending:
        yield pending


def _parse_unit(name: str) -> float | None:
    return next((metres for pattern, metres in _UNITS.items() if re.fullmatch(pattern, name)), None)


def _merge_lengths(first: _Length, second: _Length, text: str) -> _Length | None:
    separator, span = text[first.end : second.start].strip(), (first.start, second.end)
    is_between = separator == "and" and text[: first.start].endswith("between ")
    if separator in ("-", "to") or is_between:
        unit = second.unit or first.unit
        low, high = (term.number * (term.unit or unit or 1) for term in (first, second))
        if low <= high:
            return _Length((low + high) / 2 / (unit or 1), unit, *span)
    if separator in ("±", "+/-", "+-"):
        return _Length(first.number, first.unit or second.unit, *span)
    if separator in ("", "and", ",", "-") and first.unit in (0.3048, 1.0):
        subunit = 0.0254 if first.unit == 0.3048 else 0.01
        if second.unit == subunit or (not second.unit and not separator and first.unit == 0.3048):
            return _Length(first.number + second.number * subunit / first.unit, first.unit, *span)
    if separator == "or":  # Alternatives: `parse_distance` rejects an infinite length as ambiguous.
        return _Length(math.inf, second.unit, *span)
    return None


def _find_unitless(text: str, lengths: list[_Length]) -> Iterator[_Length]:
    """Yield the numbers that quantify nothing else, such as pixels. "In feet" sets their unit."""
    unit_match = re.search(rf"\bin ({UNIT})", text)
    unit = _parse_unit(unit_match[1]) if unit_match else None
    if not re.search(r"\bin (?:pixels|px|units)", text):
        for term in lengths:
            suffix = text[term.end : term.end + 12]
            if re.match(r" *(?:[.,;:!)\]\n]|$|apart|away|or so)", suffix):
                yield _Length(term.number, unit, term.start, term.end)


def _get_sentence(text: str, length: _Length) -> str:
    before = re.split(r"[.!?]\s|\n", text[max(0, length.start - 300) : length.start])[-1]
    return before + re.split(r"[.!?]\s|\n", text[length.start : length.end + 100])[0]
