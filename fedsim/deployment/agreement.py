"""Before round 1, the server adds up the sites' summaries until each site has prepared its rows alike."""

import logging
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from fedsim.common.errors import InputError
from fedsim.core.replies import Failure
from fedsim.data.federated import FederationInfo
from fedsim.data.federated_statistics import Summaries
from fedsim.data.loader import Loaded
from fedsim.data.own_code import data_plugins
from fedsim.data.summaries import UNNAMED_CLASS
from fedsim.deployment import wire
from fedsim.deployment.dispatcher import Dispatcher
from fedsim.deployment.wire import Facts, Progress, Terms
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings
from fedsim.transforms.privacy.masking import ADVERTISE, SumFailed
from fedsim.transforms.privacy.summing import secure_sum

logger = logging.getLogger("fedsim")

_MOST_PASSES = 20
_OF_EACH_SITE = {"label", "tokenized"}  # a site may use another of the usual column names
_OF_OWN_BATCHES: dict[str, Any] = {"shape": True, "form": True, "targets": {"shape"}}
"""A network of the user's may take images of any size."""


class Agreement(BaseModel):
    """All that the server ever knows of the data. The checkpoint keeps it."""

    terms: Terms
    facts: Facts
    """What the first site said of its preprocessed rows."""
    rows: dict[str, tuple[int, int, int]]

    @property
    def sites(self) -> list[str]:
        """The sites that train."""
        return [*self.terms.sites, *self.terms.joined]

    def loaded(self, settings: Settings, document: Document, *_: Any) -> Loaded:
        dtype = torch.int64 if self.facts.is_integer else getattr(torch, settings.runtime.precision)
        info = FederationInfo(self.facts.preparation, dtype, self.rows, settings.seed)
        info.defaults = self.facts.defaults
        data = type(settings.data).model_validate(settings.data.model_dump() | self.facts.resolved)
        code = data_plugins(settings.data, document)  # so that the run's folder finds it from anywhere
        data = data.model_copy(update={key: plugin.resolved for key, plugin in code.items()})
        digests = {path: digest for plugin in code.values() for path, digest in plugin.digests().items()}
        return Loaded(info, data, settings.partition, digests)


def agree(dispatcher: Dispatcher, run: str, sites: list[str], is_secure: bool) -> Agreement:
    """It needs all the `sites`, and waits for one whose file does not fit to come back with a better one."""
    if is_secure and len(sites) < 2:
        raise InputError("privacy.secure_sum: it needs two sites or more. Add one, or remove it from the scenario.")
    while not (agreement := _attempt(dispatcher, Terms(run=run, sites=sites), is_secure)):
        pass
    return agreement


def with_newcomer(dispatcher: Dispatcher, agreement: Agreement, site: str) -> Agreement | None:
    """A site prepares its rows from the others' totals, to join a run that is under way. None if they do not fit."""
    terms = agreement.terms.model_copy(update={"joined": [*agreement.terms.joined, site]})
    progress = _one_pass(dispatcher, terms, [site])
    if not (facts := progress and progress[site].facts) or _difference(agreement.facts, facts):
        return None
    return Agreement(terms=terms, facts=agreement.facts, rows=agreement.rows | {site: facts.rows})


def _attempt(dispatcher: Dispatcher, terms: Terms, is_secure: bool) -> Agreement | None:
    processes: dict[str, str] = {}
    for _ in range(_MOST_PASSES):
        if (progress := _one_pass(dispatcher, terms, terms.sites)) is None:
            return None
        if any(processes.setdefault(site, own.process) != own.process for site, own in progress.items()):
            return None
        facts = {site: own.facts for site, own in progress.items() if own.facts}
        if len(facts) == len(progress):
            return _concluded(terms, facts)
        shares = [own.shares for own in progress.values()]
        try:
            terms.totals = terms.totals.plus(
                [_sum_securely(dispatcher, terms.sites, Summaries().plus(shares))] if is_secure else shares
            )
        except SumFailed as error:
            logger.warning("The sites' summaries are asked for again: %s.", error)
            return None
    raise InputError("the sites cannot agree on their preprocessing. Run `fedsim deploy site --check` at each.")


def _one_pass(dispatcher: Dispatcher, terms: Terms, sites: list[str]) -> dict[str, Progress] | None:
    parts, progress, errors = {wire.TERMS: terms.model_dump()}, {}, {}
    orders = {site: (dispatcher.order(wire.SUMMARISE), parts) for site in sites}
    for site, answer in dispatcher.ask(orders, needed=len(orders)).items():
        if isinstance(answer, Failure):
            errors[site] = answer.reason
            continue
        try:
            progress[site] = Progress.model_validate(answer.parts.get(wire.SUMMARISE))
        except ValidationError:
            raise InputError(f"site {site}: its summary is malformed. Check its fedsim, or revoke it.") from None
    if wire.ERRORS["unlisted"] in errors.values():
        raise InputError(f"data.classes: {UNNAMED_CLASS} Then make new kits.")
    if len(errors) == len(orders) and set(errors.values()) == {wire.ERRORS["unfit"]}:
        raise InputError("no site's data fits the scenario, and each site's own output says why. Correct one of them.")
    if len(errors) == len(orders) and wire.ERRORS["differs"] in errors.values():
        raise InputError(
            f"the sites {', '.join(errors)} write a column in different units or codes, and each one's own output "
            "names it. Correct the files, and start again."
        )
    for site, reason in errors.items():
        logger.warning("Waiting for site %s to start again: %s.", site, reason)
    return None if errors else progress


def _sum_securely(dispatcher: Dispatcher, sites: list[str], layout: Summaries) -> Summaries:
    def ask(phase: str, messages: dict[str, Any]) -> dict[str, Any]:
        shared = {"phase": phase} | ({"layout": layout.model_dump()} if phase == ADVERTISE else {})
        orders = {
            site: (dispatcher.order(wire.ADD_UP), shared | {wire.ADD_UP: sent}) for site, sent in messages.items()
        }
        answers = dispatcher.ask(orders, needed=len(orders))
        return {
            site: answer.parts.get(wire.ADD_UP) for site, answer in answers.items() if not isinstance(answer, Failure)
        }

    return layout.filled(secure_sum(sites, len(layout.vector(layout)), ask).values.tolist())


def _difference(first: Facts, second: Facts) -> str | None:
    own = dict.fromkeys(_OF_EACH_SITE, True) | (_OF_OWN_BATCHES if first.preparation.form else {})
    ours, theirs = (facts.preparation.model_dump(exclude=own) for facts in (first, second))
    return next((key for key in ours | theirs if ours.get(key) != theirs.get(key)), None)


def _concluded(terms: Terms, facts: dict[str, Facts]) -> Agreement:
    first, *others = facts
    for site in others:
        if differing := _difference(facts[first], facts[site]):
            raise InputError(
                f"sites {first} and {site} differ in the {differing} of their prepared rows. "
                "Compare what `fedsim deploy site --check` says at each."
            )
    return Agreement(terms=terms, facts=facts[first], rows={site: own.rows for site, own in facts.items()})
