"""Sites that write a column in other units or codes than the rest.

Each site compares its own summary with sums over all sites, so this needs no more than a secure sum gives.
"""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedsim.common.errors import brief
from fedsim.data.conventions import AGE, ID, PLACE_CODE, is_named
from fedsim.data.features import Feature
from fedsim.data.indices import Indices
from fedsim.data.labels import Labels
from fedsim.data.spelling import mean_the_same, name_key
from fedsim.data.summaries import Disagreement
from fedsim.data.table import Table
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


class _Finding(NamedTuple):
    site: int
    header: str
    text: str
    stops: bool


def compare_sites(
    table: Table,
    features: Sequence[Feature],
    labels: Labels,
    holdings: SiteHoldings,
    names: Sequence[str],
    settings: DataSettings,
) -> None:
    """Raises Disagreement on evidence of another unit or coding, and notes the sites that merely differ."""
    columns: list[_Numbers | _Values] = []
    for feature in features:
        key, topic = name_key(feature.name), f"column {feature.name!r}"
        if feature.kind == "numeric":
            columns.append(_Numbers(feature.name, topic, table.measurements(key).values, holdings))
        elif feature.kind == "categorical":
            found = table.categories(key)
            columns.append(_Values(feature.name, topic, found.codes, found.keys, holdings))
    if labels.task == "regression":
        columns.append(_Numbers(str(settings.label), "the label", labels.values, holdings))
    elif settings.time and labels.targets is not None:
        columns.append(_Numbers(settings.time, "the time", labels.targets[:, 0], holdings))
    elif labels.classes and not settings.classes:  # with the list, no site has named a label, and none can differ
        classes = list(map(str, labels.classes))
        columns.append(_Values(str(settings.label), "the label", labels.values, classes, holdings, is_label=True))
    holdings.pool.settle()
    if holdings.pool.is_alone or settings.sites_differ is True:
        return
    numbers = [column for column in columns if isinstance(column, _Numbers)]
    varied = sum(_STEP * math.sqrt(max(column.variance, 0)) > math.log(1.5) for column in numbers)
    for column in numbers:
        column.among_varied = varied > max(3, len(numbers) / 2)
    accepted = set(map(name_key, settings.sites_differ or ()))
    findings = [each for column in columns if name_key(column.header) not in accepted for each in column.findings()]
    if stops := [finding for finding in findings if finding.stops]:
        headers = list(dict.fromkeys([*(settings.sites_differ or ()), *(finding.header for finding in stops)]))
        origin = table.origin if holdings.pool.is_partial else "data.source"
        raise Disagreement(
            f"{origin}: the sites disagree. {_listed(stops, names)} "
            "Write them alike, or convert them with data.units, data.labels or data.missing. "
            f"If the difference is real, write data.sites_differ: {headers}."
        )
    if findings:
        logger.info("The sites differ, but not in units or codes. %s", _listed(findings, names))


def _listed(findings: list[_Finding], names: Sequence[str]) -> str:
    shown = [f"At site {names[each.site]}, {each.header!r} {each.text}." for each in findings[:_SHOWN]]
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
        totals = [holdings.count(f"{topic}: {name}", share) for name, share in shares.items()]
        self._sites, self._centres, self._squares, self._spreads, *coded = totals
        self._coded = dict(zip([(0.0, 1.0), (1.0, 2.0)], coded, strict=True))
        self.variance = self._squares / max(self._sites, 1) - (self._centres / max(self._sites, 1)) ** 2
        """Between the sites, of the logarithm of the column's size, in steps."""

    def findings(self) -> Iterator[_Finding]:
        for own in self._profiles:
            if self._sites - bool(own.spread) < 1:
                continue
            problem = self._other_unit(own) or self._other_pair(own) if own.spread else self._only_zeros(own)
            if problem or (own.spread and (note := self._difference(own))):
                yield _Finding(own.site, self.header, problem or note, bool(problem))

    def _other_unit(self, own: _Profile) -> str:
        """It takes the sites as two camps. Then the mean and the variance of their logarithms give the distance between
        the camps, and only a site of the smaller camp lies a standard deviation or more from the mean."""
        centre, spread = own.steps
        offset = centre - self._centres / self._sites
        if not offset or offset**2 < 0.8 * self.variance:
            return ""
        by_centre = _STEP * (offset**2 + self.variance) / offset
        by_spread = by_centre * (spread - self._spreads / self._sites) / offset
        # Children among adults differ by a factor too, but never as months do from years.
        if abs(by_centre) < math.log(9 if is_named(self.header, AGE) else _LEAST_FACTOR):
            return ""
        their_centre, their_spread = own.centre / math.exp(by_centre), own.spread / math.exp(by_spread)
        variation = max(own.spread / own.centre, their_spread / their_centre)
        tolerance = max(0.3, abs(by_centre) / 5) + 1.5 / math.sqrt(own.rows)
        # So far apart, the camps have hardly a value in common.
        least = (2.25 + 4 / math.sqrt(own.rows)) * math.sqrt(math.log1p(variation**2))
        if variation > _SKEWED and self.among_varied:
            least = max(least, math.log(_SURE_FACTOR))
        is_scaled = abs(by_centre - by_spread) <= tolerance and abs(by_centre) >= least
        if not is_scaled and abs(own.centre - their_centre) < 20 * max(own.spread, their_spread):
            return ""
        return (
            f"has mean {own.mean:.4g} and standard deviation {own.spread:.4g}, and at other sites "
            f"its values are about {_rough(their_centre)} in size, with a deviation of about {_rough(their_spread)}"
        )

    def _other_pair(self, own: _Profile) -> str:
        if own.pair not in self._coded or sum(self._coded.values()) < self._sites:
            return ""
        (other,) = self._coded.keys() - {own.pair}
        is_odd = self._coded[own.pair] <= self._coded[other]
        return "is {:g} or {:g}, and at other sites {:g} or {:g}".format(*own.pair, *other) if is_odd else ""

    def _only_zeros(self, own: _Profile) -> str:
        centre, spread = (math.exp(_STEP * total / self._sites) for total in (self._centres, self._spreads))
        is_odd = own.mean == 0 and centre > max(2, 3 * spread)
        return f"is always 0, which may mean not measured, and at other sites about {_rough(centre)}" if is_odd else ""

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
        self, header: str, topic: str, codes: Indices, keys: list[str], holdings: SiteHoldings, is_label: bool = False
    ) -> None:
        self.header, self._is_label = header, is_label
        self._counts: dict[int, dict[str, int]] = {}
        self._named: dict[int, set[str]] = {}
        for indices, rows in zip(holdings.sites, holdings.site_rows, strict=True):
            site, counts = int(holdings.owners[indices[0]]), np.bincount(codes[rows] + 1)[1:]
            self._counts[site] = {keys[code]: int(counts[code]) for code in np.flatnonzero(counts).tolist()}
            self._named[site] = {key for key, count in self._counts[site].items() if count >= holdings.floor.min_count}
        naming = Counter(value for named in self._named.values() for value in sorted(named))
        self._naming = holdings.pool.categories(f"{topic}: sites with each value", naming)
        self._sites = holdings.count(f"{topic}: sites that name a value", sum(map(bool, self._named.values())))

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
                yield _Finding(site, self.header, problem, True)
            elif usual and sum(counts.values()) >= _ENOUGH_ROWS and (self._is_label or not any(shared.values())):
                yield _Finding(site, self.header, f"is never {_some(usual, 'or')}", False)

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
    shown = [*map(brief, values[:3]), *(["others"] if values[3:] else [])]
    return f"{', '.join(shown[:-1])} {conjunction} {shown[-1]}" if shown[1:] else shown[0]
