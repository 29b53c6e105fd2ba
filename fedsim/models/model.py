"""A model as a function of its weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.common.errors import blaming
from fedsim.common.parts import Weights, map_tensors, own
from fedsim.common.randomness import forward_pass
from fedsim.data.batch import call
from fedsim.data.examples import LazyRows
from fedsim.data.federated import Rows
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import RESPONSE
from fedsim.models.accelerator import CPU, Accelerator, Held
from fedsim.models.modules import Result, Slots, as_real, call_with, layer_of, named_tensors, swapped, watching
from fedsim.models.operations import Recording
from fedsim.models.pretrained.base import PretrainedModel
from fedsim.scenario.train import TrainSettings
from fedsim.tasks import Statistics, SummedTask, Task
from fedsim.tasks.own import LOSS, OwnTask
from fedsim.tasks.text import Generation

_ROWS_AT_ONCE, _INPUTS_AT_ONCE = 1024, 2**23
_CAN_SWAP = "cuda", "mps"
"""The accelerators whose tensors can take the place of a parameter's values."""


class Model:
    """`model(weights, x)` gives the outputs under some weights, which are all that is sent, trained and stored.

    A subclass defines `init` and `apply`, and its constructor's arguments become YAML options. The model is in
    evaluation mode, except inside `training()`.
    """

    output: str | None = None
    """The folder of a run that `save` fills, beside the weights that every run stores."""
    grows = False
    """Whether a round's change is appended to each tensor, along its first axis, as an ensemble's new trees are."""
    pretrained: PretrainedModel | None = None
    """A network that the framework cannot look inside, and that speaks for itself."""
    operations: Recording = Recording()
    """Its training pass, where a run has recorded one."""
    keeps_statistics = False
    """Whether a training pass changes its buffers, where a run has tried that."""
    channels_last: frozenset[str] = frozenset()
    """The kernels whose convolutions sequential training runs in that layout, where a run has tried that."""
    has_other_references = False
    """Whether the module also reaches a parameter in some way, such as a plain list, that no stand-in would replace."""
    sample: Rows | None = None
    """A real batch, where the batches are the user's own and the rows are at hand."""

    def init(self) -> Weights:
        """The starting weights. It is called once, with `preparation` set and the global generators seeded."""
        raise NotImplementedError("a fedsim.Model needs `init`")

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs for each row."""
        raise NotImplementedError("a fedsim.Model needs `apply`")

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """The columns that `fedsim predict` writes."""
        return self.task.predictions(outputs)

    def make_task(self) -> SummedTask:
        """Its loss and its metrics, unless `data.task` names a `Task`. By default they follow from the data."""
        return self.preparation.make_task()

    def save(self, weights: Weights, folder: Path) -> None:
        """Write one model under `output`, in a form that needs no fedsim."""

    def load(self) -> None:
        """Fetch anything large that `apply` needs, once in each process. `fedsim check` never does."""

    def facts(self, train: TrainSettings) -> dict[str, str]:
        """Lines for `fedsim check`."""
        return {}

    def bind(
        self, preparation: Preprocessor, accelerator: Accelerator, dtype: torch.dtype, own_task: Task | None = None
    ) -> None:
        """Called by the framework, once. The weights are the trainable parameters and the persistent buffers."""
        self.preparation, self.accelerator, self._trains = preparation, accelerator, False
        self._at_rest: Weights = {}
        """Inside `holding`, the module's own values."""
        self._held: Slots | None = None
        self.task = OwnTask(own_task, preparation.metrics) if own_task else self.make_task()
        self.module = module = self._make_module()
        module.eval()
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in (torch.float32, torch.float64):  # half precision is the author's choice, and stays
                tensor.data = tensor.data.to(dtype)
        self.dtype = dtype

    def _make_module(self) -> nn.Module:
        return _AsModule(self)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """Frozen ones stay in the module and never travel. A tied one appears once."""
        return tuple(name for name, tensor in self.module.named_parameters() if tensor.requires_grad)

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        persistent = self.module.state_dict().keys()
        return tuple(name for name, _ in self.module.named_buffers() if name in persistent)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.parameters + self.buffers

    def initial_weights(self) -> Weights:
        tensors = self._at_rest or named_tensors(self.module)
        return {name: own(as_real(tensors[name])) for name in self.names}

    def for_module(self, weights: Mapping[str, Tensor]) -> Weights:
        """The module's own among some weights. A complex one travels as pairs of real numbers."""
        given = {name: weights[name] for name in self.names}
        return given | {name: torch.view_as_complex(given[name]) for name in self._complex}

    @cached_property
    def _complex(self) -> list[str]:
        return [
            name for name, tensor in named_tensors(self.module).items() if tensor.is_complex() and name in self.names
        ]

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        if self.accelerator.autocast is None:
            return self.apply(weights, x)
        with self.accelerator.computing():
            outputs = self.apply(weights, x)
        is_rounded = isinstance(outputs, Tensor) and outputs.dtype == self.accelerator.autocast
        return outputs.float() if is_rounded else outputs

    def as_module(self, weights: Mapping[str, Tensor], use: Callable[[nn.Module], Result]) -> Result:
        """What `use` makes of the module while that has these weights."""
        if self._held and self.is_training and self._held.has(weights, self.names):
            result = use(self.module)
            if self.buffers and isinstance(weights, dict):
                weights.update({name: self._held.tensor(name) for name in self.buffers})
            return result
        given = self.for_module(weights)
        if not all(tensor.is_cpu for tensor in given.values()):
            given |= self._fixed_on_device
        if not self.is_training:  # some layers write into their buffers in either mode, as quantisation's observers do
            given |= {name: given[name].clone() for name in self.buffers}
        if self.has_other_references and not self._at_rest:
            with swapped(Slots(self.module), given):
                return use(self.module)
        result = call_with(self.module, given, use, self._has_tied_weights)
        if self.is_training and isinstance(weights, dict):  # a module may replace a buffer instead of writing into it
            weights.update({name: as_real(given[name]) for name in self.buffers})
        return result

    @cached_property
    def _has_tied_weights(self) -> bool:
        return len(self.module.state_dict()) > len(self.buffers) + len(list(self.module.parameters()))

    @cached_property
    def _fixed_on_device(self) -> Weights:
        tensors = self._at_rest or named_tensors(self.module)
        return self.accelerator.put({name: one for name, one in tensors.items() if name not in self.names})

    @contextmanager
    def holding(self, weights: Weights) -> Iterator[Weights]:
        """For a training: the module's own tensors with these values, which they share.

        The module then trains as in a plain loop, with its hooks on gradients and with recomputed activations.
        """
        tensors = (slots := Slots(self.module)).found
        fits = all(
            (weights[name].shape, weights[name].dtype) == (tensors[name].shape, tensors[name].dtype)
            and (weights[name].is_cpu or weights[name].device.type in _CAN_SWAP)
            for name in self.names
        )
        if self.pretrained or not fits:
            yield weights
            return
        given = {name: weights[name] for name in self.names}
        given |= {} if all(tensor.is_cpu for tensor in given.values()) else self._fixed_on_device
        outer = self._at_rest, self._held
        self._at_rest = self._at_rest or {name: tensor.detach() for name, tensor in tensors.items()}
        self._held = slots
        try:
            with swapped(slots, given):
                yield weights | {name: tensors[name] for name in self.names}
        finally:
            self._at_rest, self._held = outer

    def exercise(self, module: nn.Module) -> Any:
        """One pass over two rows, as the task would make it."""
        if self.sample is None:
            return module(self.blank_rows())
        if isinstance(self.task, OwnTask):
            return self.task.loss(module, self.sample.batch)
        return call(module, self.sample.x)

    def features(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and for each row the inputs of the last layer."""
        with self.watching_features() as seen:
            return self(weights, x), seen[-1]

    @contextmanager
    def watching_features(self) -> Iterator[list[Tensor]]:
        """A list to which each pass in the block adds the inputs of the last layer, for each row."""
        seen: list[Tensor] = []
        head = self.module.get_submodule(self.layers[-1])
        with head.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(1))):
            yield seen

    @cached_property
    def layers(self) -> list[str]:
        """The modules that hold parameters themselves, in the order in which they run. The last is the head."""
        if self.pretrained:
            raise ValueError("it cannot look inside a pretrained model. Use another model, or a strategy for LoRA")
        if (form := self.preparation.form) and self.sample is None:
            return form.layers or list(dict.fromkeys(map(layer_of, self.parameters)))
        owners, order = set(map(layer_of, self.parameters)), list[str]()
        with watching(self.module, lambda name, layer, x: order.append(name)), torch.no_grad(), self.in_mode_of_loss():
            call_with(self.module, map_tensors(own, dict(self.module.named_buffers())), self.exercise)
        return list(dict.fromkeys(name for name in reversed(order) if name in owners))[::-1]

    def blank_rows(self) -> Tensor:
        """Two rows of zeros, in the shape and type of the inputs."""
        if (form := self.preparation.form) is None:
            return torch.zeros(2, *self.preparation.shape, dtype=torch.int64 if self.preparation.text else self.dtype)
        if form.shape is None:
            raise ValueError("it needs inputs that are one tensor of one shape, and these batches are of your own form")
        return torch.zeros(2, *form.shape, dtype=getattr(torch, str(form.dtype)))

    @property
    def is_training(self) -> bool:
        # A module's own `train` may leave its flag unset, and a client may call `train` itself.
        return self._trains or self.module.training

    def training(self) -> AbstractContextManager[None]:
        """Training mode for a block: dropout acts, and BatchNorm follows the batches."""
        return self._in_mode(True)

    def evaluating(self) -> AbstractContextManager[None]:
        """Evaluation mode for a block that may lie inside a training step, such as a teacher's pass."""
        return self._in_mode(False)

    @property
    def has_loss_in_evaluation(self) -> bool:
        return not isinstance(self.task, OwnTask) or LOSS in self.task.names

    def in_mode_of_loss(self) -> AbstractContextManager[None]:
        """Evaluation mode, unless the task has no loss there."""
        return self._in_mode(not self.has_loss_in_evaluation)

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        trained, before = self._trains, self.is_training
        self._trains = training
        if before != training:
            self.module.train(training)
        try:
            yield
        finally:
            if self.is_training != before:
                self.module.train(before)
            self._trains = trained

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row."""
        return self.task.criterion(outputs, targets)

    def passes(self, x: Tensor, train: TrainSettings) -> Sequence[slice | Tensor]:
        """The rows in groups that fit in memory without gradients."""
        size = max(min(_ROWS_AT_ONCE, _INPUTS_AT_ONCE // max(math.prod(x.shape[1:]), 1)), 1)
        return [slice(start, start + size) for start in range(0, len(x), size)]

    def parts_of(self, rows: Rows, train: TrainSettings) -> Iterator[tuple[Tensor, Rows]]:
        """Each of those groups with its indices. Of the user's own batches, only the training size is known to fit."""
        numbers = torch.arange(len(rows))
        if isinstance(rows, LazyRows):
            passes: Sequence[slice | Tensor] = rows.passes(train.micro_batch or train.batch_rows(_ROWS_AT_ONCE))
        else:
            passes = self.passes(rows.x, train)
        # A matrix product's last digits depend on where its rows start in memory, and a copy is aligned.
        return ((numbers[part], rows.take(numbers[part])) for part in passes)

    def count(self, weights: Weights, rows: Rows, outputs: Tensor, statistics: Statistics) -> None:
        """Add some rows to the task's statistics."""
        self.task.count(outputs, rows.y, statistics)

    def move_to(self, device: str) -> None:
        """For a worker's copy of the model."""
        self.accelerator = replace(self.accelerator, device=device)
        vars(self).pop("_fixed_on_device", None)

    def resident(self, rows: Rows) -> Rows:
        """The rows to gather training batches from."""
        return rows if self.pretrained or self.accelerator.device == CPU else self.accelerator.resident(rows)

    def visit(self, value: Held) -> Held:
        """With its tensors where the model computes."""
        return value if self.accelerator.device == CPU else self.accelerator.put(value)


class _AsModule(nn.Module):
    """A model of the user's own with its starting weights, for whatever needs a module, as `Run.model` does."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        for name, tensor in model.init().items():
            if tensor.is_floating_point():
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        return self._model.apply({name: getattr(self, name) for name in self._model.names}, x)


class Network(Model):
    """Any torch module, run with the given weights in place of its own."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module.module if isinstance(module, nn.DataParallel) else module

    def _make_module(self) -> nn.Module:
        return self.module

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs are on the device of `x`."""
        scores: Tensor = self.task.scores_in(self.as_module(weights, partial(call, x=x)))
        return scores


class Adapters(Network):
    """The trained part of a pretrained model, which places its own tensors and saves itself."""

    pretrained: PretrainedModel

    def __init__(self, module: PretrainedModel) -> None:
        super().__init__(module)
        self.pretrained, self.output = module, module.output

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        with self.accelerator.computing(), forward_pass():
            return self.pretrained.run(weights, x)

    def save(self, weights: Weights, folder: Path) -> None:
        self.pretrained.save(weights, folder)

    def load(self) -> None:
        with blaming("model", "loading the weights"):
            self.pretrained.load()

    def facts(self, train: TrainSettings) -> dict[str, str]:
        return self.pretrained.facts(train)

    def passes(self, x: Tensor, train: TrainSettings) -> Sequence[slice | Tensor]:
        """Texts of like length go together."""
        rows = 2 * (train.micro_batch or train.batch_rows(_ROWS_AT_ONCE))
        return self.pretrained.lengths(x).argsort(stable=True).split(rows) if len(x) else []

    def count(self, weights: Weights, rows: Rows, outputs: Tensor, statistics: Statistics) -> None:
        super().count(weights, rows, outputs, statistics)
        if isinstance(self.task, Generation):
            references = [self.pretrained.encoder.decode(ids[marks == RESPONSE].tolist()) for ids, marks in rows.x]
            self.task.count_texts(self.pretrained.generate(weights, rows.x), references, statistics)

    def visit(self, value: Held) -> Held:
        return value
