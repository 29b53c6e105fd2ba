"""When two spellings mean the same name or value."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from fedsim.data.conventions import SYNONYMS

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|\.[0-9]+)(e[-+]?[0-9]{1,2})?")


def name_key(text: str) -> str:
    """Normalise a header or a name, so that letter case, stray spaces and Unicode variants make no difference.

    Examples:
        >>> from fedsim.toolkit.data import name_key
        >>> name_key(" Blood  Pressure ")
        'blood pressure'
    """
    return " ".join((text if text.isascii() else unicodedata.normalize("NFKC", text)).casefold().split())


def value_key(text: str, keeps_case: bool = False, keeps_zeros: bool = False) -> str:
    """Normalise a cell's value like `name_key`. It also drops a closing full stop, and writes 1.0 as 1.

    Args:
        text: The cell.
        keeps_case: Whether letter case counts.
        keeps_zeros: Whether 1.10 and 1.1 are different values.

    Examples:
        >>> from fedsim.toolkit.data import value_key
        >>> value_key("Yes."), value_key("1.0")
        ('yes', '1')
    """
    key = " ".join(unicodedata.normalize("NFKC", text).split()) if keeps_case else name_key(text)
    if keeps_zeros or key.isdigit() or not _NUMBER.fullmatch(key):
        return key.removesuffix(".") or key
    if "," in key and len(key.partition(",")[2]) == 3:
        return key  # 1,000 might be one or a thousand
    number = float(key.replace(",", "."))
    return str(int(number)) if number.is_integer() else repr(number)


def finder(names: Sequence[str]) -> Callable[[str], int]:
    """It gives the index of a name in any spelling, or -1. An exact one comes first, since 1.1 and 1.10 may be two."""
    indices = {value_key(name): index for index, name in enumerate(names)}
    exact = {name: index for index, name in enumerate(names)} if len(indices) < len(names) else {}
    return lambda name: exact.get(name, indices.get(value_key(name), -1))


def is_number(key: str) -> bool:
    return (key.isascii() and key.isdigit()) or ("," not in key and _NUMBER.fullmatch(key) is not None)


def in_order(keys: Iterable[str]) -> list[str]:
    """Sort names as fedsim sorts sites and classes: numbers by value, and then words.

    Examples:
        >>> from fedsim.toolkit.data import in_order
        >>> in_order(["b", "10", "a", "9"])
        ['9', '10', 'a', 'b']
    """
    return sorted(sorted(keys), key=lambda key: float(key) if is_number(key) else math.inf)


def first_few(names: Sequence[str], most: int, total: int | None = None) -> str:
    """Write a list as `a, b and 3 more`. Give `total` if `names` are only the first of the list."""
    more = (len(names) if total is None else total) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")


def mean_the_same(first: str, second: str) -> bool:
    """Whether two spellings mean the same, like `y` and `yes`, or `non-smoker` and `non smoker`."""
    short, long = sorted((first.lower(), second.lower()), key=len)
    if len(long) < 2 or short == long:
        return False
    if short in SYNONYMS and SYNONYMS[short] == SYNONYMS.get(long):
        return True
    is_shortened = long.isalpha() and long.startswith(short) and len(long) >= len(short) + 3
    return is_shortened or (
        not short[0].isdigit() and re.sub(r"[ _-](?=\w)", "", short) == re.sub(r"[ _-](?=\w)", "", long)
    )
