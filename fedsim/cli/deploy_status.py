"""`fedsim deploy status`, and a study's review, as text. What came from another machine cannot act on the terminal."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedsim.common.files import from_here
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing import consent
from fedsim.deployment.standing.consent import Review
from fedsim.deployment.standing.notices import ANSWERS
from fedsim.deployment.standing.study import Study
from fedsim.deployment.status import AWAITS_APPROVAL
from fedsim.report.wording import command, count, number, one_line

_ENDED = "finished", "failed", "cancelled"
_ENDED_SHOWN, _METRICS_SHOWN = 10, 5
_DETAILS = "row_", "client_", "worst_client_", "within_site_", "calibration_"

Status = dict[str, Any]


def describe_status(own: Kit, status: Status, in_full: bool) -> str:
    lines = _at_site(own, status, in_full) if own.manifest.site else _at_server(status, in_full)
    if status["run"]:
        lines = [*lines, f"Run: {_progress(status['run'], in_full)}", *_folders(status["run"])]
    return _as_text(lines)


def describe_review(study: Study, review: Review) -> str:
    return _as_text([f"Study {study.name}", *_indented(_review(study, review, in_full=False))])


def _as_text(lines: Iterable[str]) -> str:
    return "\n".join(one_line(line, 100_000).rstrip() for line in lines)


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _at_server(status: Status, in_full: bool) -> Iterable[str]:
    yield f"The server for {status['address']} is {'running' if status['running'] else 'not running'}."
    width = max(map(len, status["sites"]), default=0)
    for name, site in status["sites"].items():
        words = ["working" if site["working"] else "connected" if site["connected"] else "not connected"]
        words += [f"epsilon {site['epsilon']:.3g} spent"] if site["epsilon"] else []
        words += [f"also offers {', '.join(site['data'])}"] if site["data"] else []
        yield f"  site {name:<{width}}  {'; '.join(words)}"
    studies, about_the_rest = _latest(status["studies"])
    yield from about_the_rest
    for study in studies:
        is_next = study["state"] == "waiting" and set(study["sites"].values()) == {ANSWERS["ready"]}
        yield f"Study {study['name']}: {study['state']}{' for its turn' * is_next}. {_progress(study, in_full)}"
        sites = (item for item in study["sites"].items() if in_full or item[1] != ANSWERS["ready"])
        yield from _indented(f"site {site}: {words}" for site, words in sites)
        yield from _indented(filter(None, [study["error"], f"Digest: {study['digest']}" if in_full else ""]))
        yield from _folders(study)


def _latest(studies: list[Status]) -> tuple[list[Status], list[str]]:
    """All that are open and the last of those that have ended, and a line about any others."""
    earlier = {study["name"] for study in [study for study in studies if study["state"] in _ENDED][:-_ENDED_SHOWN]}
    lines = [f"({count(len(earlier), 'earlier one')} ended. Name a study to see it, or add --json.)"] if earlier else []
    return [study for study in studies if study["name"] not in earlier], lines


def _progress(run: Status, in_full: bool) -> str:
    if not run["round"]:
        return ""
    metrics = {name: value for name, value in run["metrics"].items() if value is not None}
    names = list(metrics) if in_full else [name for name in metrics if not name.startswith(_DETAILS)][:_METRICS_SHOWN]
    shown = ", ".join(f"{name} {number(metrics[name])}" for name in metrics if name in (*names, "epsilon"))
    planned = f" of {run['rounds']:,}" if run.get("rounds") and run.get("state") != "finished" else ""
    return f"Round {run['round']:,}{planned}" + f": {shown}" * bool(shown) + "."


def _folders(run: Status) -> Iterator[str]:
    label, path = ("Report", run["report"]) if run.get("report") else ("Folder", run.get("folder"))
    return _indented([f"{label}: {from_here(Path(path))}"] if path else [])


def _at_site(own: Kit, status: Status, in_full: bool) -> Iterable[str]:
    line = f"connected to {status['address']}" if status["connected"] else f"trying to reach {status['address']}"
    yield f"Site {status['site']} is {line if status['running'] else 'not running'}."
    yield _budget(status["budget"])
    studies, about_the_rest = _latest(status["studies"])
    yield from about_the_rest
    for found in studies:
        study, is_awaited = Study(own, found["name"]), found["state"] == AWAITS_APPROVAL
        yield f"Study {study.name}: {found['state']}. {_progress(found, in_full)}"
        review = consent.review_of(study) if in_full or is_awaited else None
        problem = "" if review and review.problem == found["problem"] else found["problem"]
        yield from _indented(filter(None, [found["remark"]]))
        yield from _indented(_problem(problem))
        if review:
            yield from _indented(_review(study, review, in_full))
            consent.note_shown(study, review.digest)
        if is_awaited:
            yield f"    To decide: {command('deploy', 'approve', own.path, study.name)}, or the same with `reject`."
        yield from _folders(found)


def _budget(budget: Status) -> str:
    if "error" in budget:
        return f"No study can run until this is corrected: {budget['error']}"
    spent = "without a bound" if budget["epsilon"] is None else f"{budget['epsilon']:.3g}"
    ceiling = f" of {budget['max_epsilon']:g}" if budget["max_epsilon"] else ", with no max_epsilon"
    return f"Budget spent by DP-SGD: epsilon {spent}{ceiling}, at delta {budget['delta']:g}."


def _review(study: Study, review: Review, in_full: bool) -> Iterator[str]:
    yield f"Content: {from_here(study.content)}, with the digest {review.digest[:12]}."
    yield from (f"It {deed}, so only your own approval lets it run." for deed in review.deeds[:1])
    yield from (f"It also {deed}." for deed in review.deeds[1:])
    yield from review.description
    if in_full and review.shares:
        yield from ("The summaries before round 1, in full:", *review.shares)
    yield from _problem(review.problem)


def _problem(text: str) -> list[str]:
    """It may end with lines to paste into a file."""
    return f"Problem: {text}".splitlines() if text else []
