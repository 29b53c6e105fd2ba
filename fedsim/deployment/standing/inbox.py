"""The studies that a site has been told of, kept on its disk as the server's notices have them."""

import logging
import shutil
import time
from collections.abc import Mapping

from fedsim.common.errors import InputError
from fedsim.common.files import from_here, write_atomically
from fedsim.deployment import kit, sent_log, status_files
from fedsim.deployment.kit import Kit
from fedsim.deployment.standing.consent import RECORD, Record, record_of
from fedsim.deployment.standing.notices import FILE, MOST_OPEN, Entry, Notice, Stance
from fedsim.deployment.standing.study import Study, check_content, studies_in

logger = logging.getLogger("fedsim")

_OPEN = "waiting", "running", "without"
_ARRIVING = "arriving"


class Inbox:
    def __init__(self, own: Kit) -> None:
        self._kit = own
        records = ((study, record_of(study)) for study in studies_in(own))
        self._digests = {study.name: study.digest for study, record in records if record and record.state in _OPEN}
        """For each open study, that of the content which the server has."""
        self._refused: dict[str, str] = {}
        """Those of contents that could not be taken in."""

    def open(self) -> list[tuple[Study, str]]:
        return [(Study(self._kit, name), digest) for name, digest in self._digests.items()]

    def record(self, study: Study) -> Record:
        return record_of(study) or Record(nanoseconds=time.time_ns())

    def lacks(self, study: Study) -> bool:
        """Whether its content is worth asking for."""
        return self.record(study).state != "without"

    def ends_or_changes(self, study: Study, notice: Notice) -> bool:
        entry = next((entry for entry in notice.studies if entry.name == study.name), None)
        return entry is not None and (entry.state not in _OPEN or entry.digest != study.digest)

    def take(self, notice: Notice, blocks: Mapping[str, bytes]) -> dict[str, Stance]:
        """Gives the stances on those studies that it will not keep."""
        stances = {}
        for entry in notice.studies:
            record = self.record(study := Study(self._kit, entry.name))
            if entry.state not in _OPEN and entry.name not in self._digests:
                continue
            if record.has_ended:  # its approval is used up, and its results stay as they are
                stances[entry.name] = Stance(answer="ended", digest=entry.digest)
            elif entry.name in self._digests or len(self._digests) < MOST_OPEN:
                self._follow(study, record, entry)
                if entry.name == notice.enclosed and entry.state in _OPEN:
                    self._receive(study, entry.digest, blocks)
                if self._refused.get(entry.name) == entry.digest:
                    stances[entry.name] = Stance(answer="outside", digest=entry.digest)
        return stances

    def _follow(self, study: Study, record: Record, entry: Entry) -> None:
        study.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        now = record.model_copy(update={"state": entry.state, "remark": entry.remark})
        status_files.write(study.folder / RECORD, now)
        if entry.remark and entry.remark != record.remark:
            logger.info("Study %s: %s", study.name, entry.remark)
        if entry.state in _OPEN:
            self._digests[entry.name] = entry.digest
            return
        del self._digests[entry.name]
        self._refused.pop(entry.name, None)
        has_model = (study.results / kit.SCENARIO).exists()
        results = f" This site's results are in {from_here(study.results)}" if has_model else ""
        logger.info("Study %s is %s.%s", study.name, entry.state, results)
        sent_log.append(self._kit.path / kit.RUNS, study=study.name, task="end", state=entry.state)

    def _receive(self, study: Study, digest: str, blocks: Mapping[str, bytes]) -> None:
        """A kill in between leaves no content, which the site then asks for again."""
        files = {name.removeprefix(FILE): content for name, content in blocks.items() if name.startswith(FILE)}
        shutil.rmtree(made := study.folder / _ARRIVING, ignore_errors=True)
        try:
            check_content({name: len(content) for name, content in files.items()})
            for name, content in files.items():
                (made / name).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                write_atomically(made / name, content)
            if kit.content_of(made) != sorted(files) or kit.fingerprint_of(made) != digest:
                raise InputError("its files are not those that the server announced.")
        except (InputError, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            shutil.rmtree(made, ignore_errors=True)
            self._refused[study.name] = digest
            update = {"answer": "outside", "problem": str(error)}
            status_files.write(study.folder / RECORD, self.record(study).model_copy(update=update))
            logger.warning("Study %s cannot run here: %s", study.name, error)
            return
        if (record := self.record(study)).digest not in ("", digest):
            status_files.write(study.folder / RECORD, record.model_copy(update={"is_replaced": True}))
        shutil.rmtree(study.content, ignore_errors=True)
        made.rename(study.content)
