"""How a server or a site is doing, read from its kit. `fedsim deploy status --json` prints it."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsim.common.errors import InputError
from fedsim.deployment import kit, status_files
from fedsim.deployment.issuing import in_site_order
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import LEDGER, Limits
from fedsim.deployment.standing import consent
from fedsim.deployment.standing.study import SUBMISSION, Study, Submission, find_study, studies_in
from fedsim.deployment.status_files import PROGRESS, STATUS, ServerStatus, SiteProgress, SiteStatus, StudyStatus
from fedsim.scenario.document import read_document

AWAITS_APPROVAL = "awaiting approval"
_TAIL_BYTES = 1024**2
_NO_METRICS = "round", "seconds", "clock", "bytes_up", "bytes_down"


def status_of(own: Kit, study: str | None = None) -> dict[str, Any]:
    studies = studies_in(own) if study is None else [find_study(own, study)]
    is_running = status_files.is_running(own.path / kit.RUNS)
    found = {"role": own.manifest.role, "address": own.manifest.address, "running": is_running}
    return found | (_of_site(own, studies, is_running) if own.manifest.site else _of_server(own, studies, is_running))


def _of_server(own: Kit, studies: list[Study], is_running: bool) -> dict[str, Any]:
    told = status_files.read(own.path / kit.RUNS / STATUS, ServerStatus) or ServerStatus()
    sites = {}
    for name in in_site_order(list(own.admitted().values())):
        site = told.sites.get(name, SiteStatus())
        presence = site.presence if is_running else "missing"
        sites[name] = {"connected": presence != "missing", "working": presence == "working"}
        sites[name] |= site.model_dump(exclude={"presence"})
    listed = []
    for study in sorted(studies, key=_submitted):
        outcome, now = study.outcome, told.studies.get(study.name, StudyStatus())
        state = outcome.state if outcome else now.state if is_running and now.state != "ready" else "waiting"
        about = {"name": study.name, "state": state, "digest": study.digest, "sites": (outcome or now).sites}
        listed.append(about | {"error": outcome.error if outcome else ""} | _of_run(study.results))
    return {"sites": sites, "studies": listed, "run": _of_run(told.run) if told.run else None}


def _submitted(study: Study) -> int:
    submission = status_files.read(study.folder / SUBMISSION, Submission)
    return submission.nanoseconds if submission else 0


def _of_run(folder: Path) -> dict[str, Any]:
    """From a run folder's plain files, which is quick and needs no torch."""
    found: dict[str, Any] = {"round": 0, "rounds": None, "metrics": {}, "folder": None, "report": None}
    if not folder.is_dir():
        return found
    found |= {
        "folder": str(folder),
        "report": str(folder / "report.html") if (folder / "report.html").exists() else None,
    }
    with suppress(InputError):
        found["rounds"] = read_document(folder / kit.SCENARIO).values.get("rounds")
    with suppress(KeyError):
        if summary := status_files.finished_summary(folder):
            return found | {"round": summary["rounds"], "metrics": summary["metrics"]}
    for record in _last_records(folder / "rounds.jsonl"):
        found["round"] = record["round"]
        numbers = (name for name, value in record.items() if isinstance(value, int | float))
        found["metrics"] |= {name: record[name] for name in numbers if name not in _NO_METRICS}
    return found


def _last_records(path: Path) -> list[dict[str, Any]]:
    """The first line may be cut here, and the last may not be whole yet."""
    records = []
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        for line in file:
            with suppress(ValueError):
                records.append(json.loads(line))
    return [record for record in records if isinstance(record, dict) and "round" in record]


def _of_site(own: Kit, studies: list[Study], is_running: bool) -> dict[str, Any]:
    runs = own.path / kit.RUNS
    records = sorted(((study, consent.record_of(study)) for study in studies), key=lambda pair: pair[1].nanoseconds)
    progress = status_files.read(runs / PROGRESS, SiteProgress)
    return {
        "site": own.manifest.site,
        "connected": status_files.is_connected(runs),
        "budget": _budget(own),
        "studies": [_at_site(study, record, is_running) for study, record in records],
        "run": progress.model_dump() if progress and not own.is_standing else None,
    }


def _budget(own: Kit) -> dict[str, Any]:
    """An epsilon of None has no bound, because a study had no noise. Limits with a mistake in them give `error`."""
    runs, epsilon = own.path / kit.RUNS, 0.0
    try:
        limits = Limits.read(own.path / kit.LIMITS)
        if (runs / LEDGER).exists():
            from fedsim.deployment.budget import Budget  # it loads torch

            epsilon = Budget(runs, limits).epsilon()
    except InputError as error:
        return {"error": str(error)}
    spent = epsilon if math.isfinite(epsilon) else None
    return {"epsilon": spent, "max_epsilon": limits.max_epsilon, "delta": limits.delta}


def _at_site(study: Study, record: consent.Record, is_running: bool) -> dict[str, Any]:
    review, progress = consent.review_of(study), status_files.read(study.folder / PROGRESS, SiteProgress)
    state = _state_at_site(study, record, review)
    has_result = (study.results / kit.SCENARIO).exists()
    return {
        "name": study.name,
        "state": "approved" if state == "running" and not is_running else state,
        "digest": study.digest,
        "approved_by": record.approved_by,
        "remark": record.remark,
        "problem": record.problem or (review.problem if review and not record.has_ended else ""),
        "sends": review.description if review else [],
        "needs_approval_because": review.deeds if review else [],
        **(progress or SiteProgress()).model_dump(),
        "folder": str(study.results) if has_result else None,
    }


def _state_at_site(study: Study, record: consent.Record, review: consent.Review | None) -> str:
    """A decision counts from when it is made, also while the site's process is not there to take it up."""
    decision = consent.decision_in_force(study)
    if decision and not decision.is_approval:
        return "rejected"
    if record.state not in ("waiting", "running"):
        return "left out" if record.state == "without" else record.state
    if record.answer in ("waiting", "changed", "rejected"):
        return "approved" if decision else AWAITS_APPROVAL if review else "arriving"
    if record.answer != "ready" or record.problem:
        return "refused"
    return "running" if record.state == "running" else "approved"
