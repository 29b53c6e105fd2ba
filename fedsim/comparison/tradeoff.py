"""A comparison's figure against the privacy that its arms spent."""

from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from fedsim.common.exhibits import Table
from fedsim.comparison.analysis import Analysis
from fedsim.comparison.intervals import reaches
from fedsim.report import charts
from fedsim.report.charts import Curve
from fedsim.report.page import Figure, Section


def against_epsilon(analysis: Analysis) -> Iterator[Section]:
    """A curve joins one arm over a grid of budgets or noises, or else the arms of one strategy and one level."""
    measure, name = analysis.measure, analysis.measure.name
    points: dict[tuple[str, ...], list[tuple[float, float, float | None, str]]] = {}
    plain: dict[str, float] = {}
    for group in analysis.groups:
        for line in group.lines:
            runs, arm = list(line.chosen.runs.values()), line.chosen.arm
            if line.value.mean is None:
                continue
            spent = [run.metrics.get("epsilon") for run in runs]
            if not all(spent) or not (runs[0].settings.get("privacy") or {}).get("level"):
                plain[f"{arm} {group.condition}".strip()] = line.value.mean
                continue
            settings, condition = runs[0].settings, line.chosen.cells[0].condition
            others = [
                f"{key}={value}" for key, value in condition.items() if key not in ("privacy.epsilon", "privacy.noise")
            ]
            has_grid = len(others) < len(condition)
            key = (
                arm if has_grid else str(settings["strategy"]["name"]),
                f"{settings['privacy']['level']} level",
                *others,
            )
            points.setdefault(key, []).append((max(filter(None, spent)), line.value.mean, line.value.margin, arm))
    if sum(map(len, points.values())) < 2 or not measure.is_ranked:
        return
    curves, rows = {}, []
    for key, found in points.items():
        epsilons, means, margins, arms = zip(*sorted(found, key=lambda point: point[0]), strict=True)
        curves[", ".join(key)] = Curve(epsilons, means, reaches(means, margins, measure.range))
        rows += list(zip(arms, [", ".join(key[1:])] * len(arms), epsilons, means, strict=True))
    ends = [min(row[2] for row in rows), max(row[2] for row in rows)]
    curves |= {f"{arm}, without noise": Curve(ends, [mean] * 2) for arm, mean in plain.items()}
    caption = "Means over seeds, with 95% bands. Epsilon is that of one run: choosing among runs spends more."
    figure = Figure("epsilon", f"{name} against epsilon", caption, partial(_draw, curves=curves, y=name))
    columns = dict(zip(("arm", "protects at", "epsilon", name), zip(*rows, strict=True), strict=True))
    yield Section("The price of privacy", figures=[figure], tables=[Table("", columns)])


def _draw(axes: Axes, curves: dict[str, Curve], y: str) -> None:
    charts.lines(axes, curves, "epsilon", y)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
