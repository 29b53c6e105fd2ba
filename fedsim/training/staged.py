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
    """One training. A stage that needs only its instruction may be yielded as that."""

    instruction: Parts
    steps: int | None = None
    frozen: Sequence[str] = ()
    """The weights to hold still."""


Stages = Generator[Stage | Parts, Trained, Reply]


class StagedClient(Client):
    """`stages` yields each training, is sent its outcome, and returns the reply.

    A stage goes through `begin`, `loss` and `penalty` with an empty state. The clients' stages train as one batch.
    """

    is_portable = True
    takes_step_limit = True

    def setup(self) -> None:
        if not self.model.parameters or isinstance(self.model.module, Estimator):
            raise ValueError("it needs a network to train. Name a model, such as mlp")

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        raise NotImplementedError

    def steps(self, instruction: Parts, data: ClientData) -> int:
        """Those of one ordinary training, or fewer on a device that does partial work."""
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
        """The plan leaves these checks to a client that batches itself."""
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
