"""The tables of a comparison: as numbers for scripts, and as text for a terminal and Markdown."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas
from rich.cells import cell_len

from fedsim.common.errors import listed
from fedsim.common.exhibits import Table
from fedsim.comparison.analysis import Analysis, Group, Line, Trial
from fedsim.comparison.design import as_text, describe_values
from fedsim.comparison.intervals import Estimate, range_of, range_of_differences
from fedsim.core.round import as_metric
from fedsim.report import wording
from fedsim.report.wording import one_line
from fedsim.scenario.compare import FINAL
from fedsim.store.checkpoint import BEST_ROUND
from fedsim.tasks.within_sites import WITHIN_SITE

Row = dict[str, Any]
_MOST_VERDICTS = 3


def run_rows(analysis: Analysis) -> list[Row]:
    """compare.csv. Only `seconds` differs when a comparison is repeated."""
    cells = analysis.design.cells
    keys = list(dict.fromkeys(key for cell in cells for key in cell.grid))
    metrics = {folder: analysis.measure.metrics(run) for folder, run in analysis.finished.items()}
    names = list(dict.fromkeys(name for own in metrics.values() for name in own))
    chosen = {line.chosen.cells[0].variant for group in analysis.groups for line in group.lines}
    rows = []
    for cell in cells:
        ended, run = analysis.runs.get(cell.folder), analysis.finished.get(cell.folder)
        row = {"arm": cell.arm, "seed": cell.seed} | ({} if cell.fold is None else {"fold": cell.fold})
        row |= {key: _scalar(cell.grid.get(key)) for key in keys}
        row |= {name: metrics.get(cell.folder, {}).get(name) for name in names if name not in row}
        if (measure := analysis.measure).round != FINAL:
            row[f"{measure.name}_{measure.round}"] = measure.value(run) if run else None
        row |= {"status": ended.status if ended else "unfinished", "chosen": cell.variant in chosen}
        row["rounds_done"] = ended.rounds if ended else None
        for name in ("bytes_up", "bytes_down", "seconds"):
            row[name] = run.history[name].sum().item() if run else None
        rows.append(row | {"model_sha256": run.model_sha256 if run else None, "folder": cell.folder})
    return rows


def arm_rows(analysis: Analysis) -> list[Row]:
    """table.csv."""
    return [
        {"arm": line.chosen.arm}
        | _condition_of(line.chosen)
        | {"chosen": describe_values(line.chosen.cells[0].point), "points_tried": _points_tried(analysis, line)}
        | {"seeds": line.seeds, "metric": analysis.measure.name, "positive": _positive_of(line)}
        | line.value.columns("mean")
        | {"std": line.std}
        | (line.difference or Estimate(None, None)).columns("difference")
        | (line.pooled.columns("pooled") if line.pooled else {})
        | line.worst_client.columns("worst_client")
        | {"target": group.target, "seeds_at_target": line.reached, "rounds_to_target": line.rounds_to_target}
        | {"bytes_to_target": line.bytes_to_target, "seconds": line.seconds, "seeds_diverged": line.chosen.diverged}
        | {"path": line.path}
        for group in analysis.groups
        for line in group.lines
    ]


def _points_tried(analysis: Analysis, line: Line) -> int:
    cell, attempts = line.chosen.cells[0], analysis.design.attempts
    return sum((own.cell.arm, own.cell.condition) == (cell.arm, cell.condition) for own in attempts) or len(line.tried)


def search_rows(analysis: Analysis) -> list[Row]:
    """search.csv."""
    attempts, chosen = analysis.design.attempts, [(cell.arm, cell.grid) for cell in analysis.design.cells]
    keys = list(dict.fromkeys(key for attempt in attempts for key in attempt.cell.grid))
    return [
        {"arm": attempt.cell.arm}
        | {key: _scalar(attempt.cell.grid.get(key)) for key in keys}
        | {"status": attempt.status, "rounds_done": attempt.rounds, "metric": attempt.metric, "value": attempt.value}
        | {"chosen": (attempt.cell.arm, attempt.cell.grid) in chosen, "error": attempt.error}
        | {"folder": attempt.cell.folder}
        for attempt in attempts
    ]


def site_rows(analysis: Analysis) -> Iterator[Row]:
    """sites.csv."""
    for group, arms in zip(analysis.groups, analysis.sites, strict=True):
        condition = _condition_of(group.reference)
        shared = condition | {"metric": analysis.measure.plain_name, "reference": group.reference.arm}
        for arm, table in arms.items():
            for client, *values in table.itertuples():
                mean, gain = site_estimates(analysis, values)
                yield {"client": client, "arm": arm} | shared | mean.columns("mean") | gain.columns("gain")


def site_estimates(analysis: Analysis, row: Iterable[Any]) -> tuple[Estimate, Estimate]:
    """A client's mean and its gain, from its row in `Analysis.sites`."""
    (mean, margin, gain, gain_margin), within = map(as_metric, row), analysis.measure.range
    return Estimate(mean, margin, within), Estimate(gain, gain_margin, range_of_differences(within))


def readable_table(analysis: Analysis) -> Table:
    rows = [_readable_row(analysis, group, line) for group in analysis.groups for line in group.lines]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    if all(line.seeds == len(line.chosen.cells) for group in analysis.groups for line in group.lines):
        del columns[analysis.repeats.noun]
    shown = {name: values for name, values in columns.items() if any(values) or name == "arm"}
    return Table("", shown, _caption(analysis))


def _readable_row(analysis: Analysis, group: Group, line: Line) -> dict[str, str]:
    targets = {other.target for other in analysis.groups}
    goal = f"{group.target:g}" if len(targets) == 1 and group.target is not None else "target"
    rounds = sent = ""
    noun, time = analysis.repeats.noun, "" if line.seconds is None else wording.duration(line.seconds)
    if line.rounds_to_target is not None:
        rounds = f"{line.rounds_to_target:,.1f}"
        sent = wording.size_in_bytes(line.bytes_to_target) if line.bytes_to_target else "none"
    elif group.target is not None and line.chosen.runs and line.reached is not None:
        rounds = f"{line.reached} of {len(line.chosen.runs)} {noun}" if line.reached else "not reached"
    return {
        "arm": line.chosen.arm,
        "condition": group.condition,
        analysis.measure.name: line.value.text(),
        "difference": line.difference.text("+") if line.difference else "",
        "pooled": line.pooled.text() if line.pooled and line.pooled.mean is not None else "",
        "worst client": line.worst_client.text() if line.worst_client.mean is not None else "",
        "target": f"{group.target:g}" if len(targets) > 1 and group.target is not None else "",
        f"rounds to {goal}": rounds,
        f"bytes to {goal}": sent,
        "time": time + f" ({line.path})" * bool(line.path and _have_different_paths(analysis)),
        noun: f"{line.seeds} of {len(line.chosen.cells)}",
        "diverged": f"{line.chosen.diverged} of {len(line.chosen.runs)} {noun}" if line.chosen.diverged else "",
        "chosen": describe_values(line.chosen.cells[0].point) if line.chosen.runs else "",
    }


def _have_different_paths(analysis: Analysis) -> bool:
    return len({line.path for group in analysis.groups for line in group.lines if line.path}) > 1


def _caption(analysis: Analysis) -> str:
    measure, first = analysis.measure, analysis.groups[0].lines[0].chosen
    sentences, each = [_about_intervals(analysis)], "fold" if analysis.design.folds else "seed"
    if measure.round != FINAL:
        sentences.append(f"The {measure.name} is {measure.when}, and the worst client is of the final model.")
    if len(analysis.groups[0].lines) > 1:
        sentences.append(f"The difference is from {first.arm}, {each} by {each}.")
    if measure.is_within_sites:
        sentences.append(f"Every arm's {measure.name} compares a row only with those of its own client.")
    elif measure.by_rows and measure.name == measure.plain_name:
        sentences.append(f"Every arm's {measure.name} is over all test rows, each scored by its own client's model.")
    if measure.name != measure.plain_name:
        sentences.append(f"The target is for {measure.plain_name} {measure.curve_scope}.")
    if _have_different_paths(analysis):
        sentences.append(
            "The arms used different trainers or devices, so their times do not compare the methods alone."
        )
    return " ".join([*sentences, *_positive_labels(analysis), *tuning(analysis)])


def tuning(analysis: Analysis) -> list[str]:
    """Sentences on how the arms' settings were chosen."""
    design = analysis.design
    if design.attempts:
        names = dict.fromkeys(own.metric for own in design.attempts if own.metric and own.status == "finished")
        by = f", judged by {listed(list(names))}" if names else ", but no trial gave a validation metric"
        searched = {attempt.cell.arm for attempt in design.attempts}
        others = list(dict.fromkeys(cell.arm for cell in design.cells if cell.arm not in searched))
        arms = f"each arm but {listed(others)}" if others else "each arm"
        return [f"Settings come from a search with the budget of {design.budget} runs for {arms}{by}."]
    tuned = [line for group in analysis.groups for line in group.lines if len(line.tried) > 1 and line.chosen.runs]
    return [
        f"Grid points are chosen by {name}." if name else "An arm with no validation metric keeps its first point."
        for name in dict.fromkeys(analysis.validation(line.chosen)[0] for line in tuned)
    ]


def repeated_over(analysis: Analysis) -> str:
    """Say what a mean is taken over, such as `5 folds and 3 seeds`. It is empty for a single run."""
    repeats, seeds = analysis.repeats, len({cell.seed for cell in analysis.design.cells})
    over = [f"{repeats.folds} {repeats.over}"] if repeats.folds else []
    return " and ".join([*over, f"{seeds} seeds"] if seeds > 1 else over)


def _about_intervals(analysis: Analysis) -> str:
    """Say what the intervals are taken over, and what they do and do not show."""
    if not (runs := repeated_over(analysis)):
        return "One seed, so there are no intervals."
    over = f"Mean ± 95% interval over {runs}."
    if not analysis.repeats.folds:
        return over
    if analysis.repeats.are_sites:
        return (
            f"{over} Each site has equal weight. The interval is a rough one for the mean over sites like these, and a "
            "single new site can lie well outside it."
        )
    return (
        f"{over} The folds share training rows, so the interval is widened (Nadeau and Bengio) and still approximate. "
        "It is for new rows at these sites, and not for a new site."
    )


def fold_rows(analysis: Analysis) -> Iterator[Row]:
    """folds.csv: the mean and the spread of every metric over the folds."""
    for line in (line for group in analysis.groups for line in group.lines) if analysis.design.folds else ():
        arm = {"arm": line.chosen.arm} | _condition_of(line.chosen)
        for name, (estimate, values) in fold_estimates(analysis, line).items():
            spread = {"std": as_metric(values.std()), "min": float(values.min()), "max": float(values.max())}
            yield arm | {"metric": name, "runs": int(values.count())} | estimate.columns("mean") | spread


def fold_estimates(analysis: Analysis, line: Line) -> dict[str, tuple[Estimate, "pandas.Series[float]"]]:
    """For each metric over all of a run's test rows, give the mean over the folds and each run's value."""
    metrics = [analysis.measure.metrics(run) for run in line.chosen.runs.values()]
    table = pandas.DataFrame(metrics, dtype=float).dropna(axis=1, how="all")
    return {
        name: (analysis.estimate(table[name].tolist(), range_of(name.removeprefix(WITHIN_SITE))), table[name])
        for name in map(str, table.columns)
        if not re.search(f"^(row|client|worst_client)_|validation_|^{BEST_ROUND}$", name)
    }


def _positive_labels(analysis: Analysis) -> list[str]:
    found = (run.preparation.positive_label for run in analysis.finished.values())
    labels = list(dict.fromkeys(label for label in found if label is not None))
    if len(labels) < 2:
        return list(map(wording.positive_label, labels))
    return [f"The runs' positive labels differ: {listed(list(map(repr, labels)))}. Set data.positive."]


def _positive_of(line: Line) -> Any:
    return next((run.preparation.positive_label for run in line.chosen.runs.values()), None)


def tally_of_sites(arm: str, gains: "pandas.Series[float]") -> str:
    gains = gains.round(12)  # gains that cancel over the seeds leave a rounding error
    return f"{arm} is ahead at {(gains > 0).sum():,} of {gains.count():,} sites and behind at {(gains < 0).sum():,}."


def verdict(analysis: Analysis) -> str:
    """The result, in a sentence for each of the first few conditions."""
    sentences = list(dict.fromkeys(_verdict_of(analysis, group) for group in analysis.groups[:_MOST_VERDICTS]))
    more = ["The table has the other conditions."] if analysis.groups[_MOST_VERDICTS:] else []
    return " ".join([*sentences, *more])


def _verdict_of(analysis: Analysis, group: Group) -> str:
    """An arm counts as better or worse only if its interval leaves out zero."""
    measure, (first, *others) = analysis.measure, group.lines
    known = [line for line in group.lines if line.value.mean is not None]
    if not known:
        return f"No run has given its {measure.name}."
    where = f"With {group.condition}, " if group.condition else ""
    if not measure.is_ranked:
        values = [f"{wording.number(line.value.mean)} for {line.chosen.arm}" for line in known]
        return f"{where}{measure.name} is {listed(values)}."
    best = max(known, key=lambda line: measure.sign * (line.value.mean or 0))
    text = f"{where}{best.chosen.arm} has {'the best ' * bool(others)}{measure.name}, {best.value.text()}"
    if analysis.repeats.folds and not others:
        text = f"{where}{measure.name} over {analysis.repeats.folds} {analysis.repeats.over} is {best.value.text()}"
    outcomes: dict[str, list[str]] = {"better than": [], "worse than": [], "not clearly different from": []}
    for line in others:
        if line.difference and line.difference.mean is not None and line.difference.margin is not None:
            gain, margin = measure.sign * line.difference.mean, line.difference.margin
            outcome = (
                "better than" if gain > margin else "worse than" if gain < -margin else "not clearly different from"
            )
            outcomes[outcome].append(line.chosen.arm)
    for outcome, arms in outcomes.items():
        text += f"; {listed(arms)} {'is' if len(arms) == 1 else 'are'} {outcome} {first.chosen.arm}" if arms else ""
    return " ".join([f"{text}.", *(_gains_of_joining(analysis) if group is analysis.groups[0] else ())])


def _gains_of_joining(analysis: Analysis) -> list[str]:
    """One large site can outweigh several small ones, so the verdict also counts the sites."""
    reference = analysis.groups[0].reference
    if not (reference.is_alone and reference.has_natural_sites):
        return []
    gains = {arm: table["gain"] for arm, table in analysis.sites[0].items() if arm != reference.arm}
    tallies = [tally_of_sites(arm, own) for arm, own in gains.items() if own.notna().any()]
    return [f"Against {reference.arm}:", *tallies] if tallies else []


def notes(analysis: Analysis) -> list[str]:
    total = len(analysis.design.cells)
    failed = sum(run.status == "failed" for run in analysis.runs.values())
    counts = {"Failed": failed, "Not finished": total - failed - len(analysis.finished)}
    missing = [
        f"{what}: {count} of {total} runs, which the table leaves out." for what, count in counts.items() if count
    ]
    if diverged := sum(trial.diverged for group in analysis.groups for line in group.lines for trial in line.tried):
        missing.append(f"Diverged: {diverged} of {total} runs. They count as results, and compare.csv has the round.")
    if blank := sum(analysis.measure.value(run) is None for run in analysis.finished.values()):
        missing.append(f"No {analysis.measure.name}: {blank} of {total} runs. Check data.test and compare.metric.")
    return [*missing, *_unequal_server_rows(analysis), *_choices_at_an_edge(analysis), *analysis.design.notes]


def _choices_at_an_edge(analysis: Analysis) -> list[str]:
    """An arm whose best value is the grid's last may be tuned worse than the others."""
    arms: dict[str, dict[str, None]] = {}
    for line in (line for group in analysis.groups for line in group.lines if line.chosen.runs):
        for key, value in line.chosen.cells[0].point.items():
            tried = [trial.cells[0].point.get(key) for trial in line.tried]
            numbers = {each for each in tried if isinstance(each, int | float) and not isinstance(each, bool)}
            if len(numbers) > 1 and value and value in (min(numbers), max(numbers)):  # nothing lies below a 0
                arms.setdefault(describe_values({key: value}), {})[line.chosen.arm] = None
    if not arms or analysis.design.attempts:
        return []
    choices = "; ".join(f"{value} for {listed(list(names))}" for value, names in arms.items())
    return [f"These choices are at the edge of the grid, so a wider grid may do better: {choices}."]


def _unequal_server_rows(analysis: Analysis) -> list[str]:
    """A strategy's own default may take rows from its clients, which only its runs' settings show."""
    lines = analysis.groups[0].lines
    shares = {
        line.chosen.arm: run.settings["data"].get("server") for line in lines for run in line.chosen.runs.values()
    }
    givers = [arm for arm, share in shares.items() if isinstance(share, float)]
    if not givers or len(set(map(as_text, shares.values()))) < 2:
        return []
    return [f"The clients of {listed(givers)} gave rows to the server. For equal rows, state data.server for all arms."]


def _condition_of(trial: Trial) -> Row:
    return {key: _scalar(value) for key, value in trial.cells[0].condition.items()}


def _scalar(value: Any) -> Any:
    return as_text(value) if isinstance(value, list | dict) else value


_MARKDOWN = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;"} | {mark: f"\\{mark}" for mark in "\\`*_[]|$~"})


def as_plain_text(table: Table) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _aligned(table, str))


def as_markdown(table: Table, notes: list[str]) -> str:
    header, *rows = _aligned(table, _markdown)
    rule = ["-" * max(cell_len(name) - 1, 2) + (":" if index else "-") for index, name in enumerate(header)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([*lines, "", _markdown(_footnotes(table, notes)), ""])


def _markdown(text: str) -> str:
    return text.translate(_MARKDOWN)


def _footnotes(table: Table, notes: list[str]) -> str:
    return " ".join(one_line(text, 2000) for text in (table.caption, *notes))


def _aligned(table: Table, escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows. The first column is flush left and the others flush right."""
    columns = []
    for index, (name, values) in enumerate(table.columns.items()):
        texts = [escape(one_line(value)) for value in (name, *values)]
        width = max(map(cell_len, texts))
        gaps = [" " * (width - cell_len(text)) for text in texts]
        columns.append([gap + text if index else text + gap for gap, text in zip(gaps, texts, strict=True)])
    return list(zip(*columns, strict=True))
