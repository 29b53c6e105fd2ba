"""Calling a strategy's hooks: under keyed generators, with what they return checked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedsim.errors import CODE_FAILURES, Diverged, InputError, RunError, brief, describe
from fedsim.exchange.messages import Exchange, Part, expected_figures
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.exchange.updates import Updates
from fedsim.parts import WEIGHTS, Parts, Weights, apply_change, tensors_of
from fedsim.training.optimizing import AFRESH

if TYPE_CHECKING:
    from fedsim.base.strategy import Strategy


class _Misuse(Exception):
    """A hook returned something that it may not."""


@contextmanager
def calling(strategy: "Strategy", hook: str, round: Round) -> Iterator[None]:
    try:
        with round.seeding(hook):
            yield
    except InputError:  # the strategy's own word on data that only the replies could show to be unfit
        raise
    except RunError as error:  # the strategy ends the run in its own words
        raise (Diverged if isinstance(error, Diverged) else RunError)(f"round {round.number}: {error}") from error
    except CODE_FAILURES as error:
        cause = str(error) if isinstance(error, _Misuse) else f"failed: {describe(error)}"
        raise RunError(f"round {round.number}: {type(strategy).__name__}.{hook} {cause}") from error


def plan_training(strategy: "Strategy", round: Round) -> Exchange:
    return instruct_cohort(strategy, round, select_cohort(strategy, round))


def select_cohort(strategy: "Strategy", round: Round) -> list[str]:
    with calling(strategy, "select", round):
        cohort = list(strategy.select(round))
        _check_cohort(cohort, round.clients)
    return cohort


def instruct_cohort(strategy: "Strategy", round: Round, cohort: Sequence[str]) -> Exchange:
    with calling(strategy, "instruct", round):
        instructions = {client: _checked(strategy.instruct(round, client)) for client in cohort}
        exchange = Exchange("train", round, instructions, {})
        _ = exchange.bytes_down  # measuring fails on a part that cannot be sent
    return declare(strategy, exchange)


def declare(strategy: "Strategy", exchange: Exchange) -> Exchange:
    """The exchange, with the parts that the strategy expects filled in."""
    round = exchange.round
    with calling(strategy, "expects", round):
        exchange.expected.update(strategy.expects(round))
        if not all(isinstance(declared, Part) for declared in exchange.expected.values()):
            raise _Misuse("must return a dict of fedsim.Part.")
    return exchange


def plan_personalising(strategy: "Strategy", round: Round) -> Exchange:
    with calling(strategy, "instruct_personalising", round):
        asked = ((client, strategy.instruct_personalising(round, client)) for client in round.clients)
        instructions = {client: _checked(parts) | {AFRESH: True} for client, parts in asked if parts is not None}
        return Exchange("train", round, instructions, {})


def plan_evaluation(
    strategy: "Strategy", round: Round, statistics: Weights | None = None, clients: Sequence[str] | None = None
) -> Exchange:
    with calling(strategy, "instruct_evaluation", round):
        asked = round.clients if clients is None else clients
        instructions = {client: _checked(strategy.instruct_evaluation(round, client)) for client in asked}
    return Exchange("evaluate", round, instructions, expected_figures(statistics))


def common_weights(strategy: "Strategy", round: Round) -> Weights | None:
    """The weights that every client would be sent to be evaluated, if those are the same tensors for all."""
    with calling(strategy, "instruct_evaluation", round):
        first = tensors_of(_checked(strategy.instruct_evaluation(round, round.clients[0])).get(WEIGHTS))
        for client in round.clients[1:] if first else ():
            sent = strategy.instruct_evaluation(round, client)
            weights = sent.get(WEIGHTS) if isinstance(sent, dict) else None
            if weights is not first and _identities(weights) != _identities(first):
                return None
    return first


def _identities(part: object) -> dict[str, int]:
    return {name: id(tensor) for name, tensor in (tensors_of(part) or {}).items()}


def describe_client(strategy: "Strategy", round: Round, client: str) -> dict[str, Any]:
    try:
        return dict(strategy.describe(round, client))
    except CODE_FAILURES as error:
        raise RunError(f"{type(strategy).__name__}.describe failed: {describe(error)}") from error


def aggregate(strategy: "Strategy", exchange: Exchange, tally: Tally) -> Weights:
    """The global model after this exchange."""
    weights = exchange.round.weights
    with calling(strategy, "aggregate", exchange.round):
        change = strategy.aggregate(Updates(exchange, tally))
        if change is None:
            return weights
        if not isinstance(change, dict):
            raise _Misuse(f"returned a {type(change).__name__}. Return a dict of tensors, or None.")
        for name, step in change.items():
            if name not in weights:
                raise _Misuse(f"returned {brief(name)}, which is not one of the model's weights.")
            if not isinstance(step, Tensor) or step.shape != weights[name].shape:
                found = f"shape {tuple(step.shape)}" if isinstance(step, Tensor) else f"a {type(step).__name__}"
                raise _Misuse(f"returned {found} for {name!r}. Return a tensor of shape {tuple(weights[name].shape)}.")
        changed = apply_change(weights, change) if change else weights
        for name, step in change.items():
            if not (changed[name] if changed[name].is_floating_point() else step).isfinite().all():
                raise Diverged(
                    f"{type(strategy).__name__}.aggregate would put NaN or infinity into {name!r}. "
                    "If training has diverged, lower train.lr."
                )
        return changed


def _check_cohort(cohort: list[str], clients: Sequence[str]) -> None:
    for client in cohort:
        if not isinstance(client, str) or client not in clients:
            raise _Misuse(f"returned {brief(client)}. Return names from round.clients, such as {clients[0]!r}.")
    if len(set(cohort)) < len(cohort):
        raise _Misuse("returned a client twice. Return each at most once.")


def _checked(instruction: Parts) -> Parts:
    if not isinstance(instruction, dict) or not all(isinstance(name, str) for name in instruction):
        raise _Misuse("must return a dict of named parts.")
    if WEIGHTS in instruction and not isinstance(instruction[WEIGHTS], dict):
        raise _Misuse(f"must send a dict of tensors as {WEIGHTS!r}.")
    return instruction
