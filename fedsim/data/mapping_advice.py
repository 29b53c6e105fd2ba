"""The lines that would make a site's file agree with the others', for the errors that stop it."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from fedsim.data.conventions import (
    FACTORS,
    FACTORS_OF_ONE_QUANTITY,
    ID,
    NUMBERING,
    PERSON_ID,
    TEMPERATURE,
    UNIT_SIZES,
    UNNAMED,
    is_named,
)
from fedsim.data.site_mapping import KEY, SiteMapping
from fedsim.data.spelling import is_number, mean_the_same, name_key, value_key
from fedsim.scenario import yaml_text

_TO_CELSIUS, _TO_FAHRENHEIT = (5 / 9, -160 / 9), (1.8, 32.0)
_ALIKE = 0.6
_MOST_NAMED = 12
_MERGING = ", under the headings that it already has, and in place of any for the same columns"


@dataclass(frozen=True)
class Advice:
    """What to change in one column, as the site's mapping leaves it now."""

    column: str
    remark: str = ""
    """What to check, or what cannot be known."""
    source: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    error: float = 0.0
    """Where the scale is an estimate, the share by which it may be off."""
    values: dict[str, str | None] = field(default_factory=dict)


def worded(advice: Iterable[tuple[SiteMapping | None, Advice]]) -> str:
    """The end of an error: the remarks, and the lines for each site that can have a mapping."""
    remarks, mappings, blocks = [], {}, dict[str, dict[str, Any]]()
    for mapping, given in advice:
        if mapping is None:
            continue
        own = _with_likely_scale(mapping, given) if given.error else given
        remarks.append(own.remark)
        for key, entry in _entries(mapping, own).items():
            mappings[mapping.site] = mapping
            blocks.setdefault(mapping.site, {}).setdefault(key, {})[own.column] = entry
    text = "".join(f" {remark}" for remark in dict.fromkeys(remarks) if remark)
    places = [(mappings[site].origin, [site], block) for site, block in blocks.items() if mappings[site].file]
    if inline := {site: block for site, block in blocks.items() if not mappings[site].file}:
        keys = " and ".join(f"{KEY}.{site}" for site in inline)
        places.append((f"the scenario's data block, as {keys}", list(inline), {"mappings": inline}))
    for place, sites, block in places:
        merging = "" if all(mappings[site].is_empty for site in sites) else _MERGING
        lines = "".join(f"\n  {line}" for line in yaml_text.dump(block).splitlines())
        text += f"\nAdd these lines to {place}{merging}:{lines}"
    return text


def _entries(mapping: SiteMapping, advice: Advice) -> dict[str, Any]:
    """Whole entries, with what the mapping already does to the column."""
    entries: dict[str, Any] = {}
    if advice.source or (advice.scale, advice.offset) != (1, 0):
        now = mapping.column(advice.column)
        scale, offset = now.scale * advice.scale, now.offset * advice.scale + advice.offset
        entry = {"from": advice.source or now.source, "scale": _written(scale), "offset": _written(offset)}
        unchanged = {"from": None, "scale": 1, "offset": 0}
        entries["columns"] = {key: value for key, value in entry.items() if value != unchanged[key]} or {"scale": 1}
    if advice.values:
        changes = {value_key(old): new for old, new in advice.values.items()}
        earlier = mapping.values_of(advice.column)
        made = {value_key(new) for new in earlier.values() if new}
        pairs = {old: new and changes.get(value_key(new), new) for old, new in earlier.items()}
        pairs |= {old: new for old, new in advice.values.items() if value_key(old) not in made}
        entries["values"] = {_plain(old): new and _plain(new) for old, new in pairs.items()}
    return entries


def _plain(value: str) -> str | int:
    return int(value) if re.fullmatch(r"0|[1-9][0-9]{0,8}", value) else value


def _written(number: float) -> float | str:
    """Write a number as a fraction, such as 5/9 or 1/88.4, if that is exact and ten digits are not."""
    short, fraction = float(f"{number:.10g}"), Fraction(number).limit_denominator(20)
    forms: dict[float | str, float] = {
        int(short) if short.is_integer() else short: short,
        str(fraction): float(fraction),
    }
    if number > 0:
        forms[f"1/{1 / number:.10g}"] = 1 / float(f"{1 / number:.10g}")
    return next((form for form, value in forms.items() if math.isclose(value, number, rel_tol=1e-14)), short)


def for_names(lacking: Sequence[str], spare: Sequence[str]) -> list[Advice]:
    """Pair the study's columns that a file lacks with the file's spare columns."""
    scores = sorted(((_likeness(name, own), name, own) for name in lacking for own in spare), key=lambda each: -each[0])
    sources: dict[str, str] = {}
    for score, name, own in scores:
        if score >= _ALIKE and name not in sources and own not in sources.values():
            sources[name] = own
    for are_ids in (True, False):  # of each sort, one that is left on either side is likely the same
        unknown = [name for name in lacking if name not in sources and _is_id(name) is are_ids]
        left = [own for own in spare if own not in sources.values() and _is_id(own) is are_ids]
        if len(unknown) == len(left) == 1:
            sources[unknown.pop()] = left.pop()
    advice = [Advice(name, "Each `from` is a guess from the names, so check it.", own) for name, own in sources.items()]
    if unknown and left:
        remark = (
            f"The names do not show which of its columns {_quoted(left)} may be {_quoted(unknown)}. "
            f"Say so in the site's mapping, as in `columns: {{{unknown[0]}: {{from: ITS_NAME}}}}`."
        )
        advice.append(Advice(unknown[0], remark))
    return advice


def _is_id(name: str) -> bool:
    return is_named(name, PERSON_ID, ID, NUMBERING, UNNAMED)


def _likeness(first: str, second: str) -> float:
    """Rate two names' likeness from 0 to 1. `GLU`, `wt` and `age_years` are like `glucose`, `weight` and `age`."""
    words = [re.findall(r"[^\W_]+", name_key(name)) for name in (first, second)]
    short, long = sorted(map("".join, words), key=len)
    ratio = difflib.SequenceMatcher(None, short, long).ratio()
    is_shortened = len(short) > 1 and re.match(".*?".join(map(re.escape, short[:12])), long[:40]) is not None
    shares_word = any(
        len(one) > 2 and other.startswith(one) for a, b in (words, words[::-1]) for one in a for other in b
    )
    return _ALIKE + (1 - _ALIKE) * ratio if is_shortened or shares_word else ratio


def for_values(column: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Advice:
    """Pair a site's values with the other sites'. Both are keyed by their normalised spelling."""
    if {frozenset(ours), frozenset(theirs)} == {frozenset("01"), frozenset("12")}:
        return _for_two_numbers(column, sorted(ours), sorted(theirs))
    own = [value for key, value in ours.items() if key not in theirs][:200]
    usual = [value for key, value in theirs.items() if key not in ours][:200]
    # Beside a 0, a 1 means yes. Beside a 2 it may not.
    has_zero = "0" in (*own, *usual)
    alike = [
        (old, new)
        for old in own
        for new in usual
        if mean_the_same(old, new) and (has_zero or not (is_number(old) or is_number(new)))
    ]
    pairs: dict[str, str | None] = {
        old: new for old, new in alike if sum(old == one or new == other for one, other in alike) == 1
    }
    left, free = [old for old in own if old not in pairs], [new for new in usual if new not in pairs.values()]
    if pairs and len(left) == len(free) == 1 and not any(map(is_number, left + free)):
        pairs[left.pop()] = free.pop()
    remark = "The pairs of values are a guess from their spelling, so check them." if pairs else ""
    if left and free:
        remark += (
            f" In {column!r}, the data cannot show which of {_quoted(left)} stands for which of {_quoted(free)}. "
            f"Pair them in the site's mapping, as in `values: {{{column}: {{{left[0]}: THEIR_VALUE}}}}`."
        )
    return Advice(column, remark.strip(), values=pairs)


def _for_two_numbers(column: str, own: list[str], usual: list[str]) -> Advice:
    (low, high), (their_low, their_high) = own, usual
    remark = (
        f"The data cannot show which value of {column!r} is which. The lines keep their order; if the site's is the "
        f"reverse, write {{{low}: {their_high}, {high}: {their_low}}}."
    )
    return Advice(column, remark, values={low: their_low, high: their_high})


def for_sizes(
    column: str, own: tuple[float, float], usual: tuple[float, float], error: float, is_scaled: bool
) -> Advice:
    """Suggest a unit conversion from the magnitude and standard deviation of a site's values and the other sites'.

    `error` is the relative error in the ratio of the two magnitudes.
    """
    for (scale, offset), celsius, names in ((_TO_CELSIUS, usual, "°F to °C"), (_TO_FAHRENHEIT, own, "°C to °F")):
        # Kilograms and pounds fit the same formula about as well.
        is_temperature = is_named(column, TEMPERATURE) or (30 < celsius[0] < 45 and celsius[1] < 3)
        if is_temperature and abs((own[0] * scale + offset) / usual[0] - 1) <= error:
            remark = f"Converting {column!r} from {names} is a guess, so check it."
            return Advice(column, remark, scale=scale, offset=offset)
    if not is_scaled:
        return Advice(column, f"No one factor explains {column!r}. A mapping can give it a `scale` and an `offset`.")
    return Advice(column, scale=usual[0] / own[0], error=error)


def _with_likely_scale(mapping: SiteMapping, advice: Advice) -> Advice:
    """A factor between two units leads from the file's own numbers, whatever scale the mapping has tried."""
    column, error, tried = advice.column, advice.error, abs(mapping.column(advice.column).scale)
    estimate = advice.scale * tried
    named = [factor for factor, names in FACTORS_OF_ONE_QUANTITY if is_named(column, names)]
    general = [*FACTORS, 10.0 ** round(abs(math.log10(estimate)))]
    fitting = [
        sorted(
            (scale for each in factors for scale in (each, 1 / each) if abs(math.log(scale / estimate)) <= error),
            key=lambda scale: abs(math.log(scale / estimate)),
        )
        for factors in (named, general)
    ]
    scale, *others = fitting[0][:1] or fitting[1] or [float(f"{estimate:.2g}")]
    remark = f"The scale of {column!r} is an estimate, so check it: the sizes suggest about {estimate:.2g}"
    if others:
        remark += f", which also fits {_written(others[0])}"
    return Advice(column, f"{remark}.", scale=scale / tried)


def for_units(column: str, own: str, usual: str) -> Advice:
    """Suggest a conversion between two units that the cells name."""
    if conversion := {("°f", "°c"): _TO_CELSIUS, ("°c", "°f"): _TO_FAHRENHEIT}.get((own, usual)):
        return Advice(column, scale=conversion[0], offset=conversion[1])
    if sizes := next((sizes for sizes in UNIT_SIZES if own in sizes and usual in sizes), None):
        return Advice(column, scale=sizes[own] / sizes[usual])
    return Advice(column, f"The site's mapping can convert it too, as in `columns: {{{column}: {{scale: FACTOR}}}}`.")


def _quoted(names: Sequence[str]) -> str:
    return ", ".join([*map(repr, names[:_MOST_NAMED]), *(["..."] if names[_MOST_NAMED:] else [])])
