"""Asking the clients of `evaluate.unseen`. Each answers in this process, as a newcomer with no state."""

from collections.abc import Iterator
from dataclasses import replace

from fedsim.common.errors import RunError, SettingError
from fedsim.common.randomness import keyed_globals
from fedsim.core import hooks
from fedsim.core.replies import PartialAggregate
from fedsim.core.round import Op, Request, Round
from fedsim.core.spec import MethodSpec
from fedsim.core.strategy import Strategy
from fedsim.data.set_aside import Unseen
from fedsim.runtimes.federation import Federation
from fedsim.store.checkpoint import EMPTY

_KEY = "evaluate.unseen"


def check_unseen(unseen: Unseen, strategy: Strategy, spec: MethodSpec, first: Round) -> None:
    """`first` is round 0, after the strategy's `setup`."""
    if spec.shares_rows:
        raise SettingError(_KEY, f"every client of {spec.client_class} has all the rows, so none is new. Remove it.")
    if not (first.model and first.model.names and (spec.has_global_model or spec.personalised)):
        raise SettingError(_KEY, f"{spec.name} trains no model to evaluate at those clients. Remove it.")
    if spec.personalised:
        try:
            hooks.plan_evaluation(strategy, first, Op.EVALUATE, {}, unseen.partition.clients[:1])
        except RunError as error:
            raise SettingError(_KEY, f"{spec.name} has no model for a client that is new to it. Remove it.") from error


def send_to_unseen(federation: Federation, request: Request) -> Iterator[PartialAggregate]:
    """An evaluation, after any training that the strategy asks for before one. Nothing of either is kept."""
    assert federation.unseen
    worker = replace(federation.worker(), data=federation.unseen.partition)
    for chunk in worker.data.chunks(request.instructions, worker.plan.chunk):
        states = dict.fromkeys(chunk, EMPTY)
        personalising = hooks.plan_personalising(federation.strategy, request.round, chunk)
        if personalising.instructions:
            trained = worker.run_chunk(personalising, dict.fromkeys(personalising.instructions, EMPTY), keyed_globals)
            dropped = personalising.collect([trained.replies], quorum=0).dropped
            states |= {client: state for client, state in trained.states.items() if client not in dropped}
        yield worker.run_chunk(request, states, keyed_globals).replies
