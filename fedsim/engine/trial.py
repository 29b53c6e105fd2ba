"""One real training step, which `fedsim check` takes to refuse what would fail in round 1."""

from fedsim.base import hooks
from fedsim.engine.federation import Federation
from fedsim.errors import CODE_FAILURES, RunError, SettingError, describe
from fedsim.parts import Parts, copy_parts
from fedsim.randomness import keyed_globals
from fedsim.training.batches import STEPS
from fedsim.training.optimizing import working_with
from fedsim.training.private import sealed_blanks

_CLIENTS_TRIED = 3
"""A run outlives one client's failure, so one is no reason to refuse it."""


def try_training(federation: Federation) -> None:
    """The strategy has then begun round 1, so the federation is no longer fit to run.

    A packaged network would have to fetch its weights, and a client's own `work` cannot be held to one step.
    """
    client = federation.client
    if client.model.packaged or not client.follows_steps:
        return
    failures = []
    for name, instruction in _first_instructions(federation).items():
        try:
            _take_step(federation, name, instruction)
            return
        except CODE_FAILURES as error:
            failures.append(error)
    if failures:
        cause = describe(failures[0]).rstrip(".")
        fix = "Correct the model or the client, so that it runs in training mode and has a gradient."
        raise SettingError("model", f"a training step failed: {cause}. {fix}") from failures[0]


def _first_instructions(federation: Federation) -> dict[str, Parts]:
    # Without the add-ons, which would spend a privacy budget.
    strategy = federation.addons[0].base if federation.addons else federation.strategy
    round = federation.round(1, federation.initial_weights())
    try:
        cohort = hooks.select_cohort(strategy, round)
    except RunError:  # it may need to ask the clients, which only a run can
        cohort = list(round.clients[:_CLIENTS_TRIED])
    try:
        return dict(hooks.instruct_cohort(strategy, round, cohort[:_CLIENTS_TRIED]).instructions)
    except RunError:
        return {}


def _take_step(federation: Federation, name: str, instruction: Parts) -> None:
    client, settings, data = federation.client, federation.settings, federation.partition.data_of(name, 1)
    if settings.privacy_level == "example":
        data = sealed_blanks(data, client.train)
    with keyed_globals(settings.seed, "trial step", name), working_with(client.model):
        client.work(copy_parts(instruction) | {STEPS: 1}, {}, data)
