"""Whether a column's values are codes, in which letter case, zeros and NA all mean something."""

import re

import numpy as np
import pyarrow.compute as pc

from fedsim.data import cells
from fedsim.data.cells import Distinct
from fedsim.data.conventions import MISSING, REGIONS, SHORT_WORDS
from fedsim.data.notation import Signs
from fedsim.data.sheet import Sheet

_GENOTYPE = re.compile(r"(?:([a-z])\1){1,4}")
_STAGE = re.compile(r"(I{1,3}|IV|VI{0,3}|IX|X)[A-D]?")
"""A Roman numeral, as in a tumour's stage IIIB."""
_FEWEST_ROWS = 5


def spelling_signs(sheet: Sheet, key: str) -> Signs:
    if not cells.is_text(cells.usable_cells(sheet, key)):
        return {}
    column = cells.distinct_cells(sheet, key)
    rows = {"keeps_case": _cased_rows(column), "keeps_zeros": _padded_rows(column), "keeps_na": _rows_of_na(column)}
    return {sign: count for sign, count in rows.items() if count}


def _cased_rows(column: Distinct) -> int:
    """AA, Aa and aa are three genotypes. North and north are one name, and No and NO one word."""
    folded = pc.utf8_lower(column.texts).dictionary_encode()
    groups, rows = folded.indices.to_numpy(), 0
    spellings: dict[int, dict[str, int]] = {}
    for index in np.flatnonzero(np.bincount(groups)[groups] > 1).tolist():
        spellings.setdefault(groups[index], {})[column.texts[index].as_py()] = int(column.counts[index])
    for counts in spellings.values():
        value, (most, second, *_) = next(iter(counts)).lower(), sorted(counts.values(), reverse=True)
        if value in SHORT_WORDS or value in MISSING or not value.isalnum():
            continue
        letters = sum(map(str.isalpha, value))
        is_odd = any(text not in (text.lower(), text.upper(), text.title()) for text in counts)
        is_code = letters <= 2 or (letters <= 4 and is_odd)
        # A spelling that is rare beside another is a slip, unless it is a rare genotype.
        if _GENOTYPE.fullmatch(value) or (is_code and second >= max(_FEWEST_ROWS, most / 10)):
            rows += sum(counts.values()) - most
    return rows


def _padded_rows(column: Distinct) -> int:
    """Count rows such as 038.9, or 1.10 beside 1.2. A 1.0 beside 1, or 1.10 beside 1.25, is only a format."""
    is_fraction = cells.matching(column.texts, r"^\d+[.,]\d+$")
    if not is_fraction.any():
        return 0
    decimals = pc.binary_length(pc.replace_substring_regex(column.texts, r"^\d+[.,]", "")).to_numpy()
    is_padded = cells.matching(column.texts, r"^0\d") | (
        cells.matching(column.texts, "0$") & (decimals > decimals[is_fraction].min())
    )
    return column.rows(is_fraction & is_padded)


def _rows_of_na(column: Distinct) -> int:
    """Count the rows in which NA is a value, as beside EU and APAC, or Na beside K and Ca."""
    is_na = cells.matching(column.texts, "^N[Aa]$")
    if not is_na.any() or len(column.texts) > 300:
        return 0
    na = column.texts[int(is_na.argmax())].as_py()
    others = [text for text in column.texts.to_pylist() if text.lower() not in MISSING]
    is_alike = str.isupper if na == "NA" else str.istitle
    if any(text.lower() in REGIONS for text in others):
        return column.rows(is_na)
    if all(map(_STAGE.fullmatch, others)):
        return 0
    are_codes = all(len(text) <= 5 and text.isalpha() and is_alike(text) for text in others)
    has_words = any(text.lower() in SHORT_WORDS for text in others if len(text) > 1)
    is_genotype = all(re.fullmatch("[ACGT]{2}|([A-Z])\\1", text) for text in others)
    has_twin = any(len(text) == 2 for text in others)
    return column.rows(is_na) if are_codes and has_twin and (len(others) > 20 or not (has_words or is_genotype)) else 0
