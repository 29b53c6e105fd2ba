"""One real training step, which `fedsim check` takes to refuse what would fail in round 1."""

from dataclasses import replace

from fedsim.common.errors import RunError, SettingError
from fedsim.common.parts import Parts
from fedsim.common.randomness import keyed_globals
from fedsim.core import hooks
from fedsim.core.replies import Failure
from fedsim.core.round import Header, Op
from fedsim.runtimes.federation import Federation
from fedsim.store.checkpoint import EMPTY
from fedsim.training.dp_sgd import sealed_blanks

_CLIENTS_TRIED = 3
"""A run outlives one client's failure, so one is no reason to refuse it."""


def try_training(federation: Federation) -> None:
    """The strategy has then begun round 1, so the federation is no longer fit to run.

    A pretrained network would have to fetch its weights, and a client's own `work` cannot be held to one step.
    """
    if federation.client.model.pretrained or not federation.spec.takes_step_limit:
        return
    worker, reasons = replace(federation.worker(), transforms=()), []  # they would spend a privacy budget
    for name, instruction in _first_instructions(federation).items():
        data = federation.data.data_of(name, 1)
        data.step_limit = 1
        if federation.settings.privacy_level == "example":
            data = sealed_blanks(data, federation.client.train)
        reply, _ = worker.answer(Header(Op.TRAIN), instruction, EMPTY, data, keyed_globals)
        if not isinstance(reply, Failure):
            return
        reasons.append(reply.reason.rstrip("."))
    if reasons:
        fix = "Correct the model or the client, so that it runs in training mode and has a gradient."
        raise SettingError("model", f"a training step failed: {reasons[0]}. {fix}")


def _first_instructions(federation: Federation) -> dict[str, Parts]:
    strategy = federation.strategy
    round = federation.round(1, federation.initial_weights())
    try:
        cohort = hooks.select_cohort(strategy, round)
    except RunError:  # it may need to ask the clients, which only a run can
        cohort = list(round.clients[:_CLIENTS_TRIED])
    try:
        return dict(hooks.instruct_cohort(strategy, round, cohort[:_CLIENTS_TRIED]).instructions)
    except RunError:
        return {}
