"""The coordinator's commands. They only write in the server's kit, so they need no route, and no running server."""

import itertools
import logging
import re
import time
from collections.abc import Sequence

from fedsim.common.errors import InputError, brief, suggest
from fedsim.data.sources import AT_THE_SITES
from fedsim.deployment import issuing, kit, status_files
from fedsim.deployment.kit import Kit
from fedsim.deployment.packing import pack_for_kits
from fedsim.deployment.standing.notices import MOST_OPEN
from fedsim.deployment.standing.study import (
    CONTENT,
    SUBMISSION,
    SUBMITTED,
    Cover,
    Study,
    Submission,
    check_content,
    require_standing,
    studies_in,
)
from fedsim.deployment.standing.vetting import refuse_outside
from fedsim.deployment.status_files import ServerStatus
from fedsim.scenario.document import Document, read_document

logger = logging.getLogger("fedsim")


def submit(own: Kit, document: Document, name: str | None = None, data: str = "", sites: Sequence[str] = ()) -> Study:
    """Without `sites` it is for all that the server admits, now or later."""
    require_standing(own)
    invited = _invited(own, sites)
    if name is not None:
        issuing.check_name(name, "--name", "a study")
    if data:
        issuing.check_name(data, "--data", "the sites' data")
    outcomes = [study.outcome for study in studies_in(own)]
    if sum(not outcome or outcome.state == "failed" for outcome in outcomes) >= MOST_OPEN:
        raise InputError(
            f"{own.path}: {MOST_OPEN:,} studies are waiting or have failed, which is the limit. Cancel some."
        )
    if isinstance(block := document.values.get("data"), dict) and block.get("source") is None:
        block["source"] = AT_THE_SITES  # the coordinator needs no rows
    packed = pack_for_kits(document, invited)
    if packed.mappings:
        logger.warning("data.mappings is ignored: each site keeps its own in %s.", kit.MAPPING)
    told = status_files.read(own.path / kit.RUNS / status_files.STATUS, ServerStatus) or ServerStatus()
    if data and (offered := {name for site in told.sites.values() for name in site.data}) and data not in offered:
        logger.warning("No site offers %r at present. %s", data, suggest(data, sorted(offered)))
    study = _unused(own, name, document.name)
    with issuing.new_folder(study.folder, "Submit it again") as made:
        issuing.write_content(made / CONTENT, packed)
        cover = Cover(name=study.name, data=data, sites=invited, columns=packed.columns)
        status_files.write(made / CONTENT / kit.STUDY, cover)
        check_content({file: (made / CONTENT / file).stat().st_size for file in kit.content_of(made / CONTENT)})
        with document.locating():  # as each site would
            refuse_outside(read_document(made / CONTENT / kit.SCENARIO))
        submission = Submission(nanoseconds=time.time_ns(), is_restricted=bool(sites), server_rows=packed.server_rows)
        status_files.write(made / SUBMISSION, submission)
    return study


def _invited(own: Kit, sites: Sequence[str]) -> list[str]:
    admitted = sorted(own.admitted().values())
    if not admitted:
        raise InputError(f"{own.path}: it admits no site. Add one with `fedsim deploy add`.")
    for site in sites:
        if site not in admitted:
            raise InputError(f"--sites: the server admits no site {brief(site)}. {suggest(site, admitted)}")
    return issuing.in_site_order(sites or admitted)


def _unused(own: Kit, chosen: str | None, of_file: str) -> Study:
    """A study is never replaced. Names that differ only in case are one on some sites' disks."""
    taken = {study.name.casefold() for study in studies_in(own)}

    def is_free(study: Study) -> bool:
        return study.name.casefold() not in taken and not study.results.exists()

    if chosen is not None:
        if not is_free(study := Study(own, chosen)):
            raise InputError(f"--name: {own.path / SUBMITTED} already has a study {chosen!r}. Choose another name.")
        return study
    stem = re.sub(r"[^\w.-]+", "-", of_file).strip("-._")[:50].rstrip(".") or "study"
    issuing.check_name(stem, "the file's name", "a study")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(filter(is_free, (Study(own, name) for name in names)))
