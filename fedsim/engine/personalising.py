"""The last step by which each client makes the current model its own, before it is evaluated."""

from fedsim.base import hooks
from fedsim.base.strategy import Strategy
from fedsim.engine.collecting import collect
from fedsim.exchange.round import Round
from fedsim.runtimes.sites import Dispatch
from fedsim.store.client_states import ClientStates


def personalise(strategy: Strategy, round: Round, dispatch: Dispatch, states: ClientStates) -> None:
    """Like an evaluation, it reaches every client and costs neither traffic nor simulated time."""
    if strategy.personalised and (exchange := hooks.plan_personalising(strategy, round)).instructions:
        states.withdraw(collect(exchange, dispatch(exchange), quorum=0).dropped)
