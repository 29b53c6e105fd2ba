"""A client whose round is several trainings, with decisions between them."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from typing import Any

from torch import nn

from fedsim.base.client import Client
from fedsim.data.rows import ClientData
from fedsim.exchange.messages import Reply
from fedsim.models.estimator import Estimator
from fedsim.parts import Parts
from fedsim.training import plain
from fedsim.training.batched import Cohort, Member
from fedsim.training.batches import STEPS, count_steps, steps_asked
from fedsim.training.mapped import CannotBatch, form
from fedsim.training.plain import Trained
from fedsim.training.sampling import count_rows

FROZEN = "frozen-names"
"""In a stage, the names of the weights to hold still."""

Stages = Generator[Parts, Trained, Reply]


class StagedClient(Client):
    """`stages` yields an instruction for each training, is sent its outcome, and returns the reply.

    A stage goes through `begin`, `loss` and `penalty` with an empty state. The clients' stages train as one batch.
    """

    is_portable = True

    def setup(self) -> None:
        if not self.model.parameters or isinstance(self.model.module, Estimator):
            raise ValueError("it needs a network to train. Name a model, such as mlp")

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        raise NotImplementedError

    def steps(self, instruction: Parts, data: ClientData) -> int:
        """Those of one ordinary training, or fewer if the instruction asks for partial work."""
        return steps_asked(instruction, data, self.train) or count_steps(count_rows(data), self.train)

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        return [{"params": [name for name in names if name not in instruction.get(FROZEN, ())]}]

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        stages, usual = self.stages(instruction, state, data), self.steps(instruction, data)
        stage, slots = _advance(stages, None), map(str, itertools.count())
        while not isinstance(stage, Reply):
            stage = _advance(stages, plain.train(self, stage, {}, data, stage.get(STEPS, usual), next(slots), state))
        return stage

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        self._check_batching()
        running = {each[2].client: self.stages(*each) for each in zip(instructions, states, data, strict=True)}
        usual = {own.client: {STEPS: self.steps(sent, own)} for sent, own in zip(instructions, data, strict=True)}
        reached = {client: _advance(stages, None) for client, stages in running.items()}
        while not all(isinstance(stage, Reply) for stage in reached.values()):
            groups: dict[Hashable, list[Member]] = defaultdict(list)
            for own in data:
                if not isinstance(stage := reached[own.client], Reply):
                    stage = usual[own.client] | stage
                    groups[form(stage)].append(Member(own, stage, {}, self.begin(stage, {})))
            for members in groups.values():
                for trained in Cohort(self, members, members[0].instruction.get(FROZEN, ())).outcomes():
                    reached[trained.data.client] = _advance(running[trained.data.client], trained)
        return [reply for reply in reached.values() if isinstance(reply, Reply)]

    @property
    def follows_steps(self) -> bool:
        return type(self).work is StagedClient.work

    def _check_batching(self) -> None:
        """The runtime leaves these checks to a client that batches itself."""
        if type(self).parameter_groups is not StagedClient.parameter_groups:
            raise CannotBatch(f"{type(self).__name__} has its own `parameter_groups`")
        if self.model.packaged:
            raise CannotBatch("they take turns on one backbone")
        if self.model.buffers or any(isinstance(layer, nn.RNNBase) for layer in self.model.module.modules()):
            raise CannotBatch("the model has buffers, as BatchNorm does, or a recurrent layer")


def _advance(stages: Stages, trained: Trained | None) -> Parts | Reply:
    try:
        return next(stages) if trained is None else stages.send(trained)
    except StopIteration as end:
        reply: Reply = end.value
        return reply
