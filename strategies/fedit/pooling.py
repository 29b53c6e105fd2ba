"""Where pooling the sites' rows would have misled. Only a simulation has the rows to show it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedsim.clients.independence.baselines import Spearman, pooled_spearman, spearman_within
from fedsim.clients.independence.client import columns_of
from fedsim.clients.independence.sample import FEWEST_ROWS, Floats, Indices, complete_rows, is_complete
from fedsim.exhibits import Exhibit, Note, Table
from fedsim.strategies.fedit.findings import Findings, adjusted
from fedsim.strategies.fedit.reporting import listed, p_text

HIDDEN, REVERSED, MADE = "hidden by pooling", "reversed by pooling", "mostly made by pooling"
MISSED, AGREES = "a shared trend that the test missed", "agrees"
_SITES_SHOWN = 6


def verdict(pooled: Spearman, within: Spearman, pooled_rejects: bool, rejects: bool, alpha: float) -> str:
    """Pooling is not blamed for a trend that also holds within the sites. There it simply has more power."""
    if not pooled_rejects:
        return HIDDEN if rejects else AGREES
    share, is_clear = within.correlation / pooled.correlation, within.p_value <= alpha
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
    pooled, within = {}, {}
    for test in np.flatnonzero(found.is_used.any(axis=1)).tolist():
        pooled[test], within[test] = _pooled_and_within(table, sites, plan, test)
    rejects = adjusted(np.array([result.p_value for result in pooled.values()])) <= found.alpha
    verdicts = {
        test: verdict(pooled[test], within[test], pooled_rejects, found.is_dependent[test], found.alpha)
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
        "by site": [_by_site(tables, plan, test) for test in tests],
    }
    caption = (
        "Only a simulation can make this table: it reads every site's rows, which the test itself never does. With "
        "several columns or categories, Spearman is that of the strongest pair of them."
    )
    summary = _summary(found, title, pooled, {test: verdicts[test] for test in tests})
    return [Note(summary, conclusion=True), Table("If the rows were pooled", columns, caption)]


def _pooled_and_within(table: Floats, sites: Indices, plan: dict[str, Any], test: int) -> tuple[Spearman, Spearman]:
    columns = columns_of(table, plan, plan["tests"][test])
    complete = complete_rows(*columns)
    rows = complete.informative_rows()
    sample = complete.take(rows)
    return pooled_spearman(sample), spearman_within(sample, sites[is_complete(*columns)][rows])


def _by_site(tables: Sequence[Floats], plan: dict[str, Any], test: int) -> str:
    texts = []
    for table in tables[:_SITES_SHOWN]:
        sample = complete_rows(*columns_of(table, plan, plan["tests"][test])).informative()
        texts.append(f"{pooled_spearman(sample).correlation:z.2f}" if len(sample) >= FEWEST_ROWS else "n/a")
    return ", ".join(texts + ["…"] * (len(tables) > _SITES_SHOWN))


def _summary(found: Findings, title: str, pooled: dict[int, Spearman], verdicts: dict[int, str]) -> str:
    sentences = []
    for kind in (HIDDEN, REVERSED, MADE, MISSED):
        if tests := [test for test in verdicts if verdicts[test] == kind]:
            first, (correlation, p_value) = tests[0], pooled[tests[0]]
            figures = f"pooled Spearman {correlation:z.2f}, {p_text(p_value)}; {title} {p_text(found.p_values[first])}"
            pairs = [f"{found.question.pair(first)} ({figures})", *map(found.question.pair, tests[1:])]
            sentences.append(f"{kind.capitalize()}: {listed(pairs, 1)}.")
    return " ".join(sentences) or "Pooling the rows would have led to the same conclusion."
