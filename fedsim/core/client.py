"""The client half of a method, and the trainer that does its gradient descent."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedsim.common.errors import CODE_FAILURES, InputError, describe
from fedsim.common.exhibits import Exhibit
from fedsim.common.parts import WEIGHTS, Parts, Weights, map_tensors, own
from fedsim.common.randomness import forward_pass
from fedsim.core.introspection import Flagged
from fedsim.core.replies import Reply
from fedsim.core.round import Round
from fedsim.core.scores import Scores, score_splits
from fedsim.data.batch import Arguments, map_batch
from fedsim.data.federated import ClientData, Rows
from fedsim.data.written import AsWritten, Written
from fedsim.models.accelerator import is_out_of_memory
from fedsim.models.model import Model
from fedsim.scenario.train import TrainSettings
from fedsim.tasks import Floats
from fedsim.tasks.own import OwnTask

Answer = Callable[["Client", Parts, Parts, ClientData], Parts]
"""A site's half of a query: the parts to send, from its client, the instruction, its state and its data."""


@dataclass(frozen=True)
class TrainJob:
    """One client's local training."""

    data: ClientData
    instruction: Parts
    state: Parts
    start: Weights
    """What the client's `begin` gave."""
    steps: int | None = None
    """In place of the scenario's own number of epochs or steps."""
    frozen: Collection[str] = ()
    """The weights to hold still."""
    slot: str = ""
    """Of several trainings in a round, each keeps its optimiser under another name."""


@dataclass(frozen=True)
class Trained:
    """The outcome of one client's local training."""

    weights: Weights
    steps: int
    lr: float
    loss: float | None
    """The mean over every row seen, without the penalty. DP-SGD gives NaN, and the user's own loop may give none."""
    data: ClientData


class Trainer(ABC):
    """One way to carry out local training."""

    def unsupported(self, client: "Client") -> str | None:
        """Why it cannot train with this client's model and settings."""
        return None

    @abstractmethod
    def train(self, client: "Client", jobs: Sequence[TrainJob]) -> Iterable[Trained]:
        """The outcome of each job, in any order. It must not write into a job's `start`."""


class CannotBatch(Exception):
    """These clients must train one at a time. The message says why."""


USERS_CODE = "batching raised"
FAULT = "of a fault in fedsim's batched training, which we ask you to report:"


@contextmanager
def falling_back(cause: str) -> Iterator[None]:
    """Whatever fails in here is tried again for one client at a time. The innermost block gives the cause.

    The user's code may well refuse to be batched. A failure of fedsim's own says so, and the tests watch for that.
    """
    try:
        yield
    except CODE_FAILURES as error:
        if isinstance(error, CannotBatch) or is_out_of_memory(error):
            raise
        raise CannotBatch(f"{cause} {describe(error)}") from error


class ClientReporting:
    """What a client adds to the metrics, the report and the run folder."""

    outputs: tuple[str, ...] = ()
    """The names of the files and folders that `export` adds to the run folder."""

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """The method's own metrics, at each evaluation. `combine` makes them metrics. It must leave `state` alone."""
        return {}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """At the server: the federation's metrics, from what each client's `measure` gave. By default their means."""
        names = dict.fromkeys(name for own in figures.values() for name in own)
        return {name: fmean(own[name] for own in figures.values() if name in own) for name in names}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        """This client's tables and charts for the report, after the last round. A real site never sends them."""
        return ()

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        """At the server: tables and charts from the final `round.weights`, and every client's `report`."""
        return ()

    def report(self, state: Parts) -> Any:
        """What this client shows of its state after the last round. The strategy finds it in `round.reports`."""
        return None

    def export(self, instruction: Parts, state: Parts, data: ClientData, folder: Path) -> None:
        """Write this client's share of `outputs`, after the last round. The instruction is that of an evaluation."""


class Client(Flagged, ClientReporting):
    """Supervised training by gradient descent, in steps that a subclass can replace.

    Most methods need only `loss` or `penalty`, and perhaps `begin` and `reply`. One object serves every client, so it
    holds settings only. What a client remembers goes in `state`: a dict that is empty at first, and whose changes are
    kept only if the reply counts. Constructor arguments become YAML options.

    Example:
        class Decayed(fedsim.Client):
            def penalty(self, weights, instruction, state):
                return 1e-3 * sum(tensor.square().sum() for tensor in weights.values())
    """

    model: Model
    """Set by the framework, like `train`, before `setup`."""
    train: TrainSettings
    _trainer: Trainer

    def setup(self) -> None:
        """Prepare, once `model` and `train` are set. Raise ValueError to refuse the scenario."""

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        """The weights that this client trains from, and is evaluated with."""
        weights: Weights = instruction[WEIGHTS]
        return weights

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        """The model's outputs for each row."""
        return self.model(weights, x)

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        """The loss of each row. It must be a pure function, because many clients run through it at once."""
        losses: Tensor = self._through_task(self.model.task.loss, weights, batch)
        return losses

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        """A term that is added to each batch's mean loss and left out of `train_loss`. Pure, like `loss`."""
        return None

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        """The parts to send after training. This is also the place to update `state`."""
        return {WEIGHTS: trained.weights}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """A client's whole round. Override it where the work is not gradient descent."""
        trained = self.train_locally(instruction, state, data)
        return Reply(self.reply(trained, instruction, state), len(data.train), trained.loss)

    def train_locally(
        self, instruction: Parts, state: Parts, data: ClientData, steps: int | None = None, slot: str = ""
    ) -> Trained:
        """The usual training, from `begin` to the last step, for a client's own `work` to call."""
        steps = steps or data.step_limit or self.local_steps(instruction, data)
        job = TrainJob(data, instruction, state, self.begin(instruction, state), steps, slot=slot)
        return next(iter(self._trainer.train(self, [job])))

    # What fewer methods need.

    default_model: str | type | None = None
    """The model when the scenario names none. Without it, the data decides."""
    personalised = False
    """Whether `metrics.accuracy` is the mean over the clients' own models."""
    begins_as_sent = True
    """Whether `begin` gives just the instruction's weights, so that many clients can be scored in one pass. A subclass
    that overrides `begin` starts again from False."""
    earlier_defaults: ClassVar[Mapping[str, Any]] = {}
    """By option, the value that trains as an earlier release did. A run that had it, or lacked the option, keeps it."""
    stands_alone = False
    """Whether a built-in client is a method by itself, and so outlives an override of the strategy."""
    keeps_private = False
    """Whether it keeps to itself the parameters that a model marks as private."""
    unsavable: str | None = None
    """Why its weights cannot be saved in the model's own format, such as peft's."""
    is_portable = True
    """Whether it computes on any device, so that `runtime.device: auto` may use one. A subclass that overrides `loss`,
    `penalty`, `predict`, `score` or `work` starts again from False."""
    as_written: AsWritten | None = None
    """Set it, here or in the constructor, to have the rows as the user wrote them in `rows.cells`."""
    allows_dp_sgd = True
    """Whether it reads its rows only through the usual training. A class with its own `work` must say so again."""
    update_parts: tuple[str, ...] = (WEIGHTS,)
    """The parts of a training reply that are no summary of the rows, and so leave a real site of any size."""
    reply_description = ""
    """What its replies hold, in words for a site's `--check`, where the first reply of round 1 does not show that."""
    shares_rows = False
    """Whether every client has all the rows, and the partition only says how many clients there are."""
    takes_step_limit = True
    """Whether it stops at `data.step_limit`, as partial work needs. A class with its own `work` must say so again."""
    has_opaque_loop = False
    """Whether it trains in the user's own code, in which fedsim sees no step."""
    loads_own_data = False
    """Whether a scenario may leave `data` out. `data.place` then says which client it is."""
    local_trainer: Trainer | None = None
    """In place of the one that fedsim would choose."""

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario and the strategy leave out."""
        return {}

    def check(self, rows: Rows) -> None:
        """Raise InputError for unfit rows. It is called before the run, with all the rows here of each split."""

    def local_steps(self, instruction: Parts, data: ClientData) -> int | None:
        """How many steps to train for. None leaves it to the scenario's `train`."""
        return None

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        """The optimiser's groups as in torch.optim, with names under `params`. What no group names stays frozen."""
        return [{"params": names}]

    def adjust_gradients(
        self, gradients: Weights, weights: Weights, batch: Rows, instruction: Parts, state: Parts
    ) -> Weights:
        """The gradients to step along, from those of the batch's loss and the penalty."""
        return gradients

    def after_each_step(self, weights: Weights, instruction: Parts, state: Parts) -> None:
        """It may change the weights in place, as a projection does."""

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        """`work` for a whole chunk, with the same results. Override both to batch it; if this raises, `work` runs."""
        return [self.work(*each) for each in zip(instructions, states, data, strict=True)]

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """This client's metrics on its test and validation rows. Changes to `state` are not kept."""
        if not self.model.names:
            return {}
        return score_splits(self.score, self.begin(instruction, state), data.test, data.validation)

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """The metrics of some weights on some rows. The server uses it for the global model too."""
        if self.as_written and not self.as_written.prepared:
            return {}
        model, weights = self.model, self.model.visit(weights)
        if isinstance(model.task, OwnTask):
            return self._score_own(model.task, weights, rows)
        statistics = model.task.no_statistics()
        for _, part in model.parts_of(rows, self.train):
            with forward_pass(), model.evaluating():
                outputs = self.predict(weights, map_batch(model.visit, part.x))
            model.count(weights, part, outputs.cpu(), statistics)
        return Scores.of(model.task, statistics)

    def _score_own(self, task: OwnTask, weights: Weights, rows: Rows) -> Scores:
        with task.summing() as sums:
            for _, part in self.model.parts_of(rows, self.train):
                with forward_pass(), self.model.evaluating():
                    sums.add(self._through_task(task.metrics, weights, self.model.visit(part)), len(part))
            return Scores.of(task, task.statistics_of(sums))

    def _through_task(self, hook: Callable[[Any, Any], Any], weights: Weights, rows: Rows) -> Any:
        """The user's own task gets the module itself, unless `predict` has something to add to it."""
        if not isinstance(self.model.task, OwnTask):
            return hook(partial(self.predict, weights), rows)
        if type(self).predict is not Client.predict:
            return hook(lambda *given, **named: self.predict(weights, Arguments.of(*given, **named)), rows.batch)
        with self.model.accelerator.computing():
            return self.model.as_module(weights, lambda module: hook(module, rows.batch))

    def predict_written(self, weights: Weights, cells: Written) -> dict[str, Any]:
        """The columns of `fedsim predict`, for a client that reads a table in its own way."""
        raise InputError(f"{type(self).__name__} makes no predictions. Use the files in the run's folder.")


@torch.no_grad()
def row_losses(client: Client, weights: Weights, rows: Rows) -> Floats:
    """The task's loss of each row, whatever loss the client trains on."""
    weights, losses = map_tensors(own, weights), torch.zeros(len(rows), dtype=torch.float64)
    for indices, part in client.model.parts_of(rows, client.train):
        losses[indices] = Client.loss(client, weights, part, {}, {}).double()
    return losses.numpy()
