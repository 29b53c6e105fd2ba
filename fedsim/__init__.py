"""Federated learning from one YAML file. The public names are listed in docs/python.md."""

import ast
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.common.version import __version__

# Flower, Ray, transformers and onnxruntime read these when they are imported.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else transformers asks the hub to convert old weights

if TYPE_CHECKING:
    from fedsim.api import client_weights, compare, export, load, predict, run
    from fedsim.common.errors import Diverged, InputError, RunError, SettingError
    from fedsim.common.exhibits import (
        Cell,
        Chart,
        Exhibit,
        Forest,
        Graph,
        Histogram,
        Images,
        Note,
        SurvivalCurves,
        Table,
        Tracks,
        Tree,
        Words,
    )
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
    from fedsim.scenario.train import TrainSettings
    from fedsim.store.result import Run
    from fedsim.tasks import SummedTask, Task
    from fedsim.training.class_sums import class_sums, no_class_sums
    from fedsim.training.minibatches import batches
    from fedsim.training.optimizers import optimizing
    from fedsim.training.own_loop import ModuleClient
    from fedsim.training.sequential import gradients_at
    from fedsim.training.staged import Stage, StagedClient, Stages
    from fedsim.training.steered import SteeredClient
    from fedsim.transforms.transform import ClientContext, Refusal, Transform


@cache
def _homes() -> dict[str, str]:
    """The imports above are carried out on first use, so that `fedsim --help` does not wait for torch."""
    listed = [node for node in ast.walk(ast.parse(Path(__file__).read_bytes())) if isinstance(node, ast.ImportFrom)]
    return {each.name: str(node.module) for node in listed if node.col_offset for each in node.names}


def __getattr__(name: str) -> Any:
    if name not in _homes():
        raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
    return getattr(import_module(_homes()[name]), name)


def __dir__() -> list[str]:
    return sorted(_homes())
