"""The findings in words, tables and charts."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedsim import Chart, Exhibit, Forest, Graph, Note, Table
from fedsim.clients.independence.sample import MOST_CATEGORIES, Floats, Standing
from fedsim.clients.independence.trends import MOST_TRENDS
from fedsim.strategies.fedit.effect import Effect
from fedsim.strategies.fedit.findings import Findings
from fedsim.strategies.fedit.question import Question

ASSUMPTIONS = (
    "The null hypothesis is that the two are independent within every site; the sites may differ in any other way. "
    "The test assumes that a site's rows are exchangeable, so it is not for time series or repeated measures. "
    "Dependence means dependence at some site: it shows neither a cause, nor dependence at every site. "
    "A large p-value does not show independence, and the statistic is no measure of strength."
)
_SHUFFLES_DRAWN = 5000
_EFFECTS_DRAWN = 20


def exhibits(found: Findings, title: str, assumptions: str) -> Iterator[Exhibit]:
    question = found.question
    yield Note(_screening(found, title) if question.is_screening else _one_test(found, title), conclusion=True)
    yield Note(assumptions)
    yield from map(Note, _remarks(found))
    if question.is_screening:
        yield _graph(found)
    if found.effects:
        yield _forest(found, found.effects)
    if found.statistics.shape[1] > 1:
        tested = [test for test in found.ranking if found.is_used[test].any()]
        yield from (_null(found, test) for test in dict.fromkeys([tested[0], tested[-1]]))  # strongest and weakest
    if question.is_screening:
        yield pairs_table(found)


def p_text(p_value: float, name: str = "p") -> str:
    return f"{name} < 0.0001" if p_value < 1e-4 else f"{name} = {p_value:.3g}"


def listed(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    return separator.join([*items[:most], *[f"and {len(items) - most:,} more"] * (len(items) > most)])


def passed_over(question: Question) -> str:
    return (
        f"The screening passes over the columns with more than {MOST_CATEGORIES} categories or only rare ones, as "
        f"names and free text have: {listed(question.passed_over, 10)}. To test one, list it in strategy.columns."
    )


def _given(question: Question) -> str:
    return f", given {question.label(question.given)}" if question.given else ""


def _sites(found: Findings) -> str:
    used, total = int(found.is_used.any(axis=0).sum()), len(found.sites)
    return f"{used:,} of {total:,} sites" if used < total else f"{total:,} site{'s' * (total > 1)}"


def _one_test(found: Findings, title: str) -> str:
    pair = found.question.pair(0)
    claim = f"{pair} are dependent" if found.is_dependent[0] else f"there is no evidence that {pair} are dependent"
    verdict = (
        f"At the level {found.alpha:g}, {claim}{_given(found.question)}: {p_text(found.p_values[0])}, "
        f"by {title} on {found.rows[0]:,} rows at {_sites(found)}."
    )
    if found.is_close[0]:
        verdict += " That is so near the level that other shuffles could turn it: raise strategy.permutations."
    return " ".join([verdict, *_size_and_direction(found)])


def _size_and_direction(found: Findings) -> Iterator[str]:
    if (effect := found.effect(0)) is None:
        return
    interval = f"95% interval {effect.low:z.3f} to {effect.high:z.3f}"
    values = f"Spearman's correlation within sites is {effect.estimate:z.3f} ({interval})"
    if (count := len(found.question.trends(0))) > 1:
        yield f"Of {count} trends, the strongest is that of {effect.of}: {values}."
    else:
        yield f"For {effect.of}, {values}."
    has_direction = effect.low > 0 or effect.high < 0
    if has_direction and found.is_dependent[0]:
        direction = "they go together" if effect.low > 0 else "more of one goes with less of the other"
        yield f"On average over the sites, {direction}."
    elif found.is_dependent[0]:
        yield "So no one direction is shown: the trend may differ by site, or be a curve."
    elif has_direction:
        yield "The interval leaves out 0, but unlike the test it does not allow for having looked at other forms too."


def _screening(found: Findings, title: str) -> str:
    tested = np.count_nonzero(~np.isnan(found.p_values))
    return (
        f"At a false discovery rate of {found.alpha:g}, {title} finds dependence in {found.is_dependent.sum():,} of "
        f"{tested:,} pairs of columns{_given(found.question)}, at {_sites(found)}."
    )


def _remarks(found: Findings) -> Iterator[str]:
    question, shuffles = found.question, found.statistics.shape[1] - 1
    if shuffles:
        yield f"Each site shuffled its rows {shuffles:,} times, so no p-value can be below 1/{shuffles + 1:,}."
    if question.is_screening:
        yield (
            "The q-values are Benjamini and Hochberg's, which assume that the tests are independent or positively "
            "related. The run's p_value is the smallest of them, and tests that no pair at all is dependent."
        )
    if question.is_screening and found.is_close.any():
        close = listed([question.pair(test) for test in found.ranking if found.is_close[test]], separator="; ")
        yield f"Other shuffles could turn the verdict on these pairs: {close}. Raise strategy.permutations."
    if found.effects is not None:
        yield (
            "The statistic is the largest standard score among the paper's statistic, a trend that the sites share, "
            "and the sites' own trends. That combination and the effect size are fedsim's, not the paper's."
        )
        tested = np.flatnonzero(found.is_used.any(axis=1)).tolist()
        if without := [question.pair(test) for test in tested if test not in found.effects]:
            yield (
                f"These have only the paper's statistic and no effect size: {listed(without, separator='; ')}. Their "
                f"columns and categories make over {MOST_TRENDS} trends, or more than so many shuffles leave room for. "
                "Group the categories, or test fewer columns."
            )
    if question.given:
        yield (
            "Rows are compared only within strata that share their values in the given columns, and a stratum in "
            "which x or y does not vary is not used. This conditional test is fedsim's own, not the paper's."
        )
    if most := int(found.missing.max()):
        count = f"up to {most:,} for a pair, as pairs.csv shows" if question.is_screening else f"{most:,}"
        yield (
            f"Rows left out for a missing value: {count}. The result is about the complete rows, and can mislead "
            "if a value's absence depends on both x and y. A real site rounds its count up, by privacy.min_count."
        )
    if found.left_out:
        reasons = [f"{site}, because {found.why_left_out(site)}" for site in found.left_out]
        yield f"Sites left out: {listed(reasons, 10, '. ')}. clients.csv has every site."
    if untested := [question.pair(test) for test in np.flatnonzero(np.isnan(found.p_values)).tolist()]:
        yield f"No site could test these pairs: {listed(untested, separator='; ')}."
    if question.passed_over:
        yield passed_over(question)


def _null(found: Findings, test: int) -> Chart:
    observed, *null = found.statistics[test, : _SHUFFLES_DRAWN + 1].tolist()
    caption = f"The permutation null. The line is the observed {observed:.3f}, with {p_text(found.p_values[test])}."
    return Chart(
        found.question.pair(test), {"statistic of shuffled rows": null}, caption, kind="histogram", mark=observed
    )


def _forest(found: Findings, effects: dict[int, Floats]) -> Forest:
    """A screening shows each pair's strongest trend, and one test all of its own."""
    if found.question.is_screening:
        rows = [effect for effect in map(found.effect, found.ranking) if effect][:_EFFECTS_DRAWN]
    else:
        rows = list(map(Effect, *effects[0].T.tolist(), found.question.trends(0)))
    estimates, lows, highs, names = zip(*rows, strict=True)
    caption = (
        "The weighted mean of the sites' own correlations, with 95% intervals that hold for all of a test's trends "
        "together. Opposite signs cancel in it, and it does not show a curve."
    )
    return Forest("Effect sizes", names, estimates, lows, highs, caption, "Spearman within sites")


def _graph(found: Findings) -> Graph:
    question = found.question
    ends = [question.columns(test) for test in range(len(question.tests))]
    edges = [(*ends[test], found.statistics[test, 0]) for test in np.flatnonzero(found.is_dependent)]
    caption = (
        "A line joins each dependent pair, and is thicker for a larger statistic. It is no causal or direct link: "
        "a third column can make two dependent."
    )
    return Graph("Dependence graph", dict.fromkeys(name for pair in ends for name in pair), edges, caption)


def pairs_table(found: Findings) -> Table:
    question, order = found.question, found.ranking
    is_left_out = found.standing != Standing.USED
    verdicts = np.where(np.isnan(found.p_values), "untested", np.where(found.is_dependent, "yes", "no"))
    columns = {
        "x": [question.label(question.tests[test][0]) for test in order],
        "y": [question.label(question.tests[test][1]) for test in order],
        "statistic": found.statistics[order, 0].tolist(),
        "p_value": found.p_values[order].tolist(),
        "q_value": found.q_values[order].tolist(),
        "dependent": verdicts[order].tolist(),
        "sites": found.is_used.sum(axis=1)[order].tolist(),
        "rows": found.rows[order].tolist(),
        "missing_rows": found.missing[order].tolist(),
        "left_out": [listed([found.sites[n] for n in np.flatnonzero(is_left_out[test])], 20) for test in order],
    }
    if found.effects is not None:
        effects = [found.effect(test) or (None,) * 4 for test in order]
        names = "effect", "effect_low", "effect_high", "effect_of"
        columns |= dict(zip(names, zip(*effects, strict=True), strict=True))
    return Table("Pairs", columns, "The strongest evidence first. pairs.csv has them all.")
