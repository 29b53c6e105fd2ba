"""A network as a function of its weights."""

import inspect
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from fedsim.data.preparation import Preparation
from fedsim.data.tokens import Encoder
from fedsim.errors import CODE_FAILURES, SettingError, blaming, describe
from fedsim.models.accelerator import CPU, Accelerator, Held, choose_device
from fedsim.models.estimator import Estimator
from fedsim.models.packaged import Packaged, Placement
from fedsim.models.recording import Operation
from fedsim.parts import Weights, own
from fedsim.randomness import forward_pass, keyed_globals
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import RuntimeSettings, TrainSettings
from fedsim.tasks import Task

logger = logging.getLogger("fedsim")

_ROWS_AT_ONCE = 1024


class Model:
    """`model(weights, x)` runs the network with the given weights in place of its own.

    The weights are the trainable parameters and the persistent buffers. Frozen parameters stay in the
    module and never travel; a tied parameter appears once.

    The network is in evaluation mode, except inside `training()`.
    """

    def __init__(self, module: nn.Module, preparation: Preparation, accelerator: Accelerator | None = None) -> None:
        self.module = module
        module.eval()
        self._trains = False
        self.accelerator = accelerator or Accelerator()
        self.operations: list[Operation] | None = None
        """Its training pass, where a run has recorded one."""
        self.channels_last: frozenset[str] = frozenset()
        """The kernels that the plain loop lays out so, where a run has tried that."""
        self._visiting: Weights | None = None
        self.packaged = module if isinstance(module, Packaged) else None
        self.preparation = preparation
        self.task = preparation.make_task()
        self.parameters = tuple(name for name, tensor in module.named_parameters() if tensor.requires_grad)
        persistent = module.state_dict().keys()
        self.buffers = tuple(name for name, _ in module.named_buffers() if name in persistent)
        self.names = self.parameters + self.buffers
        self.has_tied_weights = len(persistent) > len(self.buffers) + len(list(module.parameters()))

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs are on the device of `x`."""
        if self.packaged:
            with self.accelerator.computing(), forward_pass():
                return self.packaged.run(weights, x)
        given = {name: weights[name] for name in self.names} | ({} if x.is_cpu else self._fixed_on_device())
        if not self.is_training:  # some layers write into their buffers in either mode, as quantisation's observers do
            given |= {name: given[name].clone() for name in self.buffers}
        with self.accelerator.computing():
            outputs = torch.func.functional_call(self.module, given, (x,), tie_weights=self.has_tied_weights)
        if not isinstance(outputs, Tensor):
            mode = "training" if self.is_training else "evaluation"
            raise TypeError(f"the network returns a {type(outputs).__name__} in {mode} mode, and not one tensor")
        if self.is_training and isinstance(weights, dict):  # a module may replace a buffer instead of writing into it
            weights.update({name: given[name] for name in self.buffers})
        return outputs.float() if outputs.dtype == self.accelerator.autocast else outputs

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

    def load(self) -> None:
        """Fetch what a packaged network needs to run, once in each process."""
        if self.packaged:
            with blaming("model", "loading the weights"):
                self.packaged.load()

    def passes(self, x: Tensor, train: TrainSettings) -> Sequence[slice | Tensor]:
        """The rows in groups that fit in memory without gradients. Texts of like length go together."""
        if self.packaged is None:
            return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(x), _ROWS_AT_ONCE)]
        rows = 2 * (train.micro_batch or train.batch_rows(_ROWS_AT_ONCE))
        return self.packaged.lengths(x).argsort(stable=True).split(rows) if len(x) else []

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row."""
        return self.task.criterion(outputs, targets)

    def visit(self, value: Held) -> Held:
        """With its tensors where the network computes. A packaged network fetches its own."""
        return value if self.packaged else self.accelerator.put(value)

    def _fixed_on_device(self) -> Weights:
        if self._visiting is None:
            tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            self._visiting = self.accelerator.put(
                {name: one for name, one in tensors.items() if name not in self.names}
            )
        return self._visiting

    def initial_weights(self) -> Weights:
        state = self.module.state_dict()
        return {name: own(state[name]) for name in self.names}


def packaged_class(plugin: Plugin) -> type[Packaged] | None:
    target = plugin.code.target
    return target if inspect.isclass(target) and issubclass(target, Packaged) else None


def encoder_of(plugin: Plugin) -> Encoder | None:
    packaged = packaged_class(plugin)
    with blaming("model", f"preparing the inputs of {plugin.code.name}"):
        return packaged.make_encoder(plugin.arguments) if packaged else None


def build_model(
    plugin: Plugin, preparation: Preparation, seed: int, runtime: RuntimeSettings, obstacle: str | None = None
) -> Model:
    """`obstacle` is why the code around the network may not run on an accelerator."""
    task, shape, name = preparation.make_task(), tuple(preparation.shape), plugin.code.name
    dtype = getattr(torch, runtime.precision)
    facts = {"inputs": math.prod(shape), "outputs": task.outputs, "shape": shape, "task": preparation.task}
    facts |= {"encoder": encoder_of(plugin), "preparation": preparation}
    accelerator = Accelerator(choose_device(runtime), getattr(torch, runtime.autocast) if runtime.autocast else None)
    # A packaged network moves its own tensors, whatever calls it.
    if obstacle and runtime.device == "auto" and not accelerator.is_cpu and not packaged_class(plugin):
        logger.warning("Using the CPU and not %s, because %s.", accelerator.device, obstacle)
        accelerator.device = CPU
    with keyed_globals(seed, "initial weights"):
        module = plugin.build(**facts, placement=Placement(dtype, accelerator.device))
        if hasattr(module, "partial_fit"):
            with blaming("model", f"fitting {name}"):
                module = Estimator(module, math.prod(shape), len(preparation.classes))
        if not isinstance(module, nn.Module):
            raise SettingError(
                "model",
                f"{name} gave a {type(module).__name__}. Name a torch.nn.Module, or an estimator with partial_fit.",
            )
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.dtype in (torch.float32, torch.float64):  # half precision is the author's choice, and stays
                tensor.data = tensor.data.to(dtype)
        if isinstance(module, Packaged):
            return Model(module, preparation, accelerator)
        if preparation.task == "generation" and list(module.parameters()):
            raise SettingError("model", "generation needs a language model. Use `pretrained`, with a causal model.")
        x = torch.zeros(2, *shape, dtype=torch.int64 if preparation.text else dtype)
        if list(module.parameters()):
            _try_out(module, name, x, task)
        model = Model(module, preparation, accelerator)
        if not accelerator.is_cpu and (fault := _fault_on_device(model, x)):
            if runtime.device != "auto":
                raise SettingError("runtime.device", f"{name} cannot use {runtime.device}: {fault}. Set it to cpu.")
            if model.parameters:
                logger.warning("Using the CPU, because %s cannot use %s: %s.", name, accelerator.device, fault)
            accelerator.device = CPU
    return model


def _fault_on_device(model: Model, x: Tensor) -> str | None:
    if not model.parameters or isinstance(model.module, Estimator):
        return "it is no torch network"
    try:
        with torch.no_grad():
            model(model.visit(model.initial_weights()), model.visit(x)).cpu()
    except CODE_FAILURES as error:
        return describe(error).rstrip(".")
    return None


def _try_out(module: nn.Module, name: str, x: Tensor, task: Task) -> None:
    """Refuse a network that does not fit the data. This also gives lazy layers their sizes."""
    with blaming("model", f"running {name} on a batch of shape {tuple(x.shape)}"), torch.no_grad():
        outputs = module.eval()(x)
    if not isinstance(outputs, Tensor):
        raise SettingError("model", f"{name} returns a {type(outputs).__name__}. Return one tensor.")
    if wanted := task.misfit(outputs, x):
        raise SettingError("model", f"{name} returns shape {tuple(outputs.shape)} for 2 rows. Return {wanted}.")
