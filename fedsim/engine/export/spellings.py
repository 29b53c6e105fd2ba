"""Regular expressions for every spelling of a category. They undo `value_key`, which ONNX cannot compute."""

import re
import unicodedata
from functools import cache

from fedsim.data.spelling import is_number

_LAST_FOLDED = 0x30000
"""No character from here on has another case or a plainer form."""
_LONGEST_RUN = 8
"""Of characters whose ligatures overlap, as in a row of dots. A longer run is cut, to keep the expression short."""


def spellings_of(key: str, keeps_case: bool = False, keeps_zeros: bool = False) -> str:
    """It matches the texts whose `value_key` is this, apart from a number with an exponent in another form."""
    forms = _forms(keeps_case)
    dot, space = forms["."], forms[" "]
    if is_number(key) and not keeps_zeros:
        written = "|".join([re.escape(key), *_other_numbers(key)])
    elif key:
        needs_dot = key.endswith((".", " ")) and key != "."
        written = _pattern(unicodedata.normalize("NFD", key), forms) + (dot if needs_dot else f"{dot}?")
    else:
        written = ""
    return f"{space}*(?:{written}){space}*"


def _other_numbers(key: str) -> list[str]:
    """Such as 1.0 and +1 for 1. Digits alone keep their zeros, and a comma before three digits is no decimal mark."""
    if not (found := re.fullmatch(r"(-?)(0|[1-9]\d*)(?:\.(\d+))?", key)):
        return []
    minus, whole, decimals = found.groups("")
    sign, digits = "[-+]" if key == "0" else minus or r"\+", "0+" if whole == "0" else f"0*{whole}"
    after_comma = "|".join(decimals + "0" * zeros for zeros in range(4) if len(decimals) + zeros != 3)
    forms = [rf"{digits}\.{decimals}0*", rf"{digits},(?:{after_comma}|{decimals}0000+)"]
    forms += [rf"\.{decimals or 0}0*"] * (whole == "0")
    return [f"{minus or sign + '?'}{form}" for form in forms] + [sign + digits] * (not decimals)


def _pattern(text: str, forms: dict[str, str]) -> str:
    """One character may stand for several, as ß does for ss."""
    parts, start, reach = [], 0, 0
    for index in range(len(text)):
        reach = max(reach, *(index + size for size in _sizes(text[index:], forms)))
        if reach == index + 1 or index + 1 - start == _LONGEST_RUN:
            parts.append(_of_run(text[start : index + 1], forms))
            start = reach = index + 1
    return "".join(parts)


def _sizes(text: str, forms: dict[str, str]) -> list[int]:
    return [1, *(size for size in range(2, min(len(text), _LONGEST_RUN) + 1) if text[:size] in forms)]


def _of_run(run: str, forms: dict[str, str]) -> str:
    options = [
        forms.get(run[:size], _literal(run[0])) + "+" * (run[:size] == " ") + _pattern(run[size:], forms)
        for size in _sizes(run, forms)
    ]
    return f"(?:{'|'.join(options)})" if options[1:] else options[0]


@cache
def _forms(keeps_case: bool) -> dict[str, str]:
    """For each folded and decomposed text, the class of the characters that become it, where there are any others."""
    found: dict[str, list[str]] = {}
    for character in map(chr, range(_LAST_FOLDED)):
        plain = unicodedata.normalize("NFKC", character)
        folded = " " if plain.isspace() else unicodedata.normalize("NFD", plain if keeps_case else plain.casefold())
        if folded != character:
            found.setdefault(folded, [folded] if len(folded) == 1 else []).append(character)
    return {folded: f"[{''.join(map(_literal, characters))}]" for folded, characters in found.items()}


def _literal(character: str) -> str:
    return character if character.isalnum() or not character.isascii() else rf"\x{ord(character):02x}"
