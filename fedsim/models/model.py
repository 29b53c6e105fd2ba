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
    """A model as a function of its weights: `model(weights, x)` returns the outputs.

    Weights are a dict of tensors, and are all that is sent, trained and stored. fedsim wraps any torch module in a
    `Model`, which clients see as `self.model`. The model is in evaluation mode, except inside `training()`.

    For a model without a module, subclass it and define `init` and `apply`. The constructor's arguments become options
    of the scenario's `model` block.

    Attributes:
        preparation: The data's `Preprocessor`.
        task: The loss and metrics.
        module: The model as a torch module.

    Examples:
        >>> import torch
        >>> import fedsim
        >>> class Scale(fedsim.Model):
        ...     def init(self):
        ...         return {"factor": torch.tensor(2.0)}
        ...     def apply(self, weights, x):
        ...         return weights["factor"] * x
        >>> model = Scale()
        >>> model.apply(model.init(), torch.tensor([1.0, 3.0])).tolist()
        [2.0, 6.0]
    """

    output: str | None = None
    """The name of the folder in a run that `save` writes to, or None to save only the weights."""
    grows = False
    """Whether a round's change is appended to each tensor, along its first axis, as an ensemble's new trees are."""
    pretrained: PretrainedModel | None = None
    """The `PretrainedModel`, if the model is one. It runs, places and saves its own tensors."""
    operations: Recording = Recording()
    """The recorded operations of a training pass, if the run has recorded them for batched training."""
    keeps_statistics = False
    """Whether a training pass changes the buffers, if the run has tested that."""
    channels_last: frozenset[str] = frozenset()
    """The convolution kernels that sequential training runs in the channels-last layout."""
    has_other_references = False
    """Whether the module also reaches a parameter by another route, such as a plain list."""
    sample: Rows | None = None
    """One real batch, if the batches are the user's own and this process has the data."""

    def init(self) -> Weights:
        """Return the starting weights. It is called once, with `preparation` set and the global generators seeded."""
        raise NotImplementedError("a fedsim.Model needs `init`")

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """Compute the outputs for a batch.

        Args:
            weights: The tensors that `init` returned, with their current values.
            x: The inputs, with one row per example.
        """
        raise NotImplementedError("a fedsim.Model needs `apply`")

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """Turn outputs into the columns that `fedsim predict` writes."""
        return self.task.predictions(outputs)

    def make_task(self) -> SummedTask:
        """Create the loss and metrics, unless `data.task` names a `Task`. By default they follow from the data."""
        return self.preparation.make_task()

    def save(self, weights: Weights, folder: Path) -> None:
        """Export one model in a form that needs no fedsim. It is called only if `output` is set.

        Args:
            weights: The global model's weights, or one client's.
            folder: The folder to create and write to.
        """

    def load(self) -> None:
        """Load anything large that `apply` needs. It is called once per process, and never by `fedsim check`."""

    def facts(self, train: TrainSettings) -> dict[str, str]:
        """Return lines for `fedsim check` to print, as texts by their labels."""
        return {}

    def bind(
        self, preparation: Preprocessor, accelerator: Accelerator, dtype: torch.dtype, own_task: Task | None = None
    ) -> None:
        """Connect the model to its data, device and precision. fedsim calls this once."""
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
        """The names of the trainable parameters. Frozen ones are left out, and a tied one appears once."""
        return tuple(name for name, tensor in self.module.named_parameters() if tensor.requires_grad)

    @cached_property
    def buffers(self) -> tuple[str, ...]:
        """The names of the persistent buffers, such as BatchNorm's statistics."""
        persistent = self.module.state_dict().keys()
        return tuple(name for name, _ in self.module.named_buffers() if name in persistent)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all the weights: the trainable parameters, and then the persistent buffers."""
        return self.parameters + self.buffers

    def initial_weights(self) -> Weights:
        """Return a copy of the starting weights."""
        tensors = self._at_rest or named_tensors(self.module)
        return {name: own(as_real(tensors[name])) for name in self.names}

    def for_module(self, weights: Mapping[str, Tensor]) -> Weights:
        """Select the module's tensors from some weights. Complex tensors are restored from pairs of real numbers."""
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
        """Call `use(module)` while the module has these weights, and return the result.

        In training mode, changes to buffers are written back to `weights`.
        """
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
        """Put these weights into the module's own tensors, within a `with` block.

        The module then trains as in a plain loop, including its gradient hooks and activation checkpointing.

        Yields:
            The weights to train. They are the module's own tensors, unless they do not fit the module.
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
        """Run one forward pass on two blank rows or on the sample batch, as the task would."""
        if self.sample is None:
            return module(self.blank_rows())
        if isinstance(self.task, OwnTask):
            return self.task.loss(module, self.sample.batch)
        return call(module, self.sample.x)

    def features(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs, and each row's inputs to the last layer."""
        with self.watching_features() as seen:
            return self(weights, x), seen[-1]

    @contextmanager
    def watching_features(self) -> Iterator[list[Tensor]]:
        """Yield a list, to which each forward pass in the `with` block appends the inputs to the last layer."""
        seen: list[Tensor] = []
        head = self.module.get_submodule(self.layers[-1])
        with head.register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(1))):
            yield seen

    @cached_property
    def layers(self) -> list[str]:
        """The names of the modules that have parameters, in the order in which they run. The last is the head."""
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
        """Whether the model is in training mode."""
        # A module's own `train` may leave its flag unset, and a client may call `train` itself.
        return self._trains or self.module.training

    def training(self) -> AbstractContextManager[None]:
        """Enter training mode for a `with` block: dropout is on, and BatchNorm uses and tracks batch statistics."""
        return self._in_mode(True)

    def evaluating(self) -> AbstractContextManager[None]:
        """Enter evaluation mode for a `with` block, even inside a training step, as a teacher's pass needs."""
        return self._in_mode(False)

    @property
    def has_loss_in_evaluation(self) -> bool:
        """Whether the task can compute its loss in evaluation mode."""
        return not isinstance(self.task, OwnTask) or LOSS in self.task.names

    def in_mode_of_loss(self) -> AbstractContextManager[None]:
        """Enter evaluation mode for a `with` block, or training mode if only that has a loss."""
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
        """The task's loss for each row."""
        return self.task.criterion(outputs, targets)

    def passes(self, x: Tensor, train: TrainSettings) -> Sequence[slice | Tensor]:
        """Split rows into groups that fit in memory without gradients, as slices or indices."""
        size = max(min(_ROWS_AT_ONCE, _INPUTS_AT_ONCE // max(math.prod(x.shape[1:]), 1)), 1)
        return [slice(start, start + size) for start in range(0, len(x), size)]

    def parts_of(self, rows: Rows, train: TrainSettings) -> Iterator[tuple[Tensor, Rows]]:
        """Yield each group of `passes` as its indices and rows. A user's own batches keep their training size."""
        numbers = torch.arange(len(rows))
        if isinstance(rows, LazyRows):
            passes: Sequence[slice | Tensor] = rows.passes(train.micro_batch or train.batch_rows(_ROWS_AT_ONCE))
        else:
            passes = self.passes(rows.x, train)
        # A matrix product's last digits depend on where its rows start in memory, and a copy is aligned.
        return ((numbers[part], rows.take(numbers[part])) for part in passes)

    def count(self, weights: Weights, rows: Rows, outputs: Tensor, statistics: Statistics) -> None:
        """Add the outputs for some rows to the statistics from which the task computes its metrics."""
        self.task.count(outputs, rows.y, statistics)

    def move_to(self, device: str) -> None:
        """Set the device of a worker's copy of the model."""
        self.accelerator = replace(self.accelerator, device=device)
        vars(self).pop("_fixed_on_device", None)

    def resident(self, rows: Rows) -> Rows:
        """The rows to draw training batches from: a copy on the device, if they fit there."""
        return rows if self.pretrained or self.accelerator.device == CPU else self.accelerator.resident(rows)

    def visit(self, value: Held) -> Held:
        """Move a value's tensors to the device on which the model computes."""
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
