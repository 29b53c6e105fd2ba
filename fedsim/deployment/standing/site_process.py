"""A study's process at a site. It has the rows, and neither the key, the connection, the log nor the budget.

It may run a study's code, so the site reads only JSON and bytes from it, and never a pickle.
"""

import os
import tempfile
from bisect import bisect_left
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from pydantic import BaseModel

from fedsim.common.errors import CODE_FAILURES, InputError, SettingError, held_warnings, wording_of
from fedsim.common.trust import Untrusted, trust_only
from fedsim.deployment import kit, wire
from fedsim.deployment.budget import cost_of
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Cost
from fedsim.deployment.own_rows import OwnRows
from fedsim.deployment.site_work import SiteWork, writing
from fedsim.deployment.standing.confinement import Confinement
from fedsim.deployment.standing.consent import Review
from fedsim.deployment.standing.offers import Offer
from fedsim.deployment.status_files import SiteProgress
from fedsim.deployment.transport.envelopes import Envelope
from fedsim.deployment.trial import Trial
from fedsim.deployment.wire import Receipt
from fedsim.engine.method import resolve_method
from fedsim.runtimes.federation import Federation
from fedsim.scenario import schema
from fedsim.scenario.document import read_document
from fedsim.transforms.example_level import ExampleLevel
from fedsim.transforms.privacy.accounting import Releases

_OF_THE_METHOD = "strategy", "client", "model", "train", "server", "privacy", "transforms", "data.task"


@dataclass(frozen=True)
class Job:
    kit: Kit
    """The site's kit, with the study as its content."""
    offer: Offer | None
    """None where the study's client loads its own data."""
    overrides: tuple[str, ...]
    is_approved: bool
    """Whether the operator has approved the study, and not only limits.yaml in advance."""
    confinement: Confinement | None
    scratch: Path
    results: Path

    def enter(self) -> None:
        if self.confinement:
            self.confinement.enter()
            # The libraries would otherwise look for the user's name and token, and wait for a hub out of reach.
            os.environ.setdefault("USER", "fedsim")
            os.environ["HF_TOKEN_PATH"] = str(self.scratch / "token")
            if not self.confinement.has_network:
                os.environ["HF_HUB_OFFLINE"] = "1"
        if not self.is_approved:
            trust_only(self.offer.sources if self.offer else ())
        tempfile.tempdir = os.environ["TMPDIR"] = str(self.scratch)
        os.chdir(self.kit.content)

    def rows(self) -> OwnRows:
        if not self.offer:
            return OwnRows(self.kit, None, None, self.overrides)
        return OwnRows(self.kit, self.offer.data, self.offer.test, self.overrides, self.offer.mapping(self.kit))


class Message(BaseModel):
    """From the process: a review, a round to charge, or else a reply, whose head and blocks follow."""

    review: Review | None = None
    charge: Cost | None = None
    blocks: list[str] = []
    progress: SiteProgress = SiteProgress()
    problem: str = ""
    """Why it has stopped."""


def _tell(pipe: Connection, message: Message) -> None:
    pipe.send_bytes(message.model_dump_json().encode())


def review_rows(pipe: Connection, job: Job, review: Review) -> None:
    """Add to a review what takes the method's code and the rows."""
    with held_warnings():
        try:
            review.methods = _methods(job)
            _try_rows(job, review)
        except Untrusted as error:
            review.deeds.append(error.deed)
        except CODE_FAILURES as error:
            review.refusal, review.problem = "unable", _in_words(error)
    _tell(pipe, Message(review=review))


def _methods(job: Job) -> list[str]:
    document = read_document(job.kit.content / kit.SCENARIO)
    with document.locating():
        strategy, client = resolve_method(schema.validate(document.values), document)
    names = [strategy.code.name]
    while "base" in strategy.inner:
        names.append((strategy := strategy.inner["base"]).code.name)
    return names if client.code.name == getattr(strategy.code.target, "client", "") else [*names, client.code.name]


def _try_rows(job: Job, review: Review) -> None:
    (rows := job.rows()).read()
    try:
        trial = Trial(job.kit, rows)
    except Untrusted:
        raise
    except InputError as error:  # a small site may fit a study only together with the others
        review.problem = f"Tried on this site's rows alone: {_in_words(error)}"
        return
    review.description, review.shares = trial.description(), trial.shares()
    try:
        trial.compare_columns()
    except InputError as error:  # it is the other sites' columns that count, and not the coordinator's sample
        review.problem = f"Compared with the coordinator's sample: {error}"
    if trial.federation.settings.privacy_level == "example":
        review.cost = cost_of(trial.federation.settings, trial.train_rows)
        review.rounds = 0 if rows.only_tests else _most_rounds(trial.federation, review.cost)


def _most_rounds(federation: Federation, cost: Cost) -> int:
    """Count the rounds that the study's own budget allows, if the site took part in every one."""
    (mechanism,) = (each.mechanism for each in federation.transforms if isinstance(each, ExampleLevel))
    rounds = range(1, federation.settings.rounds + 1)
    return bisect_left(rounds, True, key=lambda count: not mechanism.affords(Releases(cost.rate, cost.steps * count)))


def answer_orders(pipe: Connection, job: Job) -> None:
    """Answer orders until the site ends this process, which it does at once after an error."""

    def charge(cost: Cost) -> bool:
        _tell(pipe, Message(charge=cost))
        return pipe.recv() is True

    work = None
    while envelope := pipe.recv():
        message = Message()
        try:
            work = work or SiteWork(job.kit, job.rows(), lambda run: job.results, charge)
            with writing(job.results):
                reply, message.progress = _answered(work, envelope), work.progress
        except CODE_FAILURES as error:
            reply, message.problem = wire.seal(_receipt_for(error, work), {}), _in_words(error)
        message.blocks = list(reply.blocks)
        _tell(pipe, message)
        for content in (reply.head, *reply.blocks.values()):
            pipe.send_bytes(content)


def _receipt_for(error: BaseException, work: SiteWork | None) -> Receipt:
    """The coordinator cannot see the error, and should at least know whether to look at the study."""
    cause = error.__cause__
    if not isinstance(error, InputError) or (isinstance(cause, SettingError) and cause.key.startswith(_OF_THE_METHOD)):
        return Receipt(error="unusable")
    return work.receipt_for(error) if work else Receipt(error="unfit")


def _answered(work: SiteWork, envelope: Envelope) -> Envelope:
    order, parts = work.opened(envelope)
    if parts.get(wire.TERMS, {}).get("earlier"):  # only a stored run of format 1 has it, and no study is one
        raise InputError("the server asks for the rows to be prepared without the disclosure floor.")
    return wire.seal(*work.answer(order, parts))


def _in_words(error: BaseException) -> str:
    return " ".join([wording_of(error), *getattr(error, "__notes__", ())])
