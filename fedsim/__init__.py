"""Federated learning from one YAML file. The public names are listed in docs/python.md."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedsim.common.version import __version__

# Flower, Ray and transformers read these when they are imported.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else transformers asks the hub to convert old weights

if TYPE_CHECKING:
    from fedsim.api import compare, load, predict, run
    from fedsim.common.errors import Diverged, InputError, RunError, SettingError
    from fedsim.common.exhibits import Cell, Chart, Exhibit, Graph, Images, Note, Table, Tracks, Tree, Words
    from fedsim.common.floor import Floor
    from fedsim.common.parts import WEIGHTS, Parts, Weights
    from fedsim.comparison.result import Comparison
    from fedsim.core.client import Answer, Client, Trained, Trainer, TrainJob
    from fedsim.core.replies import Part, PartialAggregate, Reading, Reply
    from fedsim.core.round import Ask, Op, Request, Round, Updates
    from fedsim.core.spec import MethodSpec
    from fedsim.core.steps import Step, SteppedStrategy, Steps
    from fedsim.core.strategy import NewRows, Strategy
    from fedsim.core.wrapper import Wrapper
    from fedsim.data.federated import ClientData, Rows
    from fedsim.data.preprocessor import Preprocessor
    from fedsim.data.written import AsWritten, Written
    from fedsim.engine.callbacks.callback import Callback
    from fedsim.models.model import Model
    from fedsim.scenario.options import INPUT, Function
    from fedsim.scenario.schema import TrainSettings
    from fedsim.store.result import Run
    from fedsim.tasks import Task
    from fedsim.training.minibatches import batches
    from fedsim.training.optimizers import optimizing
    from fedsim.training.staged import Stage, StagedClient, Stages
    from fedsim.transforms.transform import ClientContext, Refusal, Transform

# Loaded on first use, so that `fedsim --help` does not wait for torch.
_NAMES = {
    "api": "compare load predict run",
    "common.errors": "Diverged InputError RunError SettingError",
    "common.exhibits": "Cell Chart Exhibit Graph Images Note Table Tracks Tree Words",
    "common.floor": "Floor",
    "common.parts": "WEIGHTS Parts Weights",
    "comparison.result": "Comparison",
    "core.client": "Answer Client Trained Trainer TrainJob",
    "core.replies": "Part PartialAggregate Reading Reply",
    "core.round": "Ask Op Request Round Updates",
    "core.spec": "MethodSpec",
    "core.steps": "Step SteppedStrategy Steps",
    "core.strategy": "NewRows Strategy",
    "core.wrapper": "Wrapper",
    "data.federated": "ClientData Rows",
    "data.preprocessor": "Preprocessor",
    "data.written": "AsWritten Written",
    "engine.callbacks.callback": "Callback",
    "models.model": "Model",
    "scenario.options": "INPUT Function",
    "scenario.schema": "TrainSettings",
    "store.result": "Run",
    "tasks": "Task",
    "training.minibatches": "batches",
    "training.optimizers": "optimizing",
    "training.staged": "Stage StagedClient Stages",
    "transforms.transform": "ClientContext Refusal Transform",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
    return getattr(import_module(f"fedsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
