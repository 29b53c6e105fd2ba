"""The studies that a site has been told of, kept on its disk as the server's notices have them."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

from fedsim.common.errors import InputError
from fedsim.common.files import from_here, write_atomically
from fedsim.deployment import kit, sent_log, status_files
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing.consent import RECORD, Record, record_of
from fedsim.deployment.standing.notices import FILE, MOST_OPEN, Answer, Entry, Notice, Stance, State
from fedsim.deployment.standing.study import Study, check_content, studies_in

logger = logging.getLogger("fedsim")

_OPEN = "waiting", "running", "without"
_ARRIVING = "arriving"


@lru_cache(maxsize=MOST_OPEN)
def warn_once(text: str) -> None:
    """Every notice would bring the same warning."""
    logger.warning("%s", text)


class Inbox:
    def __init__(self, own: Kit) -> None:
        self._kit = own
        self._states: dict[str, State] = {}
        """The states of the studies that have not ended for good, failed ones included."""
        for study in studies_in(own):
            with suppress(InputError):  # it is met again with the next notice
                if not (record := record_of(study)).has_ended:
                    self._states[study.name] = record.state
        self._refused: dict[str, str] = {}
        """The digests of contents that could not be taken in."""

    def open(self) -> list[Study]:
        return [Study(self._kit, name) for name, state in self._states.items() if state in _OPEN]

    def ends_or_changes(self, study: Study, notice: Notice) -> bool:
        entry = next((entry for entry in notice.studies if entry.name == study.name), None)
        return entry is not None and (entry.state not in _OPEN or entry.digest != study.digest)

    def take(self, notice: Notice, blocks: Mapping[str, bytes]) -> tuple[dict[str, Stance], str]:
        """Gives the stances on the studies that there is nothing to judge of, and one whose content the site lacks."""
        stances, wanted = {}, ""
        for entry in notice.studies:
            if entry.name not in self._states and (entry.state not in _OPEN or len(self._states) >= MOST_OPEN):
                continue
            enclosed = blocks if entry.name == notice.enclosed else None
            try:
                answer = self._take(Study(self._kit, entry.name), entry, enclosed)
            except InputError as error:
                warn_once(f"Study {entry.name} cannot run here: {error}")
                answer = "unable"
            if answer:
                stances[entry.name] = Stance(answer=answer, digest=entry.digest)
            if answer == "waiting" and entry.state != "without":
                wanted = wanted or entry.name
        failed = {name: Stance(answer="waiting") for name, state in self._states.items() if state == "failed"}
        return failed | stances, wanted

    def _take(self, study: Study, entry: Entry, blocks: Mapping[str, bytes] | None) -> Answer | None:
        if (record := record_of(study)).has_ended:  # its approval is used up, and its results stay as they are
            return "ended"
        self._follow(study, record, entry)
        if entry.state not in _OPEN:
            return None
        if blocks is not None:
            self._receive(study, entry.digest, blocks)
        if self._refused.get(entry.name) == entry.digest:
            return "outside"
        return None if study.digest == entry.digest else "waiting"

    def _follow(self, study: Study, record: Record, entry: Entry) -> None:
        study.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        now = record.model_copy(update={"state": entry.state, "remark": entry.remark})
        status_files.write(study.folder / RECORD, now)
        self._states[entry.name] = entry.state
        if entry.remark and entry.remark != record.remark:
            logger.info("Study %s: %s", study.name, entry.remark)
        if entry.state not in _OPEN and entry.state != record.state:
            has_model = (study.results / kit.SCENARIO).exists()
            results = f" This site's results are in {from_here(study.results)}" if has_model else ""
            logger.info(
                "Study %s %s %s.%s", study.name, "is" if entry.state == "cancelled" else "has", entry.state, results
            )
            sent_log.append(self._kit.path / kit.RUNS, study=study.name, task="end", state=entry.state)
        if now.has_ended:
            del self._states[entry.name]
            self._refused.pop(entry.name, None)

    def _receive(self, study: Study, digest: str, blocks: Mapping[str, bytes]) -> None:
        """A kill in between leaves no content, which the site then asks for again."""
        files = {name.removeprefix(FILE): content for name, content in blocks.items() if name.startswith(FILE)}
        shutil.rmtree(made := study.folder / _ARRIVING, ignore_errors=True)
        record = record_of(study)
        try:
            check_content({name: len(content) for name, content in files.items()})
            for name, content in files.items():
                (made / name).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                write_atomically(made / name, content)
            if kit.content_of(made) != sorted(files) or kit.fingerprint_of(made) != digest:
                raise InputError("its files are not those that the server announced.")
        except (InputError, OSError) as error:
            shutil.rmtree(made, ignore_errors=True)
            self._refused[study.name] = digest
            status_files.write(
                study.folder / RECORD, record.model_copy(update={"answer": "outside", "problem": str(error)})
            )
            sent_log.append(self._kit.path / kit.RUNS, study=study.name, task="answer", answer="outside", digest=digest)
            logger.warning("Study %s cannot run here: %s", study.name, error)
            return
        if record.digest not in ("", digest):
            status_files.write(study.folder / RECORD, record.model_copy(update={"is_replaced": True}))
            (study.folder / status_files.PROGRESS).unlink(missing_ok=True)  # so that it is held to the budget anew
        shutil.rmtree(study.content, ignore_errors=True)
        made.rename(study.content)
