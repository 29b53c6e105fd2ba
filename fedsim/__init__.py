"""Federated learning from one YAML file. The public names are listed in docs/python.md."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Flower, Ray and transformers read these when they are imported.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # else transformers asks the hub to convert old weights

if TYPE_CHECKING:
    from fedsim.api import compare as compare
    from fedsim.api import load as load
    from fedsim.api import predict as predict
    from fedsim.api import run as run
    from fedsim.base.client import Client as Client
    from fedsim.base.staged import StagedClient as StagedClient
    from fedsim.base.strategy import Strategy as Strategy
    from fedsim.base.wrapper import Wrapper as Wrapper
    from fedsim.callbacks.callback import Callback as Callback
    from fedsim.comparison.result import Comparison as Comparison
    from fedsim.data.rows import ClientData as ClientData
    from fedsim.data.rows import Rows as Rows
    from fedsim.data.written import AsWritten as AsWritten
    from fedsim.errors import Diverged as Diverged
    from fedsim.errors import InputError as InputError
    from fedsim.errors import RunError as RunError
    from fedsim.exchange.messages import Part as Part
    from fedsim.exchange.messages import Reply as Reply
    from fedsim.exchange.round import Round as Round
    from fedsim.exchange.updates import Updates as Updates
    from fedsim.exhibits import Chart as Chart
    from fedsim.exhibits import Graph as Graph
    from fedsim.exhibits import Images as Images
    from fedsim.exhibits import Note as Note
    from fedsim.exhibits import Table as Table
    from fedsim.exhibits import Tracks as Tracks
    from fedsim.exhibits import Tree as Tree
    from fedsim.exhibits import Words as Words
    from fedsim.parts import Parts as Parts
    from fedsim.parts import Weights as Weights
    from fedsim.scenario.options import INPUT as INPUT
    from fedsim.scenario.options import Function as Function
    from fedsim.store.result import Run as Run
    from fedsim.training.optimizing import optimizing as optimizing
    from fedsim.training.plain import Trained as Trained
    from fedsim.training.plain import batches as batches

# Loaded on first use, so that `fedsim --help` does not wait for torch.
_HOMES = {
    "compare": "api",
    "load": "api",
    "predict": "api",
    "run": "api",
    "Client": "base.client",
    "Strategy": "base.strategy",
    "Wrapper": "base.wrapper",
    "Callback": "callbacks.callback",
    "Comparison": "comparison.result",
    "ClientData": "data.rows",
    "Rows": "data.rows",
    "AsWritten": "data.written",
    "Diverged": "errors",
    "InputError": "errors",
    "RunError": "errors",
    "Part": "exchange.messages",
    "Reply": "exchange.messages",
    "Round": "exchange.round",
    "Updates": "exchange.updates",
    "Chart": "exhibits",
    "Graph": "exhibits",
    "Images": "exhibits",
    "Note": "exhibits",
    "Table": "exhibits",
    "Tracks": "exhibits",
    "Tree": "exhibits",
    "Words": "exhibits",
    "Parts": "parts",
    "Weights": "parts",
    "Run": "store.result",
    "Trained": "training.plain",
    "StagedClient": "base.staged",
    "Function": "scenario.options",
    "INPUT": "scenario.options",
    "optimizing": "training.optimizing",
    "batches": "training.plain",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
    return getattr(import_module(f"fedsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
