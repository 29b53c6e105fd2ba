"""A client whose round is several trainings, with decisions between them."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fedsim.common.parts import Parts, form
from fedsim.core.client import OWN_BUG, CannotBatch, Client, Trained, Trainer, TrainJob, falling_back
from fedsim.core.replies import Reply
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import ClientData
from fedsim.models.estimator import Estimator
from fedsim.training.batched import BatchedTrainer
from fedsim.training.minibatches import count_steps
from fedsim.training.optimizers import KEPT_OPTIMIZER


@dataclass(frozen=True)
class Stage:
    """One local training within the round of a `StagedClient`.

    To use the default steps and freeze nothing, `stages` may yield the instruction alone.

    Args:
        instruction: What `begin`, `loss` and `penalty` receive. By default, training starts from its `weights`.
        steps: The number of steps. By default, that of an ordinary round.
        frozen: The names of the weights that this stage does not train.
    """

    instruction: Parts
    steps: int | None = None
    frozen: Sequence[str] = ()


Stages = Generator[Stage | Parts, Trained, Reply]
"""The return type of `StagedClient.stages`: a generator that yields stages, receives results and returns a reply."""


class StagedClient(Client):
    """A client that trains several times in a round, and can make decisions between the trainings.

    Write `stages` as a generator. Each stage runs the usual `begin`, `loss` and `penalty` hooks, with an empty state.
    Unlike clients that override `work`, a cohort of these clients still uses batched training.

    Examples:
        >>> import fedsim
        >>> class Twice(fedsim.StagedClient):
        ...     def stages(self, instruction, state, data):
        ...         first = yield fedsim.Stage(instruction, steps=5)
        ...         second = yield {"weights": first.weights}
        ...         return fedsim.Reply({"weights": second.weights}, len(data.train), second.loss)
    """

    is_portable = True
    takes_step_limit = True

    def setup(self) -> None:
        if not self.model.parameters or isinstance(self.model.module, Estimator):
            raise ValueError("it needs a network to train. Name a model, such as mlp")

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        """Yield each training of the round, receive its `Trained` result, and return the client's `Reply`.

        Args:
            instruction: What the strategy sent.
            state: What this client remembers between rounds. Changes are kept if the reply counts.
            data: The client's data.

        Yields:
            A `Stage`, or only the instruction for one.
        """
        raise NotImplementedError

    def steps(self, instruction: Parts, data: ClientData) -> int:
        """Count the steps of one ordinary training, which are fewer on a device that does partial work.

        Args:
            instruction: What the strategy sent.
            data: The client's data.

        Returns:
            The number of steps that a `Stage` takes by default.
        """
        return data.step_limit or self.local_steps(instruction, data) or count_steps(data.train_rows, self.train)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        stages, usual = self.stages(instruction, state, data), self.steps(instruction, data)
        stage, slots = _advance(stages, None), map(str, itertools.count())
        while not isinstance(stage, Reply):
            kept = {KEPT_OPTIMIZER: state.setdefault(KEPT_OPTIMIZER, {})} if self.train.keep_optimizer else {}
            job = replace(self._job(stage, data, usual), state=kept, slot=next(slots))
            stage = _advance(stages, next(iter(self._trainer.train(self, [job]))))
        return stage

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        trainer = self._batched_trainer
        running = {each[2].client: self.stages(*each) for each in zip(instructions, states, data, strict=True)}
        usual = {own.client: self.steps(sent, own) for sent, own in zip(instructions, data, strict=True)}
        reached = {client: _advance(stages, None) for client, stages in running.items()}
        slots = map(str, itertools.count())
        while not all(isinstance(stage, Reply) for stage in reached.values()):
            slot = next(slots)
            groups: dict[Hashable, list[TrainJob]] = defaultdict(list)
            for own in data:
                if not isinstance(stage := reached[own.client], Reply):
                    job = replace(self._job(stage, own, usual[own.client]), slot=slot)
                    groups[form(stage.instruction), *stage.frozen].append(job)
            for jobs in groups.values():
                with falling_back(OWN_BUG):
                    outcomes = list(trainer.train(self, jobs))
                for trained in outcomes:
                    reached[trained.data.client] = _advance(running[trained.data.client], trained)
        return [reply for reply in reached.values() if isinstance(reply, Reply)]

    def _job(self, stage: Stage, data: ClientData, usual_steps: int) -> TrainJob:
        start = self.begin(stage.instruction, {})
        return TrainJob(data, stage.instruction, {}, start, stage.steps or usual_steps, stage.frozen)

    @cached_property
    def _batched_trainer(self) -> Trainer:
        """Check that batching is possible, which the runtime leaves to a client with its own `work_together`."""
        trainer = BatchedTrainer(MethodSpec.read(None, self))
        if self.model.pretrained:
            raise CannotBatch("they take turns on one backbone")
        if reason := trainer.unsupported(self):
            raise CannotBatch(reason)
        return trainer


def _advance(stages: Stages, trained: Trained | None) -> Stage | Reply:
    try:
        stage = next(stages) if trained is None else stages.send(trained)
    except StopIteration as end:
        reply: Reply = end.value
        return reply
    return stage if isinstance(stage, Stage) else Stage(stage)
