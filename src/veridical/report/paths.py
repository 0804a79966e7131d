"""Removes absolute paths from reports, which are shared, because paths contain user and host names.

Unlike `sanitize_message`, this uses the text alone, so a report is identical on every machine.
"""

import re

_WORD = r"""[^\s/\\'"`<>|,;:=()\[\]{}]+"""
_PATH = re.compile(
    rf"""(?<![\w./\\<)\]}}*%~-])
    (?:(?:file://|~\w+|(?:\.\./)*\.\.(?=/(?:home|Users)/))?/ | [A-Za-z]:[/\\]+ | \\\\+(?=\w+\\))
    (?P<directories>(?:
        (?!{_WORD}\.\w+\ )  # A space after a file name ends the path.
        {_WORD}(?:\ {_WORD}){{0,3}}[/\\]+
    )*)
    (?P<name>{_WORD})[/\\]?""",
    re.VERBOSE,
)


def shorten_paths(text: str) -> str:
    """Replace each absolute path in `text` with its last component, or a home directory with `~`.

    >>> shorten_paths("saved:/home/ada/my runs/depth, Intel/dpt-large, /home/ada")
    'saved:.../depth, Intel/dpt-large, ~'
    """

    def shorten_match(match: re.Match[str]) -> str:
        is_home = match["directories"].rstrip("/\\") in {"home", "Users"}
        return "~" if is_home else f".../{match['name']}"

    return _PATH.sub(shorten_match, text)
