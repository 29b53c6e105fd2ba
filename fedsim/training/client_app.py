"""A Flower `ClientApp` as the client of a fedsim strategy."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from pydantic import Field

from fedsim.common.errors import InputError, SettingError
from fedsim.common.parts import Parts, Weights
from fedsim.core.client import Trained
from fedsim.core.flower import internals
from fedsim.core.flower.records import EXAMPLES, ROUND, from_record, metrics_of, to_record
from fedsim.core.replies import Reply
from fedsim.data.federated import ClientData
from fedsim.scenario.document import dotted
from fedsim.scenario.user_code import package_root
from fedsim.training.own_loop import OpaqueClient, loss_in

Config = dict[str, bool | int | float | str]
_STATE, _TRAIN_ROWS, _TEST_ROWS = "flower state", "train_rows", "test_rows"
_ROUNDS = "num-server-rounds"
_USUAL_KEYS = {"lr": ("learning-rate", "lr"), "epochs": ("local-epochs",), "batch_size": ("batch-size",)}
"""For each `train` key, its names in the run config of Flower's templates."""


class FlowerClient(OpaqueClient):
    """Runs a Flower app, which loads its own data and gets the messages that Flower's FedAvg would send."""

    app: ClientApp
    loads_own_data = True

    def __init__(
        self,
        run_config: Annotated[Config, Field(description="Added to the app's `tool.flwr.app.config`.")] = {},  # noqa: B006
        node_config: Annotated[Config, Field(description="Added to `partition-id` and `num-partitions`.")] = {},  # noqa: B006
        train_config: Annotated[Config, Field(description="Sent with each training request, with `lr`.")] = {},  # noqa: B006
        evaluate_config: Annotated[Config, Field(description="Sent with each evaluation request.")] = {},  # noqa: B006
    ) -> None:
        self._run_config, self._node_config = run_config, node_config
        self._train_config, self._evaluate_config = train_config, evaluate_config

    @classmethod
    def running(cls, app: ClientApp) -> type["FlowerClient"]:
        return type("ClientApp", (cls,), {"app": app, "__module__": __name__})

    def defaults(self) -> dict[str, Any]:
        rounds = {"rounds": self._run_config[_ROUNDS]} if _ROUNDS in self._run_config else {}
        return rounds | {f"train.{key}": self._run_config[name] for key, name in self._shared_keys()}

    def train_config(self, round: int) -> Config:
        """The config of a training request, unless the strategy sends other values."""
        return {"lr": self.train.lr_in(round)} | self._train_config

    def _shared_keys(self) -> list[tuple[str, str]]:
        return [(key, name) for key, names in _USUAL_KEYS.items() for name in names if name in self._run_config]

    def setup(self) -> None:
        heard = {"lr", "schedule", *(key for key, _ in self._shared_keys())}
        self.refuse_unheard(heard, "and its run config has no such key. Remove it, and use client.run_config")
        self._whole = list(self.model.module.state_dict())
        super().setup()

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        start, lr = self.begin(instruction, state), self.train.lr_in(data.round)
        content = self._send("train", start, self.train_config(data.round) | instruction, state, data)
        if content is None:
            raise NotImplementedError("the app does not train")
        if len(arrays := list(content.array_records.values())) != 1:
            raise ValueError(f"its reply has {len(arrays)} ArrayRecords, and must have exactly one, for the weights")
        tensors, metrics = from_record(arrays[0]), metrics_of(content)
        if tensors.keys().isdisjoint(self._whole) and len(tensors) == len(self._whole):  # a list of arrays
            tensors = dict(zip(self._whole, tensors.values(), strict=True))
        trained = Trained(self.weights_among(tensors, start), 0, lr, loss_in(metrics), data)
        state[_TRAIN_ROWS] = examples = _examples(metrics)
        return Reply(self.reply(trained, instruction, state), examples, trained.loss)

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        parts = self._evaluate_config | instruction
        content = self._send("evaluate", self.begin(instruction, state), parts, dict(state), data)
        found = {_TRAIN_ROWS: state[_TRAIN_ROWS]} if _TRAIN_ROWS in state else {}
        if content is None:
            return found
        metrics = {name: value for name, value in metrics_of(content).items() if isinstance(value, int | float)}
        rows = _examples(metrics)
        if not rows or not data.floor.admits(rows, "the number of its test rows, and every metric on them"):
            return found
        return {name: value for name, value in metrics.items() if name != EXAMPLES} | found | {_TEST_ROWS: rows}

    def combine(self, figures: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
        """Average each metric over the clients, weighted by their examples, as Flower does."""
        names = dict.fromkeys(name for own in figures.values() for name in own if name not in (_TRAIN_ROWS, _TEST_ROWS))
        having = {name: [own for own in figures.values() if name in own] for name in names}
        return {
            name: sum(own[name] * own[_TEST_ROWS] for own in some) / sum(own[_TEST_ROWS] for own in some)
            for name, some in having.items()
        }

    def _send(self, kind: str, weights: Weights, parts: Parts, state: Parts, data: ClientData) -> RecordDict | None:
        """The content of the app's reply, in the form of Flower's message API. None if it has no such handler."""
        config = {name: part for name, part in parts.items() if type(part) in (bool, int, float, str)}
        config[ROUND] = data.round
        arrays = to_record(self.module_with(weights).state_dict())
        content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
        node = {"partition-id": data.place, "num-partitions": data.population} | self._node_config
        run = self._run_config | {name: self._setting(key, data) for key, name in self._shared_keys()}
        kept = internals.records_from(state[_STATE].numpy().tobytes()) if _STATE in state else RecordDict()
        context = Context(internals.RUN_ID, internals.SERVER_NODE + 1 + data.place, node, kept, run)
        with internals.server_identity(), torch.enable_grad():
            message = Message(content, context.node_id, kind, group_id=str(data.round))
            internals.set_message_id(message, f"{kind} {data.round}")
            reply = internals.call_app(self.app, message, context)
        state.pop(_STATE, None)
        if context.state:
            state[_STATE] = torch.frombuffer(bytearray(internals.bytes_of(context.state)), dtype=torch.uint8)
        return reply

    def _setting(self, key: str, data: ClientData) -> Any:
        return self.train.lr_in(data.round) if key == "lr" else getattr(self.train, key)


def _examples(metrics: Mapping[str, Any]) -> int:
    if EXAMPLES not in metrics:
        raise LookupError(f"its reply has no MetricRecord with {EXAMPLES!r}")
    return int(metrics[EXAMPLES])


def full_run_config(file: Path | None, stated: Config) -> Config:
    """The app's own run config, updated with the scenario's."""
    own = _project_config(file)
    spelt = {name.replace("_", "-").lower(): name for name in own}
    for name in stated.keys() - own.keys():
        if meant := spelt.get(name.replace("_", "-").lower()):
            raise SettingError("client.run_config", f"the app's pyproject.toml has no {name!r}. Write {meant!r}.")
    return own | stated


def _project_config(file: Path | None) -> Config:
    """The run config in the pyproject.toml beside the app's file or its package."""
    if file is None or not (path := package_root(file.parent) / "pyproject.toml").is_file():
        return {}
    try:
        with path.open("rb") as opened:
            return dotted(tomllib.load(opened).get("tool", {}).get("flwr", {}).get("app", {}).get("config", {}))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: it cannot be read ({error}). Correct it.") from None
