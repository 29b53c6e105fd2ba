"""Where pooling the sites' rows would have misled. Only a simulation has the rows to show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from fedsim import Exhibit, Note, Table
from fedsim.clients.independence.baselines import Spearman, pooled_spearman, spearman_within
from fedsim.clients.independence.client import columns_of
from fedsim.clients.independence.sample import FEWEST_ROWS, Floats, Indices, complete_rows, is_complete
from fedsim.strategies.fedit.findings import Findings, adjusted
from fedsim.strategies.fedit.reporting import listed, p_text

HIDDEN, REVERSED, MADE = "hidden by pooling", "reversed by pooling", "mostly made by pooling"
MISSED, NO_TREND, AGREES = "a shared trend that the test missed", "no clear trend for Spearman to see", "agrees"
_SITES_SHOWN = 6


class Trends(NamedTuple):
    """Spearman's test of one pair, three ways."""

    pooled: Spearman
    within: Spearman
    by_site: list[Spearman | None]
    """None for a site with too few rows."""

    def p_at_any_site(self) -> float:
        """Fisher's combination of the sites' own p-values, which sees trends of opposite signs."""
        p_values = np.array([max(site.p_value, 1e-300) for site in self.by_site if site])
        return float(chdtrc(2 * len(p_values), -2 * np.log(p_values).sum()))


def verdict(trends: Trends, pooled_rejects: bool, rejects: bool, alpha: float) -> str:
    """Pooling is blamed neither for a trend that also holds within the sites, nor for a curve that Spearman misses."""
    is_clear = trends.within.p_value <= alpha
    if not pooled_rejects:
        return AGREES if not rejects else HIDDEN if is_clear or trends.p_at_any_site() <= alpha else NO_TREND
    share = trends.within.correlation / trends.pooled.correlation
    if is_clear and share < 0:
        return REVERSED
    if rejects:
        return AGREES
    return MISSED if is_clear or share >= 0.5 else MADE


def exhibits(found: Findings, title: str, plan: dict[str, Any], tables: Sequence[Floats]) -> list[Exhibit]:
    """`tables` holds each site's rows."""
    if len(tables) == 1:
        return []
    table, sites = np.vstack(tables), np.repeat(np.arange(len(tables)), [len(rows) for rows in tables])
    trends = {
        test: Trends(*_pooled_and_within(table, sites, plan, test), [_own(rows, plan, test) for rows in tables])
        for test in np.flatnonzero(found.is_used.any(axis=1)).tolist()
    }
    pooled, within = {n: trends[n].pooled for n in trends}, {n: trends[n].within for n in trends}
    rejects = adjusted(np.array([result.p_value for result in pooled.values()])) <= found.alpha
    verdicts = {
        test: verdict(trends[test], pooled_rejects, found.is_dependent[test], found.alpha)
        for test, pooled_rejects in zip(pooled, rejects, strict=True)
    }
    # What pooling distorts most comes first.
    tests = sorted(pooled, key=lambda n: (verdicts[n] == AGREES, -abs(pooled[n].correlation - within[n].correlation)))
    columns = {
        "pair": [found.question.pair(test) for test in tests],
        "finding": [verdicts[test] for test in tests],
        f"p by {title}": [found.p_values[test] for test in tests],
        "p pooled": [pooled[test].p_value for test in tests],
        "Spearman pooled": [pooled[test].correlation for test in tests],
        "within sites": [within[test].correlation for test in tests],
        "by site": [_listed_by_site(trends[test].by_site) for test in tests],
    }
    caption = (
        "Only a simulation can make this table: it reads every site's rows, which the test itself never does. With "
        "several columns or categories, Spearman is that of the strongest pair of them. Within sites is what is "
        "left of it without the sites' mean ranks, so it differs from an effect size, for which each site ranks alone."
    )
    summary = _summary(found, title, pooled, {test: verdicts[test] for test in tests})
    return [Note(summary, conclusion=True), Table("If the rows were pooled", columns, caption)]


def _pooled_and_within(table: Floats, sites: Indices, plan: dict[str, Any], test: int) -> tuple[Spearman, Spearman]:
    columns = columns_of(table, plan, plan["tests"][test])
    complete = complete_rows(*columns)
    rows = complete.informative_rows()
    sample = complete.take(rows)
    return pooled_spearman(sample), spearman_within(sample, sites[is_complete(*columns)][rows])


def _own(table: Floats, plan: dict[str, Any], test: int) -> Spearman | None:
    sample = complete_rows(*columns_of(table, plan, plan["tests"][test])).informative()
    return pooled_spearman(sample) if len(sample) >= FEWEST_ROWS else None


def _listed_by_site(sites: list[Spearman | None]) -> str:
    texts = [f"{site.correlation:z.2f}" if site else "n/a" for site in sites[:_SITES_SHOWN]]
    return ", ".join(texts + ["…"] * (len(sites) > _SITES_SHOWN))


def _summary(found: Findings, title: str, pooled: dict[int, Spearman], verdicts: dict[int, str]) -> str:
    sentences = []
    for kind in (HIDDEN, REVERSED, MADE, MISSED, NO_TREND):
        if tests := [test for test in verdicts if verdicts[test] == kind]:
            first, (correlation, p_value) = tests[0], pooled[tests[0]]
            values = f"pooled Spearman {correlation:z.2f}, {p_text(p_value)}; {title} {p_text(found.p_values[first])}"
            pairs = [f"{found.question.pair(first)} ({values})", *map(found.question.pair, tests[1:])]
            sentences.append(f"{kind[0].upper()}{kind[1:]}: {listed(pairs, 1)}.")
    return " ".join(sentences) or "Pooling the rows would have led to the same conclusion."
