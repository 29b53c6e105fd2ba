"""A network as a function of its weights."""

import inspect
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fedsim.data.preparation import Preparation
from fedsim.data.tokens import PADDING, Encoder
from fedsim.errors import SettingError, blaming
from fedsim.models.estimator import Estimator
from fedsim.models.packaged import Packaged, Placement
from fedsim.parts import Weights, own
from fedsim.randomness import keyed_globals
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import RuntimeSettings, TrainSettings
from fedsim.tasks import Task

_ROWS_AT_ONCE = 1024


class Model:
    """`model(weights, x)` runs the network with the given weights in place of its own.

    The weights are the trainable parameters and the persistent buffers. Frozen parameters stay in the
    module and never travel; a tied parameter appears once.
    """

    def __init__(self, module: nn.Module, preparation: Preparation) -> None:
        self.module = module
        self.packaged = module if isinstance(module, Packaged) else None
        self.preparation = preparation
        self.task = preparation.make_task()
        self.parameters = tuple(name for name, tensor in module.named_parameters() if tensor.requires_grad)
        persistent = module.state_dict().keys()
        self.buffers = tuple(name for name, _ in module.named_buffers() if name in persistent)
        self.names = self.parameters + self.buffers
        self.has_tied_weights = len(persistent) > len(self.buffers) + len(list(module.parameters()))

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        if self.packaged:
            return self.packaged.run(weights, x)
        given = {name: weights[name] for name in self.names}
        outputs: Tensor = torch.func.functional_call(self.module, given, (x,), tie_weights=self.has_tied_weights)
        if self.buffers and isinstance(weights, dict):
            weights.update(given)  # a module may replace a buffer instead of writing into it
        return outputs

    def passes(self, x: Tensor, train: TrainSettings) -> Sequence[slice | Tensor]:
        """The rows in groups that fit in memory without gradients. Texts of like length go together."""
        if self.packaged is None:
            return [slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(x), _ROWS_AT_ONCE)]
        lengths = torch.zeros(len(x)) if x.is_floating_point() else (x[:, 0] != PADDING).sum(dim=1)
        rows = 2 * (train.micro_batch or train.batch_rows(_ROWS_AT_ONCE))
        return lengths.argsort(stable=True).split(rows) if len(x) else []

    def criterion(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of each row."""
        return self.task.criterion(outputs, targets)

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


def choose_device(plugin: Plugin, runtime: RuntimeSettings) -> str:
    if runtime.device == "cpu" or (runtime.device == "auto" and not packaged_class(plugin)):
        return "cpu"
    if not packaged_class(plugin):
        raise SettingError("runtime.device", f"{plugin.code.name} runs only on the CPU. Remove it.")
    if runtime.device == "cuda" and not torch.cuda.is_available():
        raise SettingError("runtime.device", "torch finds no CUDA device here. Set it to cpu or auto.")
    return "cuda" if torch.cuda.is_available() else "cpu"


def build_model(plugin: Plugin, preparation: Preparation, seed: int, runtime: RuntimeSettings) -> Model:
    task, shape, name = preparation.make_task(), tuple(preparation.shape), plugin.code.name
    dtype = getattr(torch, runtime.precision)
    facts = {"inputs": math.prod(shape), "outputs": task.outputs, "shape": shape, "task": preparation.task}
    facts |= {"encoder": encoder_of(plugin), "preparation": preparation}
    with keyed_globals(seed, "initial weights"):
        module = plugin.build(**facts, placement=Placement(dtype, choose_device(plugin, runtime)))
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
        if list(module.parameters()) and not isinstance(module, Packaged):
            _try_out(module, name, torch.zeros(2, *shape, dtype=torch.int64 if preparation.text else dtype), task)
    return Model(module, preparation)


def _try_out(module: nn.Module, name: str, x: Tensor, task: Task) -> None:
    """Refuse a network that does not fit the data. This also gives lazy layers their sizes."""
    with blaming("model", f"running {name} on a batch of shape {tuple(x.shape)}"), torch.no_grad():
        outputs = module.eval()(x)
    if not isinstance(outputs, Tensor):
        raise SettingError("model", f"{name} returns a {type(outputs).__name__}. Return one tensor.")
    if wanted := task.misfit(outputs, x):
        raise SettingError("model", f"{name} returns shape {tuple(outputs.shape)} for 2 rows. Return {wanted}.")
