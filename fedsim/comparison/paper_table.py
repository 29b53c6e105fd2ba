"""table.tex: the comparison as a paper prints it, with a row for each arm and a column for each condition."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fedsim.comparison import tables
from fedsim.comparison.analysis import Analysis, Group, Line
from fedsim.comparison.design import as_text
from fedsim.comparison.latex import GREEK, as_latex
from fedsim.report.wording import one_line, slug
from fedsim.scenario.document import SHORT_FORMS, dotted

# What a page has room for. A larger table continues in further floats.
_ROWS_IN_A_FLOAT, _COLUMNS_IN_A_FLOAT = 48, 6
_CHARACTERS_IN_A_COLUMN = 56
_LONGEST_NAME = 48
_INCOMPLETE = r"$^\dagger$"


@dataclass(frozen=True)
class _Column:
    titles: tuple[str, ...]
    """From the top line of the header to the bottom one."""
    cells: dict[str, str]
    """Each arm's cell, as LaTeX."""
    width: int
    """The width in characters."""


def paper_table(analysis: Analysis, name: str) -> str:
    """`name` gives the label if the scenario has none, so that two comparisons' tables can stand in one paper."""
    settings = analysis.design.table
    label = settings.label or f"tab:{slug(name)}"
    arms = sorted((line.chosen.arm for line in analysis.groups[0].lines), key=lambda arm: arm in settings.references)
    pairs = zip(analysis.groups, _titles(analysis), strict=True)
    columns = [_column(analysis, group, titles) for group, titles in pairs]
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    lines += [f"% {one_line(note, 2000)}" for note in tables.notes(analysis)]
    heading = [rf"\caption{{{_caption(analysis, columns)}}}", rf"\label{{{label}}}"]
    for some_columns, some_arms in itertools.product(_cut(columns, _COLUMNS_IN_A_FLOAT), _cut(arms, _ROWS_IN_A_FLOAT)):
        lines += _float(heading, some_arms, some_columns, settings.references)
        heading = [rf"\caption{{Table~\ref{{{label}}}, continued.}}"]
    return "\n".join([*lines, ""])


def _cut(items: Sequence[Any], most: int) -> list[Sequence[Any]]:
    """Cut a list into parts of about equal length."""
    size = math.ceil(len(items) / math.ceil(len(items) / most))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _float(heading: list[str], arms: Sequence[str], columns: Sequence[_Column], references: list[str]) -> Iterator[str]:
    width = min(max(map(len, arms)), _LONGEST_NAME) + sum(column.width + 2 for column in columns)
    kind = "table" if width <= _CHARACTERS_IN_A_COLUMN else "table*"
    yield from (rf"\begin{{{kind}}}[tp]", r"\centering", *heading, r"\smallskip", r"\small")
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield from (rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule", *_header(columns))
    for _, together in itertools.groupby(arms, key=lambda arm: arm in references):
        yield r"\midrule"
        for arm in together:
            yield _row([as_latex(arm, _LONGEST_NAME), *(column.cells[arm] for column in columns)])
    yield from (r"\bottomrule", r"\end{tabular}}", rf"\end{{{kind}}}")


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _header(columns: Sequence[_Column]) -> Iterator[str]:
    """Columns that share their upper titles stand under one heading."""
    for depth in range(1, len(columns[0].titles)):
        cells, rules, first = [""], "", 2
        for titles, together in itertools.groupby(column.titles[:depth] for column in columns):
            count = len(list(together))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{as_latex(titles[-1], _LONGEST_NAME)}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + count - 1}}}"
            first += count
        yield from (_row(cells), rules)
    yield _row(["Method", *(as_latex(column.titles[-1], _LONGEST_NAME) for column in columns)])


def _titles(analysis: Analysis) -> list[tuple[str, ...]]:
    """For each condition, a title for each key of the grid that varies."""
    if stated := analysis.design.table.columns:
        return [(title,) for title in stated]
    conditions = [group.reference.cells[0].condition for group in analysis.groups]
    axes = {key: [condition[key] for condition in conditions] for key in conditions[0]}
    axes = {key: values for key, values in axes.items() if any(value != values[0] for value in values)}
    if not axes:
        return [(_metric(analysis),)]
    return list(zip(*(_axis_titles(key, values, list(axes)) for key, values in axes.items()), strict=True))


def _axis_titles(key: str, values: list[Any], keys: list[str]) -> list[str]:
    """A block is called by its name and by the options in which the axis's blocks differ."""
    blocks = [dotted({key: value}) for value in values]
    names = [name for block in blocks for name in block] + keys
    short_forms = {*SHORT_FORMS, *(f"{block}.{inner}" for block, inner in SHORT_FORMS.items())}

    def file_name(text: str) -> str:
        name = PurePath(text).name
        others = {value for block in blocks for value in block.values() if isinstance(value, str)} - {text}
        return text if any(PurePath(other).name == name for other in others) else name

    def words(name: str, value: Any) -> str:
        text = file_name(value) if isinstance(value, str) else as_text(value)
        if name in short_forms and isinstance(value, str):
            return text
        last = name.rpartition(".")[2]
        is_clear = all(other == name or not other.endswith(f".{last}") for other in names)
        return f"{GREEK.get(last, last.replace('_', ' ')) if is_clear else name} = {text}"

    return [
        ", ".join(words(name, value) for name, value in block.items() if any(b.get(name) != value for b in blocks))
        or "default"
        for block in blocks
    ]


def _is_percent(analysis: Analysis) -> bool:
    stated, measure = analysis.design.table.percent, analysis.measure
    return measure.is_ranked and measure.range == (0, 1) if stated is None else stated


def _metric(analysis: Analysis) -> str:
    name = analysis.measure.name.replace("_", " ")
    return name[0].upper() + name[1:] + " (%)" * _is_percent(analysis)


def _column(analysis: Analysis, group: Group, titles: tuple[str, ...]) -> _Column:
    settings, measure, scale = analysis.design.table, analysis.measure, 100 if _is_percent(analysis) else 1
    means = {line.chosen.arm: scale * line.value.mean for line in group.lines if line.value.mean is not None}
    digits = _digits(list(means.values()), scale) if settings.digits is None else settings.digits
    # Arms that the printed digits do not tell apart are all the best.
    merits = {arm: measure.sign * round(mean, digits) for arm, mean in means.items() if arm not in settings.references}
    best = max(merits.values()) if measure.is_ranked and len(merits) > 1 else math.inf
    cells, widths = {}, [min(len(titles[-1]), _LONGEST_NAME)]
    for line in group.lines:
        arm, spread = line.chosen.arm, line.std if settings.spread == "std" else line.value.margin
        if arm not in means:
            cells[arm] = "--"
            continue
        numbers = [_number(scale * value, digits) for value in (line.value.mean, spread) if value is not None]
        if merits.get(arm) == best:
            numbers = [rf"\mathbf{{{number}}}" for number in numbers]
        cells[arm] = "$" + r" \pm ".join(numbers) + "$" + _INCOMPLETE * _is_incomplete(line)
        widths.append(len(f"{means[arm]:.{digits}f}") * len(numbers) + 2)
    return _Column(titles, cells, max(widths))


def _digits(means: list[float], scale: int) -> int:
    """Two decimals for a percentage, and otherwise four significant digits of the middle mean."""
    sizes = sorted(abs(mean) for mean in means if mean)
    if scale == 100 or not sizes:
        return 2
    return min(max(3 - math.floor(math.log10(sizes[(len(sizes) - 1) // 2])), 0), 12)


def _number(value: float, digits: int) -> str:
    if abs(value) < 1e7:
        return f"{value:z.{digits}f}"
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    return rf"{mantissa} \times 10^{{{int(exponent)}}}"


def _is_incomplete(line: Line) -> bool:
    return line.seeds < len(line.chosen.cells) or bool(line.chosen.diverged)


def _caption(analysis: Analysis, columns: list[_Column]) -> str:
    """The user's words, and then what the numbers are."""
    settings, measure, over = analysis.design.table, analysis.measure, tables.repeated_over(analysis)
    spread = "standard deviation" if settings.spread == "std" else "half of the 95% interval"
    summary = f"mean ± {spread} over {over}" if over else "one seed"
    own = settings.caption.strip()
    sentences = [own + "." * (own[-1:] not in ".?!"), f"{_metric(analysis)} {measure.when}: {summary}."]
    sentences += [
        re.sub(r"validation_\w+", lambda name: name[0].replace("_", " "), sentence)
        for sentence in tables.tuning(analysis)
    ]
    cells = [cell for column in columns for cell in column.cells.values()]
    if any(r"\mathbf" in cell for cell in cells):
        sentences.append(f"The best mean{' above the line' * bool(settings.references)} is in bold.")
    if any(_INCOMPLETE in cell for cell in cells):
        sentences.append("† Some runs diverged or are missing.")
    return as_latex(" ".join(filter(None, sentences)), 4000)
