"""A model as a function of its weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.common.errors import blaming
from fedsim.common.parts import Weights, own
from fedsim.common.randomness import forward_pass
from fedsim.data.federated import Rows
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.tokens import RESPONSE
from fedsim.models.accelerator import CPU, Accelerator, Held
from fedsim.models.pretrained.base import PretrainedModel
from fedsim.models.recording import Operation
from fedsim.scenario.schema import TrainSettings
from fedsim.tasks import Statistics, Task
from fedsim.tasks.text import Generation

_ROWS_AT_ONCE, _INPUTS_AT_ONCE = 1024, 2**23


class Model:
    """`model(weights, x)` gives the outputs under some weights, which are all that is sent, trained and stored.

    A subclass defines `init` and `apply`, and its constructor's arguments become YAML options. The model is in
    evaluation mode, except inside `training()`.
    """

    output: str | None = None
    """The folder of a run that `save` fills, beside the weights that every run stores."""
    pretrained: PretrainedModel | None = None
    """A network that the framework cannot look inside, and that speaks for itself."""
    operations: list[Operation] | None = None
    """Its training pass, where a run has recorded one."""
    channels_last: frozenset[str] = frozenset()
    """The kernels that sequential training lays out so, where a run has tried that."""

    def init(self) -> Weights:
        """The starting weights. It is called once, with `preparation` set and the global generators seeded."""
        raise NotImplementedError("a fedsim.Model needs `init`")

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs for each row."""
        raise NotImplementedError("a fedsim.Model needs `apply`")

    def predictions(self, outputs: Tensor) -> dict[str, Any]:
        """The columns that `fedsim predict` writes."""
        return self.task.predictions(outputs)

    def make_task(self) -> Task:
        """Its loss and its metrics. By default they follow from `data.task`."""
        return self.preparation.make_task()

    def save(self, weights: Weights, folder: Path) -> None:
        """Write one model under `output`, in a form that needs no fedsim."""

    def load(self) -> None:
        """Fetch anything large that `apply` needs, once in each process. `fedsim check` never does."""

    def facts(self, train: TrainSettings) -> dict[str, str]:
        """Lines for `fedsim check`."""
        return {}

    def bind(self, preparation: Preprocessor, accelerator: Accelerator, dtype: torch.dtype) -> None:
        """Called by the framework, once. The weights are the trainable parameters and the persistent buffers."""
        self.preparation, self.accelerator, self._trains = preparation, accelerator, False
        self.task = self.make_task()
        self.module = module = self._make_module()
        module.eval()
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in (torch.float32, torch.float64):  # half precision is the author's choice, and stays
                tensor.data = tensor.data.to(dtype)
        self._dtype = dtype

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
        state = self.module.state_dict()
        return {name: own(state[name]) for name in self.names}

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        with self.accelerator.computing():
            outputs = self.apply(weights, x)
        return outputs.float() if outputs.dtype == self.accelerator.autocast else outputs

    def features(self, weights: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and for each row the inputs of the last layer."""
        seen: list[Tensor] = []
        with self.module.get_submodule(self.layers[-1]).register_forward_pre_hook(
            lambda _, given: seen.append(given[0])
        ):
            return self(weights, x), seen[-1].flatten(1)

    @cached_property
    def layers(self) -> list[str]:
        """The modules that hold parameters themselves, in the order in which they run. The last is the head."""
        if self.pretrained:
            raise ValueError("it cannot look inside a pretrained model. Use another model, or a strategy for LoRA")
        owners, order = {name.rpartition(".")[0] for name in self.parameters}, list[str]()
        with watching(self.module, lambda name, layer, x: order.append(name)), torch.no_grad(), self.evaluating():
            self.module(self.blank_rows())
        return list(dict.fromkeys(name for name in reversed(order) if name in owners))[::-1]

    def blank_rows(self) -> Tensor:
        """Two rows of zeros, in the shape and type of the inputs."""
        return torch.zeros(2, *self.preparation.shape, dtype=torch.int64 if self.preparation.text else self._dtype)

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

    def count(self, weights: Weights, rows: Rows, outputs: Tensor, statistics: Statistics) -> None:
        """Add some rows to the task's statistics."""
        self.task.count(outputs, rows.y, statistics)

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
        self.module = module
        self._visiting: Weights | None = None

    def _make_module(self) -> nn.Module:
        return self.module

    @cached_property
    def _has_tied_weights(self) -> bool:
        return len(self.module.state_dict()) > len(self.buffers) + len(list(self.module.parameters()))

    def apply(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs are on the device of `x`."""
        given = {name: weights[name] for name in self.names} | ({} if x.is_cpu else self._fixed_on_device())
        if not self.is_training:  # some layers write into their buffers in either mode, as quantisation's observers do
            given |= {name: given[name].clone() for name in self.buffers}
        outputs = torch.func.functional_call(self.module, given, (x,), tie_weights=self._has_tied_weights)
        if not isinstance(outputs, Tensor):
            mode = "training" if self.is_training else "evaluation"
            raise TypeError(f"the network returns a {type(outputs).__name__} in {mode} mode, and not one tensor")
        if self.is_training and isinstance(weights, dict):  # a module may replace a buffer instead of writing into it
            weights.update({name: given[name] for name in self.buffers})
        return outputs

    def _fixed_on_device(self) -> Weights:
        if self._visiting is None:
            tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            self._visiting = self.accelerator.put(
                {name: one for name, one in tensors.items() if name not in self.names}
            )
        return self._visiting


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


@contextmanager
def watching(module: nn.Module, see: Callable[[str, nn.Module, Tensor], None]) -> Iterator[None]:
    def before(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        see(name, layer, inputs[0] if inputs else torch.empty(0))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(before, name)))
        yield
