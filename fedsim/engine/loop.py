"""The round loop. It names no method and knows no runtime."""

from collections.abc import Callable

from fedsim.common.randomness import borrowed_globals
from fedsim.core.replies import PartialAggregate
from fedsim.core.spill import Overflow
from fedsim.engine.checkpointer import Checkpointer
from fedsim.engine.clock import AsynchronousScheduler, SynchronousScheduler
from fedsim.engine.evaluation import Evaluation
from fedsim.engine.evaluator import Evaluator, with_last_model
from fedsim.engine.scheduler import Record, Scheduler
from fedsim.runtimes.federation import Federation
from fedsim.runtimes.runtime import Runtime


def run_rounds(
    federation: Federation, runtime: Runtime, checkpointer: Checkpointer, on_round: Callable[[Record], None]
) -> Evaluation:
    """Train from the checkpoint to the last round, and give the final model's evaluation."""
    scheduler = _scheduler_of(federation, runtime, checkpointer)
    evaluator = Evaluator(federation, runtime, scheduler, checkpointer.states)
    state = checkpointer.state = with_last_model(checkpointer.state)
    while state.round < federation.settings.rounds and not state.stopped:
        round = evaluator.begin(state)
        with borrowed_globals():
            request = scheduler.select(round)
            replies, weights = PartialAggregate(), round.weights
            with evaluator.recording_divergence(state, request):
                replies = scheduler.send(request)
                weights = scheduler.aggregate(request, replies)
            record = scheduler.close(request, replies)
        state = checkpointer.after(round, weights, scheduler.state())
        state, record = evaluator.run_if_due(state, round, record)
        checkpointer.commit(state, record)
        on_round(record)
    checkpointer.save()
    checkpointer.revise(evaluator.choose_model(state))
    return evaluator.conclude(checkpointer.state)


def _scheduler_of(federation: Federation, runtime: Runtime, checkpointer: Checkpointer) -> Scheduler:
    overflow = Overflow(federation.settings.runtime.update_memory_mb * 1e6, checkpointer.scratch_folder)
    if federation.fleet is None:
        return Scheduler(federation, runtime, checkpointer.states, overflow)
    kind = AsynchronousScheduler if federation.spec.buffer else SynchronousScheduler
    return kind(federation, checkpointer.state.clock, runtime, checkpointer.states, overflow)
