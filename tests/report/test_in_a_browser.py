"""Both kinds of report in Chromium, with names that try to be code."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest

import fedsim
from fedsim.api import write_report

from support import HOSTILE, read_csv

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
MEASURE = """() => {
    const outside = (inner, outer) => inner.left < outer.left - 2 || inner.right > outer.right + 2
        || inner.top < outer.top - 2 || inner.bottom > outer.bottom + 2;
    const box = element => element.getBoundingClientRect();
    const drawn = [...document.querySelectorAll("svg text")];
    const pixels = element => parseFloat(getComputedStyle(element).fontSize);
    const scale = text => text.ownerSVGElement.getScreenCTM().a;
    return {
        overflow: document.documentElement.scrollWidth - innerWidth,
        smallest: Math.min(
            ...drawn.map(text => pixels(text) * scale(text)), ...[...document.querySelectorAll("p, td")].map(pixels)),
        clipped: drawn.filter(text => outside(box(text), box(text.ownerSVGElement))).map(text => text.textContent),
        drawn: drawn.map(text => text.textContent),
        cells: [...document.querySelectorAll("th")].map(cell => cell.textContent),
        scripts: document.scripts.length,
    };
}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A comparison in which the sites, the labels and the arms all have hostile names."""
    home = tmp_path_factory.mktemp("hostile") / "two" / "deep"
    home.mkdir(parents=True)
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=400)
    rows = {"site": rng.choice(HOSTILE, 400), "label": np.array(HOSTILE)[labels], "x": labels + rng.normal(size=400)}
    pandas.DataFrame(rows).to_csv(home / "rows.csv", index=False)
    strategies = "fedavg", "fedprox", "scaffold", "local", "centralized"
    scenario = {
        "rounds": 3,
        "data": {"source": home / "rows.csv", "label": "label"},
        "partition": {"name": "site", "column": "site"},
        "compare": {
            "seeds": [0, 1],
            "arms": {arm: {"strategy": s} for arm, s in zip(HOSTILE, strategies, strict=True)},
        },
    }
    comparison = fedsim.compare(scenario, home / "out")
    shutil.copytree(next(iter(comparison.runs.values())).path, home / "run")
    for name in ("out", "run"):
        write_report(home / name)
    return home


def test_names_stay_text_in_files_and_file_names(folder):
    root = folder.parent.parent
    assert {path.relative_to(root).parts[:3] for path in root.rglob("*") if path.is_file()} == {
        ("two", "deep", name) for name in ("rows.csv", "out", "run")
    }
    assert all(set(path.name).isdisjoint("<>=$%& ") for path in root.rglob("*"))
    quoted = {"'=1+1" if name == "=1+1" else name for name in HOSTILE}
    for file, column in (
        ("out/compare", "arm"),
        ("out/table", "arm"),
        ("out/sites", "client"),
        ("run/clients", "client"),
    ):
        assert {row[column] for row in read_csv(folder / f"{file}.csv")} == quoted
    assert set(fedsim.load(folder / "run").clients["client"]) == set(HOSTILE)
    latex = (folder / "out/table.tex").read_text("utf-8")
    assert (r"50\% \& more" in latex, r"\$x\_1\$" in latex, "<" in latex) == (True, True, False)


@pytest.mark.skipif(CHROMIUM is None, reason="install Chromium, for example with `apt-get install chromium`")
@pytest.mark.slow
def test_both_reports_are_quiet_and_readable_on_a_phone_and_a_desktop(folder):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[f"--disable-{name}" for name in QUIET])
        for kind in ("run", "out"):
            address = Path(shutil.copy(folder / kind / "report.html", f"{kind}.html")).absolute().as_uri()
            for width in (400, 1400):
                events, seen = visit(browser, address, width)
                assert events == [("request", address)]
                assert (seen["overflow"] <= 0, seen["clipped"], seen["scripts"]) == (True, [], 0)
                assert seen["smallest"] >= 11
                assert set(HOSTILE) <= set(seen["drawn"]) & set(seen["cells"])


def visit(browser, address, width):
    page, events = browser.new_page(viewport={"width": width, "height": 900}), []
    for name in ("request", "console", "pageerror", "dialog"):
        page.on(name, lambda event, name=name: events.append((name, getattr(event, "url", str(event)))))
    page.goto(address, wait_until="networkidle")
    return events, page.evaluate(MEASURE)
