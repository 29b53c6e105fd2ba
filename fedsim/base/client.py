"""The client half of a method."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from fedsim.base.flags import Flagged
from fedsim.base.scoring import Scores, score_sides
from fedsim.data.rows import ClientData, Rows
from fedsim.data.tokens import RESPONSE
from fedsim.data.written import AsWritten, Written
from fedsim.errors import InputError, blaming
from fedsim.exchange.messages import Reply
from fedsim.exchange.queries import TOPIC
from fedsim.exchange.round import Round
from fedsim.exhibits import Exhibit
from fedsim.models.model import Model
from fedsim.parts import WEIGHTS, Parts, Weights
from fedsim.randomness import forward_pass
from fedsim.scenario.schema import TrainSettings
from fedsim.tasks.generation import Generation
from fedsim.training import plain
from fedsim.training.batches import steps_asked
from fedsim.training.plain import Trained

Answer = Callable[["Client", Parts, Parts, ClientData], Parts]
"""A site's side of a query: the parts to send, from its client, the instruction, its state and its data."""

_PROMISES = {"begins_as_sent": ("begin",), "is_portable": ("loss", "penalty", "predict", "score", "work")}
"""What a class says of its hooks, which a subclass that replaces one must say again."""


class Client(Flagged):
    """Supervised training by gradient descent, in steps that a subclass can replace.

    One object serves every client, so it holds settings only. What a client remembers goes in `state`: a dict
    that is empty at first, and whose changes are kept only if the reply counts. Constructor arguments become
    YAML options.
    """

    model: Model
    """Set by the framework, like `train`, before `setup`."""
    train: TrainSettings
    default_model: str | None = None
    """The model when the scenario names none. Without it, the data decides."""
    personalised = False
    """Whether `metrics.accuracy` is the mean over the clients' own models."""
    begins_as_sent = True
    """Whether `begin` gives just the instruction's weights, so that many clients can be scored in one pass. A subclass
    that overrides `begin` starts again from False."""
    outputs: tuple[str, ...] = ()
    """The names of the files and folders that `export` adds to the run folder."""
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
    shares_rows = False
    """Whether every client has all the rows, and the partition only says how many clients there are."""
    queries: Mapping[str, Answer] = {}
    """Set by the framework to the strategy's, so that any client can answer them."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for promise, hooks in _PROMISES.items():
            deciding = next(base for base in cls.__mro__ if vars(base).keys() & {promise, *hooks})
            if promise not in vars(deciding):
                setattr(cls, promise, False)

    def defaults(self) -> dict[str, Any]:
        """Values, by dotted key, for settings that the scenario and the strategy leave out."""
        return {}

    def setup(self) -> None:
        """Prepare, once `model` and `train` are set. Raise ValueError to refuse the scenario."""

    def check(self, rows: Rows) -> None:
        """Raise InputError for unfit rows. It is called before the run, with all the rows here of each side."""

    def begin(self, instruction: Parts, state: Parts) -> Weights:
        """The weights that this client trains from, and is evaluated with."""
        weights: Weights = instruction[WEIGHTS]
        return weights

    def predict(self, weights: Weights, x: Tensor) -> Tensor:
        """The model's outputs for each row."""
        return self.model(weights, x)

    def predict_written(self, weights: Weights, cells: Written) -> dict[str, Any]:
        """The columns of `fedsim predict`, for a client that reads a table in its own way."""
        raise InputError(f"{type(self).__name__} makes no predictions. Use the files in the run's folder.")

    def loss(self, weights: Weights, batch: Rows, instruction: Parts, state: Parts) -> Tensor:
        """The loss of each row. It must be a pure function, because many clients run through it at once."""
        return self.model.criterion(self.predict(weights, batch.x), batch.y)

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor | None:
        """A term that is added to each batch's mean loss and left out of `train_loss`. Pure, like `loss`."""
        return None

    def parameter_groups(self, names: list[str], lr: float, instruction: Parts) -> list[dict[str, Any]]:
        """The optimiser's groups as in torch.optim, with names under `params`. What no group names stays frozen."""
        return [{"params": names}]

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        """The parts to send after training. This is also the place to update `state`."""
        return {WEIGHTS: trained.weights}

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """A client's whole round. Override it where the work is not gradient descent."""
        trained = plain.train(self, instruction, state, data, steps_asked(instruction, data, self.train))
        return Reply(self.reply(trained, instruction, state), len(data.train), trained.loss)

    def work_together(
        self, instructions: Sequence[Parts], states: Sequence[Parts], data: Sequence[ClientData]
    ) -> Sequence[Reply]:
        """`work` for a whole chunk, with the same results. Override both to batch it; if this raises, `work` runs."""
        return [self.work(*each) for each in zip(instructions, states, data, strict=True)]

    def evaluate(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """This client's figures on its test and validation rows. Changes to `state` are not kept."""
        if not self.model.names:
            return {}
        return score_sides(self.score, self.begin(instruction, state), data.test, data.validation)

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """The figures of some weights on some rows. The server uses it for the global model too."""
        task = self.model.task
        statistics = task.no_statistics()
        if self.as_written and not self.as_written.prepared:
            return {}
        packaged = self.model.packaged
        weights = self.model.visit(weights)
        for part in self.model.passes(rows.x, self.train):
            with forward_pass(), self.model.evaluating():
                # A matrix product's last digits depend on where its rows start in memory, and a copy is aligned.
                outputs = self.predict(weights, self.model.visit(rows.x[part].clone()))
            task.count(outputs.cpu(), rows.y[part], statistics)
            if packaged and isinstance(task, Generation):
                references = [packaged.encoder.decode(ids[marks == RESPONSE].tolist()) for ids, marks in rows.x[part]]
                task.count_texts(packaged.generate(weights, rows.x[part]), references, statistics)
        return Scores.of(task, statistics)

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        """The method's own figures, at each evaluation. `combine` makes them metrics. It must leave `state` alone."""
        return {}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """At the server: the federation's figures, from what each client's `measure` gave. By default their means."""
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

    def answer(self, instruction: Parts, state: Parts, data: ClientData) -> Parts:
        """Called by the framework for a query. Changes to `state` are not kept."""
        return self.queries[instruction.pop(TOPIC)](self, instruction, state, data)

    def bind(self, model: Model, train: TrainSettings) -> None:
        """Called by the framework, once."""
        vars(self).update(model=model, train=train)  # not setattr: a client may be a frozen dataclass
        with blaming("client", f"setting up {type(self).__name__}"):
            self.setup()

    @property
    def works_together(self) -> bool:
        """Whether it has its own `work_together`, and no subclass has changed `work` since."""
        latest = next(base for base in type(self).__mro__ if vars(base).keys() & {"work", "work_together"})
        return latest is not Client and "work_together" in vars(latest)

    @property
    def follows_steps(self) -> bool:
        """Whether it takes the number of steps that an instruction asks for, as partial work needs."""
        return not self.overrides("work")

    @property
    def device_obstacle(self) -> str | None:
        """Why `runtime.device: auto` keeps it on the CPU."""
        if self.is_portable:
            return None
        own = next(filter(self.overrides, _PROMISES["is_portable"]), None)
        return f"{type(self).__name__} {f'has its own `{own}` and ' if own else ''}is not marked `is_portable`"

    def overrides(self, *hooks: str) -> bool:
        """Whether a subclass has replaced any of these hooks. The runtimes choose their path by it."""
        return any(getattr(type(self), hook) is not getattr(Client, hook) for hook in hooks)
