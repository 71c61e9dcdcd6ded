"""Tokens as a person can read them, though they may be blank or only part of a character."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

VISIBLE = {" ": "␣", "\n": "↵", "\t": "⇥"}
CHARACTER = re.compile(
    rb"[\xc0-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf7][\x80-\xbf]{3}|.", re.S
)


def labels(tokens: Sequence[bytes]) -> list[str]:
    """Of tokens in a row. Three that share 聪 are 聪[1/3], 聪[2/3] and 聪[3/3]."""
    owners = (i for i, token in enumerate(tokens) for _ in token)
    found = [""] * len(tokens)
    for character in CHARACTER.findall(b"".join(tokens)):
        sharing = [*dict.fromkeys(itertools.islice(owners, len(character)))]
        for part, i in enumerate(sharing, 1):
            found[i] += _shown(character) + (f"[{part}/{len(sharing)}]" if sharing[1:] else "")
    return [label.replace("›‹", " ") or "∅" for label in found]


def _shown(character: bytes) -> str:
    try:
        text = character.decode()
    except UnicodeDecodeError:
        return f"‹{character.hex(' ')}›"
    is_blank = unicodedata.category(text) in ("Cc", "Cf", "Zs", "Zl", "Zp")
    return VISIBLE.get(text, ascii(text)[1:-1] if is_blank else text)
