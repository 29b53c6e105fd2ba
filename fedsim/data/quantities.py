"""Reading cells as numbers, with their thousands marks, signs, bounds and units."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.common.errors import InputError
from fedsim.data import cells, conventions, mapping_advice
from fedsim.data.cells import Distinct, Parsed, as_floats, as_mask, look_up, matching, without_gaps
from fedsim.data.conventions import BOUNDS, CURRENCIES, FRACTIONS, MAGNITUDES, MAGNITUDES_OF_MONEY, UNITS
from fedsim.data.notation import Notation
from fedsim.data.sheet import Sheet
from fedsim.data.site_mapping import SiteMapping

Floats = NDArray[np.float64]
FEW_VALUES = 12
"""A column with no more than these loses nothing as categories."""
DOTTED_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"

# By decimal mark. The other mark, a space or an apostrophe may group the thousands, and a comma also India's lakhs.
_NUMBERS = {
    mark: rf"^[-+]?((\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+{lakhs})([{mark}]\d*)?|[{mark}]\d+)(e[-+]?\d+)?$"
    for mark, other, lakhs in ((".", ",", r"|[1-9]\d?(,\d\d)+,\d{3}"), (",", ".", ""))
}
_BOUND, _CURRENCY = (
    "|".join(re.escape(word).replace(r"\ ", " ") for word in sorted(words, key=len, reverse=True))
    for words in (BOUNDS.keys() - {"+"}, CURRENCIES)
)
_AFFIXED = (
    rf"^(?P<before>{_BOUND})? *(?P<signs>[-+(]?) *(?:(?P<currency>{_CURRENCY})\.? *)?(?P<inner_signs>[-+(]?) *"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?(?:e[-+]?\d+)?|-)(?P<trailing>[-+]?)\)? *"
    rf"(?P<unit>(?:[^\d\s[:punct:]]|[$%/])[^:;,()+<>]{{0,19}}?)?? *(?P<after>{_BOUND}|\+)?\)?$"
)


@dataclass(frozen=True)
class _Parts:
    """The parts of each distinct text of a column of numbers."""

    digits: pa.Array
    """Null where the text is no number."""
    factors: Floats
    """From its sign, and from a word such as `million`."""
    bounds: NDArray[np.int8]
    units: NDArray[np.str_]


def unit_key(unit: str) -> str:
    """One spelling for `lb`, `LBS` and `lbs.`."""
    plain = str(cells.plain_spelling(cells.as_texts([unit]))[0]).replace(" ", "").removesuffix(".")
    return UNITS.get(plain, plain)


def plain_float(value: float) -> str:
    """A stored 950 is no 950.0, which would show a decimal point, and a stored 2.668 cannot mean thousands."""
    text = str(value)
    return text + "0" if re.match(DOTTED_THOUSANDS, text) else text.removesuffix(".0")


def read_numbers(sheet: Sheet, key: str, stated: Notation, trained: Notation | None) -> Parsed:
    """What the scenario has `stated` settles a cell such as 1,234. Otherwise the rest of the column does, then the
    rest of the file, and then the notation that the model was `trained` on."""
    units = stated.units or (trained.units if trained else {})
    if key in sheet.converted:
        units = {}  # they were applied before the mapping's scale
    if (plain := _plain_numbers(sheet, key, stated.decimal)) is not None:
        return Parsed(plain * units[""] if units.get("", 1) != 1 else plain, np.zeros(sheet.rows, bool))
    column = cells.distinct_cells(sheet, key)
    if (parts := _split(column.texts)).digits.null_count == len(column.texts):
        return column.parsed(np.full(len(column.texts), np.nan), {})
    parts = _with_true_units(column, parts, units)
    if 2 * column.rows(as_mask(parts.digits.is_valid())) < column.rows(cells.is_present(column.texts)):
        # Among words, a cell that begins with a number is no cause for a question.
        return column.parsed(np.fmax(*_read_both_ways(parts.digits, parts.factors)), {})
    factors, signs = _unit_factors(column, parts, units)
    by_point, by_comma = _read_both_ways(parts.digits, parts.factors * factors)
    marks = _proven_marks(by_point, by_comma)
    unsure = np.abs(by_point - by_comma) > 0
    decimal: str | None = stated.decimal or (next(iter(marks)) if len(marks) == 1 else None)
    if not decimal and unsure.any():
        decimal = _decimal_mark(column, parts.digits, unsure, bool(marks), trained)
    if decimal and (unsure.any() or matching(parts.digits, ",").any()):
        signs[f"decimal {decimal}"] = column.rows(unsure | (np.isnan(by_point) != np.isnan(by_comma)))
    values = np.where(np.isnan(by_point) | (unsure & (decimal == ",")), by_comma, by_point)
    return column.parsed(values, {} if stated.units else signs, np.where(np.isnan(values), np.int8(0), parts.bounds))


def _plain_numbers(sheet: Sheet, key: str, decimal: str | None) -> Floats | None:
    """The quick way, for a column with nothing to interpret."""
    column = cells.usable_cells(sheet, key)
    if not cells.is_text(column):
        return as_floats(column)
    with suppress(pa.ArrowInvalid):
        as_floats(without_gaps(column[:100]))  # a failing cast is slow, so a column of words should fail early
        if decimal == "," or "," in _marks_in(sheet):
            return None
        dotted = column.filter(pc.match_substring(column, "."))[:1000]
        if not len(dotted) or not matching(dotted, DOTTED_THOUSANDS).all():
            return as_floats(without_gaps(column))
    return None


def _split(texts: pa.Array) -> _Parts:
    plain = cells.plain_spelling(texts)
    is_bare = matching(plain, r"^[-+]?[\d.,' ]+(e[-+]?\d+)?$")
    may_be_affixed = ~is_bare & cells.is_present(texts) & matching(plain, rf"^({_BOUND})? *({_CURRENCY})?[^a-z]")
    if not may_be_affixed.any():
        size = len(texts)
        return _Parts(pc.if_else(is_bare, plain, None), np.ones(size), np.zeros(size, np.int8), np.full(size, ""))
    found = pc.extract_regex(pc.if_else(may_be_affixed, plain, None), _AFFIXED)
    part = {field.name: pc.struct_field(found, field.name) for field in found.type}
    currency, suffix = (look_up(part[name], unit_key, "") for name in ("currency", "unit"))
    is_money = currency != ""
    # `m` is a million beside a currency or beside thousands, and a metre elsewhere.
    magnitudes = MAGNITUDES | (MAGNITUDES_OF_MONEY if is_money.any() or (suffix == "k").any() else {})
    factors = look_up(part["unit"], lambda unit: magnitudes.get(unit_key(unit), 1.0), 1.0)
    suffix = np.where((factors != 1) | (suffix == currency), "", suffix)
    is_dash, is_trailing = (as_mask(pc.equal(part[name], "-")) for name in ("digits", "trailing"))
    is_negative = matching(part["signs"], "[-(]") | matching(part["inner_signs"], "[-(]") | is_trailing
    # An account's `$ -` is zero and its `12.50-` a debt, but `2-` is a grade.
    is_word = (is_dash & ~is_money) | (is_trailing & ~is_money & ~matching(part["digits"], "[.,]"))
    is_word |= is_money & (suffix != "") & ~np.char.startswith(suffix, "/")
    digits = pc.if_else(is_bare, plain, pc.if_else(is_word, None, pc.if_else(is_dash, "0", part["digits"])))
    sides = {"<": -1, ">": 1}
    bounds = sum(
        look_up(part[name], lambda word: sides.get(BOUNDS.get(word, ""), 0), 0)
        for name in ("before", "trailing", "after")
    )
    signed = np.where(is_negative, -factors, factors)
    return _Parts(digits, signed, np.sign(bounds).astype(np.int8), np.char.add(currency, suffix))


def _with_true_units(column: Distinct, parts: _Parts, known: Mapping[str, float]) -> _Parts:
    """`3rd`, `12B` and `10 Downing Street` are words. So is a short list such as `500 mg` and `1 g`."""
    is_number = as_mask(parts.digits.is_valid())
    has_unit = is_number & (parts.units != "")
    rows = Counter[str]()
    for unit, count in zip(parts.units[has_unit].tolist(), column.counts[has_unit].tolist(), strict=True):
        rows[unit] += count
    unknown = [unit for unit in rows if not (unit in known or unit in UNITS or re.search(r"/[^\W\d]", unit))]
    is_one_word = len({unit.removesuffix("s") for unit in rows}) == 1 and min(rows, key=len)[1:].isalpha()
    if unknown and is_one_word and 2 * rows.total() > column.rows(is_number):
        return replace(parts, units=np.where(has_unit, next(iter(known), max(rows, key=len)), parts.units))
    is_short_list = len(rows) > 1 and len(column.texts) <= FEW_VALUES and not known and not rows.keys() & CURRENCIES
    are_words = is_short_list or 10 * sum(rows[unit] for unit in unknown) > rows.total()
    is_word = has_unit if are_words and not known else np.isin(parts.units, unknown)
    return replace(parts, digits=pc.if_else(is_word, None, parts.digits))


def _unit_factors(column: Distinct, parts: _Parts, known: Mapping[str, float]) -> tuple[Floats, dict[str, int]]:
    """What each number is multiplied by, and the sign of the column's unit."""
    is_number, header = as_mask(parts.digits.is_valid()), column.sheet.headers[column.key]
    rows = {unit: column.rows(is_number & (parts.units == unit)) for unit in np.unique(parts.units[is_number]).tolist()}
    units = sorted(rows.keys() - {""}, key=lambda unit: (-rows[unit], unit))
    allowed = dict(known) or {unit: FRACTIONS.get(unit, 1.0) for unit in units[:1]}
    if other := next((unit for unit in units if unit not in allowed), None):
        usual = next((unit for unit in allowed if unit), "")
        raise column.error(is_number & (parts.units == other), other_unit(header, other, usual))
    is_bare = is_number & (parts.units == "") & matching(parts.digits, "[1-9]")
    if units and is_bare.any() and "" not in allowed:
        unit = units[0]
        if allowed[unit] != 1:
            raise column.error(is_bare, other_unit(header, "", unit))
        # People leave out the usual unit, and write the unusual one.
        if not known and rows[unit] < rows[""] and unit not in CURRENCIES:
            raise column.error(is_number & (parts.units == unit), other_unit(header, unit, ""))
    factors = np.ones(len(is_number))
    for unit, factor in allowed.items():
        factors[parts.units == unit] = factor
    return factors, {f"units {unit}": rows[unit] for unit in units}


def other_unit(header: str, unit: str, usual: str, rest: str = "the column's other values") -> str:
    """The problem with a cell, for `cells.error_at`."""
    own, others = (f"in {each}" if each else "without a unit" for each in (unit, usual))
    return (
        f"is {own}, and {rest} are {others}. Write them alike, or say what to multiply each by: "
        f"data.units: {{{header!r}: {{{usual!r}: {FRACTIONS.get(usual, 1)}, {unit!r}: FACTOR}}}}."
    )


def require_one_unit(sheets: Sequence[Sheet], key: str, parts: Sequence[Parsed]) -> None:
    """Refuse files that write a column in different units. `parts` has each file's part of the column."""
    notations = [Notation.from_signs(part.signs) for part in parts]
    if any(notation.units for notation in notations):
        votes = Counter(tuple(notation.units) for notation in notations)
        usual = max(
            range(len(parts)), key=lambda number: votes[tuple(notations[number].units)] * bool(notations[number].units)
        )
        for sheet, part in zip(sheets, parts, strict=True):
            require_same_unit(sheet, key, part, notations[usual], root_mean_square(parts[usual].values), sheet.mapping)


def require_same_unit(
    sheet: Sheet, key: str, parsed: Parsed, usual: Notation, size: float, mapping: SiteMapping | None = None
) -> None:
    """For one of several files. The others have the `usual` notation, and numbers of about this `size`.

    The error suggests lines for the `mapping`.
    """
    own, theirs = (next(iter(each.units), "") for each in (Notation.from_signs(parsed.signs), usual))
    if own == theirs or own in usual.units or (not own and "" in usual.units) or np.isnan(parsed.values).all():
        return
    if not (own and theirs):
        # A workbook's 0.27 is a CSV file's 27%, and a plain 27 is not.
        shift = FRACTIONS.get(own, 1.0) / FRACTIONS.get(theirs, 1.0)
        ratio = root_mean_square(parsed.values) / size if size else 0
        if not ratio or abs(np.log(ratio)) <= abs(np.log(ratio / shift)):
            return
    row = int(np.nanargmax(np.abs(parsed.values)))
    advice = mapping_advice.worded([(mapping, mapping_advice.for_units(sheet.headers[key], own, theirs))])
    raise cells.error_at(sheet, key, row, other_unit(sheet.headers[key], own, theirs) + advice)


def root_mean_square(values: Floats) -> float:
    present = values[np.abs(values) < 1e150]
    return float(np.sqrt(np.square(present).mean())) if len(present) else 0.0


def _read_both_ways(digits: pa.Array, factors: Floats) -> list[Floats]:
    """Read the digits twice: with a decimal point, and with a decimal comma."""
    readings = []
    powers = np.log10(np.abs(factors)).round()
    for mark, other in (".,", ",."):
        numbers = pc.if_else(matching(digits, _NUMBERS[mark]), digits, None)
        for grouping in (other, " ", "'"):
            numbers = pc.replace_substring(numbers, grouping, "")
        numbers = pc.replace_substring(numbers, mark, ".")
        values = as_floats(numbers) * factors
        # 27.3e-2 is the very number that a workbook stores, and 27.3 times 0.01 is not.
        is_power = (powers != 0) & (10**powers == np.abs(factors)) & ~matching(numbers, "e")
        if is_power.any():
            exponents = pa.array(powers[is_power].astype(int)).cast(numbers.type)
            shifted = pc.binary_join_element_wise(numbers.filter(is_power), exponents, pa.scalar("e", numbers.type))
            values[is_power] = as_floats(shifted) * np.sign(factors[is_power])
        readings.append(values)
    return readings


def _proven_marks(by_point: Floats, by_comma: Floats) -> set[str]:
    """The decimal marks of the cells that can be read in only one way."""
    pairs = {".": (by_point, by_comma), ",": (by_comma, by_point)}
    return {mark for mark, (own, other) in pairs.items() if (~np.isnan(own) & np.isnan(other)).any()}


def _decimal_mark(
    column: Distinct, digits: pa.Array, unsure: NDArray[np.bool_], has_both: bool, trained: Notation | None
) -> str | None:
    if not has_both and len(marks := _marks_in(column.sheet)) == 1:
        return next(iter(marks))
    if not has_both and trained and trained.decimal:
        return trained.decimal
    # 2.668 alone has three decimals. Beside 950 it may well be over two thousand.
    is_doubted = matching(digits, r"^[-+]?[1-9]\d{0,2}$").any() and not _has_stored_fractions(column.sheet)
    if has_both or is_doubted or (unsure & matching(digits, ",")).any():
        raise column.error(unsure, "could have a decimal mark or a thousands mark. Set data.decimal to ',' or '.'.")
    return None


def _marks_in(sheet: Sheet) -> set[str]:
    """The decimal marks that the first rows of the file's numeric columns leave no doubt of."""
    if "marks" not in sheet.memo:
        marks: set[str] = set()
        for key, column in (sheet.cells | sheet.file_cells).items():
            if cells.is_text(column) and not conventions.is_named(sheet.headers[key], conventions.CODE):
                texts = without_gaps(column[:1000]).drop_null().unique()
                if matching(texts, "[.,]").any():
                    by_point, by_comma = _read_both_ways(_split(texts).digits, np.ones(len(texts)))
                    if not (np.isnan(by_point) & np.isnan(by_comma)).any():
                        marks |= _proven_marks(by_point, by_comma)
        sheet.memo["marks"] = marks
    found: set[str] = sheet.memo["marks"]
    return found


def _has_stored_fractions(sheet: Sheet) -> bool:
    """Whether the reader has already taken a point in this file for a decimal mark."""
    columns = (sheet.cells | sheet.file_cells).values()
    floats = (as_floats(column[:1000]) for column in columns if pa.types.is_floating(column.type))
    return any((values[np.isfinite(values)] % 1).any() for values in floats)


def numbers_if_any(sheet: Sheet, key: str, decimal: str | None) -> Floats | None:
    """Try to read a column as numbers. It may be an unused column, and so may hold anything."""
    if cells.is_usable(column := sheet.cells[key]) and not cells.is_text(column):
        return as_floats(column)
    with suppress(InputError):
        return read_numbers(sheet, key, Notation.model_validate({"decimal": decimal}), None).values
    return None
