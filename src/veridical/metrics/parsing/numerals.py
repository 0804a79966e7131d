"""Parsing of numbers written in words, with separators, or as fractions."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = {word: number for number, word in enumerate(_SMALL.split())}
WORDS |= {word: 20 + 10 * number for number, word in enumerate(_TENS.split())}
SCALES = {"hundred": 100, "thousand": 1000}
FRACTIONS = {"½": " 1/2", "¼": " 1/4", "¾": " 3/4"}

_THOUSANDS = r"[1-9]\d{0,2}(?:[, ]\d{3})+(?!\d)(?:\.\d+)?"
_DOTTED = r"[1-9]\d{0,2}(?:\.\d{3})+,\d+"
NUMBER = rf"(?:\d+ )?\d+/[1-9]\d*|{_THOUSANDS}|{_DOTTED}|(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d\d?)?"
"""Matches the formats that `parse_number` accepts."""

_WORD = rf"(?:{'|'.join([*WORDS, *SCALES])})\b"
_PHRASE = rf"\b{_WORD}(?:(?:[ -]|(?<=hundred) and | point ){_WORD}){{0,8}}"


def parse_number(number: str) -> float:
    """Parse `number`. A comma is a thousands separator before exactly 3 digits, else a decimal.

    >>> [*map(parse_number, ["1,200", "1,25", "0,125", "1.200,5", "1 1/2"])]
    [1200.0, 1.25, 0.125, 1200.5, 1.5]
    """
    if fraction := re.fullmatch(r"(?:(\d+) )?(\d+)/(\d+)", number):
        return float(fraction[1] or 0) + float(fraction[2]) / float(fraction[3])
    if re.fullmatch(_THOUSANDS, number):
        return float(re.sub("[, ]", "", number))
    return float((number.replace(".", "") if "," in number else number).replace(",", "."))


def convert_words_to_digits(text: str, unit: str) -> str:
    """Rewrite the lengths in lower-case `text` as digits. `unit` is a regex for their units.

    >>> text = "the one is a metre and a half, or twenty-five point five metres"
    >>> convert_words_to_digits(text, "metres?")
    'the one is 1.5 metre, or 25.5 metres'
    """
    text = text.translate(str.maketrans(FRACTIONS))
    unit = rf"(?=[a-z]{{2}})(?:{unit})"  # "one's" and "a m..." are not lengths.
    text = re.sub(rf"\b(?:an? )?half(?: of)?(?: an?)?[ -](?={unit})", "0.5 ", text)
    text = re.sub(rf"\b(?:an? )?quarter(?: of)?(?: an?)? (?={unit})", "0.25 ", text)
    text = re.sub(rf"\ban? (?={unit}|hundred|thousand)", "one ", text)
    suffix = rf"[ -]?(?:{unit}|m\b)| and 0\.5| (?:to|and|or) (?:{_PHRASE}|[\d.]+) {unit}"
    bare = rf"(?:^\W*|(?:about|approximately|around|roughly|answer:?(?: is)?) ){_PHRASE}(?=\W*$)"
    for pattern in (rf"{_PHRASE}(?={suffix})", bare):
        text = re.sub(pattern, lambda match: re.sub(_PHRASE, _format_as_digits, match[0]), text)
    halves = rf"\b(\d+)(?: and 0\.5( {unit})|( {unit}) and a half)"
    return re.sub(halves, lambda match: f"{match[1]}.5{match[2] or match[3]}", text)


def _format_as_digits(match: re.Match[str]) -> str:
    integer, _, decimals = match[0].partition(" point ")
    thousands = remainder = 0
    for word in re.findall(_WORD, integer):
        if word == "thousand":
            thousands, remainder = 1000 * (remainder or 1), 0
        elif word in SCALES:
            remainder = (remainder or 1) * SCALES[word]
        else:
            remainder += WORDS[word]
    digits = [WORDS.get(word, 0) for word in re.findall(_WORD, decimals)]
    fraction = str(sum(digits)) if digits and digits[0] >= 20 else "".join(map(str, digits))
    return f"{thousands + remainder}.{fraction}".rstrip(".")
