"""A site's hold on a study's process: what it may reach, and reading what it says."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.common.files import absolute
from fedsim.common.parts import Parts
from fedsim.deployment import kit, wire
from fedsim.deployment.limits import Cost, Limits
from fedsim.deployment.standing.confinement import Confinement, landlock_version
from fedsim.deployment.standing.offers import Offering, mappings_in
from fedsim.deployment.standing.process import StudyProcess
from fedsim.deployment.standing.site_process import Job, Message
from fedsim.deployment.standing.study import Study
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.wire import Receipt

_SCRATCH = "scratch"


class Crashed(Exception):
    pass


class Outdated(Exception):
    """The study, the operator's decision, the limits or a mapping has changed while the process worked."""


class Abandoned(Exception):
    """Nobody waits for the process's answer any more."""


def is_confined(limits: Limits) -> bool:
    return limits.confine and landlock_version() > 0


def job_for(study: Study, limits: Limits, offering: Offering, loads_own_data: bool, is_approved: bool) -> Job:
    cover, site = study.cover, study.kit.manifest.site
    own = study.as_kit(sites=list(dict.fromkeys([*cover.sites, site])), columns=cover.columns)
    offer, overrides = offering.offers.get(cover.data), offering.settings_for(loads_own_data)
    scratch, results, confinement = study.folder.absolute() / _SCRATCH, study.results.absolute(), None
    if is_confined(limits):
        readable = [own.content, own.path / kit.LIMITS, *(absolute(path, own.path) for path in limits.may_read)]
        readable += [*mappings_in(own), *(offer.paths if offer else ())]
        writable = [scratch, results, *(absolute(path, own.path) for path in limits.may_write)]
        has_network = is_approved and limits.network
        if is_approved:  # only then may it load a pretrained model
            (writable if has_network else readable).extend(_model_caches(has_network))
        searched = tuple(offer.searched) if offer else ()
        confinement = Confinement(own.path, tuple(readable), searched, tuple(writable), has_network)
    return Job(own, None if loads_own_data else offer, overrides, is_approved, confinement, scratch, results)


def _model_caches(is_filled: bool) -> list[Path]:
    try:
        from huggingface_hub import constants
    except ImportError:
        return []
    caches = [Path(constants.HF_HUB_CACHE), Path(constants.HF_HOME, "xet")]
    for cache in caches if is_filled else ():
        cache.mkdir(parents=True, exist_ok=True)
    return caches


class Worker:
    def __init__(self, work: Callable[..., None], job: Job, is_current: Callable[[], bool], *arguments: Any) -> None:
        self._scratch, self._is_current = job.scratch, is_current
        self._owes_reply = False
        shutil.rmtree(job.scratch, ignore_errors=True)
        job.scratch.mkdir(mode=0o700, exist_ok=True)
        self._process = StudyProcess(work, job, *arguments, first=job.enter)

    def stop(self) -> None:
        """At once, because a state is whole at every moment."""
        self._process.stop(0)
        self._process.pipe.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def message(self, is_abandoned: Callable[[], bool]) -> Message:
        try:
            return Message.model_validate_json(self._received(is_abandoned))
        except ValueError:
            raise Crashed("it sent a malformed message") from None

    def answer(
        self, envelope: Envelope, charge: Callable[[Cost], bool], is_abandoned: Callable[[], bool]
    ) -> tuple[Message, Receipt, Parts]:
        """Work that was abandoned goes on until the next order, since it may be loading what that needs too."""
        if self._owes_reply:
            self._reply(lambda cost: False, is_abandoned)
        self._send(envelope)
        self._owes_reply = True
        message, reply = self._reply(charge, is_abandoned)
        if not self._is_current():
            raise Outdated
        try:
            return message, *wire.unseal(Receipt, reply)
        except ValueError as error:
            raise Crashed(f"its reply cannot be read: {error}") from None

    def _reply(self, charge: Callable[[Cost], bool], is_abandoned: Callable[[], bool]) -> tuple[Message, Envelope]:
        while cost := (message := self.message(is_abandoned)).charge:
            self._send(charge(cost))
        head, *blocks = (self._received(lambda: False) for _ in range(1 + len(message.blocks)))
        self._owes_reply = False
        return message, Envelope(head, dict(zip(message.blocks, blocks, strict=True)))

    def _send(self, value: object) -> None:
        with suppress(ConnectionError):  # the next read says how it ended
            self._process.pipe.send(value)

    def _received(self, is_abandoned: Callable[[], bool]) -> bytes:
        if (content := self._process.received(partial(self._keep_waiting, is_abandoned))) is None:
            raise Crashed(f"it has ended with code {self._process.exit_code}, as it does if memory runs out")
        return content

    def _keep_waiting(self, is_abandoned: Callable[[], bool]) -> None:
        if not self._is_current():
            raise Outdated
        if is_abandoned():
            raise Abandoned
