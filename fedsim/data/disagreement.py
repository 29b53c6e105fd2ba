"""Sites that write a column in other units or codes than the rest.

Each site compares its own summary with sums over all sites, so this needs no more than secure aggregation gives.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import brief, listed
from fedsim.data import mapping_advice
from fedsim.data.conventions import AGE, ID, PLACE_CODE, is_named
from fedsim.data.features import Feature
from fedsim.data.indices import Indices
from fedsim.data.labels import Labels
from fedsim.data.mapping_advice import Advice
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.spelling import mean_the_same, name_key
from fedsim.data.summaries import Disagreement
from fedsim.data.table import ABSENT, Table
from fedsim.data.withholding import SiteHoldings
from fedsim.scenario.data import DataSettings

logger = logging.getLogger("fedsim")

_STEP = math.log(2) / 4
"""A site adds the logarithms of its magnitudes in these steps, so that they say little beyond the pooled mean."""
_LEAST_FACTOR, _SURE_FACTOR = 1.9, 200
_SKEWED = 0.6
"""A standard deviation over a mean."""
_SAMPLE = 1000
_ENOUGH_ROWS = 20
_SHOWN = 6
_LABEL = "the label"


class _Finding(NamedTuple):
    site: int
    header: str
    text: str
    advice: Advice | None = None
    """Only a finding that stops the run has it."""
    camp: object = None
    """What the sites have in common that write the column as this one does."""


class _Totals:
    """The sums over all sites, with the shares of a site whose rows are not in them. Such a site sends nothing."""

    def __init__(self, holdings: SiteHoldings) -> None:
        self._holdings = holdings
        self._adds_own = holdings.pool.is_outside and not holdings.pool.is_alone

    def count(self, topic: str, own: int) -> int:
        return self._holdings.count(topic, own) + (own if self._adds_own else 0)

    def categories(self, topic: str, own: Counter[str]) -> Mapping[str, int]:
        totals = self._holdings.pool.categories(topic, own)
        return Counter(totals) + own if self._adds_own else totals


def compare_sites(
    table: Table,
    features: Sequence[Feature],
    labels: Labels,
    holdings: SiteHoldings,
    names: Sequence[str],
    settings: DataSettings,
) -> None:
    """Raises Disagreement on evidence of another unit or coding, and notes the sites that merely differ."""
    findings, pool = _compared(table, features, labels, holdings, settings), holdings.pool
    if settings.test_site and not pool.is_partial:
        # As in a deployment, it compares itself with the sites that train, and they know nothing of it.
        rows = np.flatnonzero(holdings.all_owners == ABSENT)
        owners = np.append(holdings.owners, np.full(len(rows), len(names)))
        holdings = replace(holdings, rows=np.append(holdings.rows, rows), owners=owners)
        findings += [own for own in _compared(table, features, labels, holdings, settings) if own.site == len(names)]
        names = [*names, settings.test_site]
    # A site that only tests has taken another's place among the names.
    places = ["this site" if pool.is_outside else f"site {name}" for name in names]
    if stops := [finding for finding in findings if finding.advice]:
        headers = list(dict.fromkeys([*_accepted(settings), *(finding.header for finding in stops)]))
        origin = table.origin if pool.is_partial else "data.source"
        raise Disagreement(
            f"{origin}: the sites disagree. {_listed(stops, places)} "
            f"Write them alike. If the difference is real, write data.sites_differ: {headers}, which a real "
            "site can add to its command." + _advice(table, stops, holdings, names)
        )
    if findings:
        logger.info("The sites differ, but not in units or codes. %s", _listed(findings, places))


def _accepted(settings: DataSettings) -> list[str]:
    return [] if isinstance(settings.sites_differ, bool) else settings.sites_differ


def _advice(table: Table, stops: list[_Finding], holdings: SiteHoldings, names: Sequence[str]) -> str:
    pool, mappings = holdings.pool, dict[int, SiteMapping | None]()
    for indices in holdings.sites:
        site, (sheet, _) = int(holdings.owners[indices[0]]), table.locate(holdings.rows[indices[0]])
        has_own_file = pool.is_partial or name_key(sheet.site) == name_key(names[site])
        mappings[site] = sheet.mapping if has_own_file else None
    if not any(mappings[finding.site] for finding in stops):
        return " data.units, data.labels and data.missing convert a column, and data.mappings a site's own file."
    # Where two equal camps both stop, the first site's stays as it is.
    stopped = Counter(finding.header for finding in stops)
    staying = {own.header: own.camp for own in reversed(stops) if stopped[own.header] == len(mappings) > 1}
    changing = [own for own in stops if own.header not in staying or own.camp != staying[own.header]] or stops
    text = mapping_advice.worded((mappings[own.site], own.advice) for own in changing if own.advice)
    if pool.is_partial and not pool.is_outside and len(names) % 2 == 0:
        return f" If other sites stop with the opposite advice, agree which of you is to change.{text}"
    return text


def _compared(
    table: Table, features: Sequence[Feature], labels: Labels, holdings: SiteHoldings, settings: DataSettings
) -> list[_Finding]:
    columns: list[_Numbers | _Values] = []
    for feature in features:
        key, topic = name_key(feature.name), f"column {feature.name!r}"
        if feature.kind == "numeric":
            columns.append(_Numbers(feature.name, topic, table.measurements(key).values, holdings))
        elif feature.kind == "categorical":
            found = table.categories(key)
            columns.append(_Values(feature.name, topic, found.codes, found.keys, holdings, found.name))
    if labels.task == "regression":
        columns.append(_Numbers(str(settings.label), _LABEL, labels.values, holdings))
    elif settings.time and labels.targets is not None:
        columns.append(_Numbers(settings.time, "the time", labels.targets[:, 0], holdings))
    elif labels.classes and not settings.classes:  # with the list, no site has named a label, and none can differ
        classes = list(map(str, labels.classes))
        columns.append(_Values(str(settings.label), _LABEL, labels.values, classes, holdings, classes.__getitem__))
    holdings.pool.settle()
    if holdings.pool.is_alone or settings.sites_differ is True:
        return []
    numbers = [column for column in columns if isinstance(column, _Numbers)]
    varied = sum(_STEP * math.sqrt(max(column.variance, 0)) > math.log(1.5) for column in numbers)
    for column in numbers:
        column.among_varied = varied > max(3, len(numbers) / 2)
    accepted = set(map(name_key, _accepted(settings)))
    return [each for column in columns if name_key(column.header) not in accepted for each in column.findings()]


def _listed(findings: list[_Finding], places: Sequence[str]) -> str:
    shown = [f"At {places[each.site]}, {each.header!r} {each.text}." for each in findings[:_SHOWN]]
    return " ".join(shown) + (f" There are {len(findings) - _SHOWN:,} more." if findings[_SHOWN:] else "")


@dataclass(frozen=True)
class _Profile:
    """One site's values of one column."""

    site: int
    rows: int
    mean: float
    centre: float
    """The mean of the absolute values, which changes with the unit even where the mean is zero."""
    spread: float
    pair: tuple[float, float] | None
    """The two values of a column that has no others."""

    @property
    def steps(self) -> tuple[int, int]:
        return round(math.log(self.centre) / _STEP), round(math.log(self.spread) / _STEP)


class _Numbers:
    among_varied = False
    """Whether most columns differ by factors from site to site, as intensities do between experiments."""

    def __init__(self, header: str, topic: str, column: NDArray[Any], holdings: SiteHoldings) -> None:
        self.header = header
        self._profiles = [own for site in holdings.sites if (own := _profile(column, site, holdings))]
        steps = np.array([own.steps for own in self._profiles if own.spread], np.int64).reshape(-1, 2)
        pairs = Counter(own.pair for own in self._profiles)
        shares = {
            "sites where it varies": len(steps),
            "log size": steps[:, 0].sum(),
            "log size squared": np.square(steps[:, 0]).sum(),
            "log spread": steps[:, 1].sum(),
            "sites with only 0 and 1": pairs[0, 1],
            "sites with only 1 and 2": pairs[1, 2],
        }
        totals = [_Totals(holdings).count(f"{topic}: {name}", share) for name, share in shares.items()]
        self._sites, self._centres, self._squares, self._spreads, *coded = totals
        self._coded = dict(zip([(0.0, 1.0), (1.0, 2.0)], coded, strict=True))
        self.variance = self._squares / max(self._sites, 1) - (self._centres / max(self._sites, 1)) ** 2
        """Between the sites, of the logarithm of the column's size, in steps."""

    def findings(self) -> Iterator[_Finding]:
        for own in self._profiles:
            if self._sites - bool(own.spread) < 1:
                continue
            if stop := self._other_unit(own) or self._other_pair(own) if own.spread else self._only_zeros(own):
                yield stop
            elif own.spread and (note := self._difference(own)):
                yield _Finding(own.site, self.header, note)

    def _other_unit(self, own: _Profile) -> _Finding | None:
        """It takes the sites as two camps. Then the mean and the variance of their logarithms give the distance between
        the camps, and only a site of the smaller camp lies a standard deviation or more from the mean."""
        centre, spread = own.steps
        offset = centre - self._centres / self._sites
        if not offset or offset**2 < 0.8 * self.variance:
            return None
        by_centre = _STEP * (offset**2 + self.variance) / offset
        by_spread = by_centre * (spread - self._spreads / self._sites) / offset
        # Children among adults differ by a factor too, but never as months do from years.
        if abs(by_centre) < math.log(9 if is_named(self.header, AGE) else _LEAST_FACTOR):
            return None
        their_centre, their_spread = own.centre / math.exp(by_centre), own.spread / math.exp(by_spread)
        variation = max(own.spread / own.centre, their_spread / their_centre)
        tolerance = max(0.3, abs(by_centre) / 5) + 1.5 / math.sqrt(own.rows)
        # So far apart, the camps have hardly a value in common.
        least = (2.25 + 4 / math.sqrt(own.rows)) * math.sqrt(math.log1p(variation**2))
        if variation > _SKEWED and self.among_varied:
            least = max(least, math.log(_SURE_FACTOR))
        is_scaled = abs(by_centre - by_spread) <= tolerance and abs(by_centre) >= least
        if not is_scaled and abs(own.centre - their_centre) < 20 * max(own.spread, their_spread):
            return None
        text = (
            f"has mean {own.mean:.4g} and standard deviation {own.spread:.4g}, and at other sites its values are "
            f"about {_rough(their_centre)} in size, with a standard deviation of about {_rough(their_spread)}"
        )
        # The site knows its own size without the rounding. The others' is still rounded, and both are of samples.
        theirs = math.exp(_STEP * centre - by_centre), their_spread
        error = _STEP + 2 * variation / math.sqrt(own.rows)
        advice = mapping_advice.for_sizes(self.header, (own.centre, own.spread), theirs, error, is_scaled)
        return _Finding(own.site, self.header, text, advice, camp=offset > 0)

    def _other_pair(self, own: _Profile) -> _Finding | None:
        if own.pair not in self._coded or sum(self._coded.values()) < self._sites:
            return None
        (other,) = self._coded.keys() - {own.pair}
        if self._coded[own.pair] > self._coded[other]:
            return None
        text = "is {:g} or {:g}, and at other sites {:g} or {:g}".format(*own.pair, *other)
        ours, theirs = ({f"{number:g}": f"{number:g}" for number in pair} for pair in (own.pair, other))
        return _Finding(own.site, self.header, text, mapping_advice.for_values(self.header, ours, theirs), own.pair)

    def _only_zeros(self, own: _Profile) -> _Finding | None:
        centre, spread = (math.exp(_STEP * total / self._sites) for total in (self._centres, self._spreads))
        if own.mean or centre <= max(2, 3 * spread):
            return None
        text = f"is always 0, which may mean not measured, and at other sites about {_rough(centre)}"
        return _Finding(own.site, self.header, text, Advice(self.header, values={"0": None}))

    def _difference(self, own: _Profile) -> str:
        totals = zip((self._centres, self._spreads), own.steps, strict=True)
        centre, spread = (math.exp(_STEP * (total - steps) / (self._sites - 1)) for total, steps in totals)
        # The rounded logarithms give the others' centre only to a tenth.
        is_apart = (
            abs(own.centre - centre) > 2 * math.sqrt(own.spread * spread) + centre / 10 and own.rows >= _ENOUGH_ROWS
        )
        return f"has mean {own.mean:.4g}, and other sites about {_rough(centre)}" if is_apart and not own.pair else ""


def _rough(number: float) -> str:
    return f"{float(f'{number:.2g}'):g}"


def _profile(column: NDArray[Any], site: Indices, holdings: SiteHoldings) -> _Profile | None:
    values = column[holdings.rows[site[:: len(site) // _SAMPLE + 1]]]
    values = values[~np.isnan(values)]
    values = np.delete(values, holdings.floor.standing_out(values))
    if len(values) < max(holdings.floor.min_count, 3):
        return None
    low, high = float(values.min()), float(values.max())
    lows, highs = np.count_nonzero(values == low), np.count_nonzero(values == high)
    is_pair = lows + highs == len(values) >= _ENOUGH_ROWS and min(lows, highs) >= holdings.floor.min_count
    mean, centre, spread = float(values.mean()), float(np.abs(values).mean()), float(values.std()) * (low < high)
    return _Profile(int(holdings.owners[site[0]]), len(values), mean, centre, spread, (low, high) if is_pair else None)


class _Values:
    def __init__(
        self,
        header: str,
        topic: str,
        codes: Indices,
        keys: list[str],
        holdings: SiteHoldings,
        spell: Callable[[int], str],
    ) -> None:
        """`spell` gives a code's value as it is written."""
        self.header, self._is_label = header, topic == _LABEL
        self._keys, self._spell = keys, spell
        self._counts: dict[int, dict[str, int]] = {}
        self._named: dict[int, set[str]] = {}
        for indices, rows in zip(holdings.sites, holdings.site_rows, strict=True):
            site, counts = int(holdings.owners[indices[0]]), np.bincount(codes[rows] + 1)[1:]
            self._counts[site] = {keys[code]: int(counts[code]) for code in np.flatnonzero(counts).tolist()}
            self._named[site] = {key for key, count in self._counts[site].items() if count >= holdings.floor.min_count}
        naming = Counter(value for named in self._named.values() for value in sorted(named))
        self._naming = (totals := _Totals(holdings)).categories(f"{topic}: sites with each value", naming)
        self._sites = totals.count(f"{topic}: sites that name a value", sum(map(bool, self._named.values())))

    def findings(self) -> Iterator[_Finding]:
        commonest = sorted(self._naming, key=lambda value: (-self._naming[value], value))[:200]
        for site, counts in self._counts.items():
            if not counts:
                continue
            named = self._named[site]
            others = self._sites - bool(named)
            shared = {value: self._naming.get(value, 0) - (value in named) for value in counts}
            lacked = {value: self._naming[value] for value in commonest if value not in counts}
            usual = [value for value, sites in lacked.items() if 2 * sites > others]
            if problem := self._other_codes(counts, shared, lacked, others) or _other_spelling(shared, lacked, others):
                codes = {key: code for code, key in enumerate(self._keys)}
                theirs = [value for value in commonest if 2 * (self._naming[value] - (value in named)) > others]
                ours = {value: self._spell(codes[value]) for value in counts}
                advice = mapping_advice.for_values(self.header, ours, {value: value for value in theirs or lacked})
                yield _Finding(site, self.header, problem, advice, camp=named)
            elif usual and sum(counts.values()) >= _ENOUGH_ROWS and (self._is_label or not any(shared.values())):
                yield _Finding(site, self.header, f"is never {_some(usual, 'or')}")

    def _other_codes(
        self, counts: Mapping[str, int], shared: Mapping[str, int], lacked: Mapping[str, int], others: int
    ) -> str:
        """The site is alone, or in the smaller of two camps, with values that the rest never have."""
        if len(counts) < 2 or len(lacked) < 2 or sum(counts.values()) < 10 or is_named(self.header, PLACE_CODE, ID):
            return ""
        allies, (most, second, *_) = max(shared.values()), lacked.values()
        # Where each site has values of its own, as with wards or doctors, there is no common coding to depart from.
        is_alone = not allies and 2 * second > others
        is_camp = min(shared.values()) == allies and allies < second == most == others - allies
        if not (is_alone or is_camp):
            return ""
        return f"is {_some(list(counts), 'or')}, and at other sites {_some(list(lacked), 'or')}"


def _other_spelling(shared: Mapping[str, int], lacked: Mapping[str, int], others: int) -> str:
    for own, allies in list(shared.items())[:200]:
        for other, sites in lacked.items():
            if allies < sites <= others - allies and mean_the_same(own, other):
                return f"has {brief(own)} where other sites have {brief(other)}"
    return ""


def _some(values: list[str], conjunction: str) -> str:
    return listed([*map(brief, values[:3]), *(["others"] if values[3:] else [])], last=conjunction)
