"""A run, read back from its folder."""

import json
import logging
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from safetensors import SafetensorError
from torch import nn

from fedsim.common.csv_text import as_written
from fedsim.common.errors import InputError, is_users_file
from fedsim.common.parts import Weights, tensors_sha256
from fedsim.core.round import RESERVED_METRICS
from fedsim.data.own_code import data_plugins
from fedsim.data.preprocessor import Preprocessor
from fedsim.models.build import build_model
from fedsim.models.model import Model
from fedsim.scenario import plugins, schema
from fedsim.scenario.block import Choice
from fedsim.scenario.document import Document, Overrides, read_document
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.train import as_optimizer
from fedsim.scenario.user_code import file_digests
from fedsim.store import FORMAT, folder
from fedsim.store.checkpoint import Checkpoint, ServerState
from fedsim.store.identity import Identity
from fedsim.store.migration import migrate_preparation
from fedsim.store.moving import relocated, split_path
from fedsim.tasks import Task

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger("fedsim")


class Run:
    """A run, read from its folder. `fedsim.run` and `fedsim.load` return one. A notebook shows its report.

    A run that has no summary, such as a killed one, is read from its checkpoint.

    Attributes:
        path: The run folder.
        status: `finished`, `failed` or `interrupted`.
        rounds: How many rounds are complete.
        metrics: The final metrics, by name.
        intervals: The two ends of the 95% interval of each metric that has one.
        summary: The content of `summary.json`.
        model_sha256: A digest of the final model, and of the clients' own models in a personalised simulation.
        global_sha256: A digest of the global model alone.
        is_personalised: Whether each client ends with its own model.

    Examples:
        >>> import fedsim
        >>> run = fedsim.run({"data": "wine", "model": "linear", "rounds": 3}, report=False)
        >>> run.history["round"].tolist(), len(run.clients), "accuracy" in run.metrics
        ([1, 2, 3], 10, True)
    """

    def __init__(self, path: Path, given_model: Any = None) -> None:
        """`given_model` is the Python object that the run was given as its model, which no folder can name."""
        self._given_model = {} if given_model is None else {"model.name": given_model}
        self.path = path.absolute()
        self._checkpointed: Weights | None = None
        self.summary = self._read_summary() if (path / folder.SUMMARY).is_file() else self._read_checkpoint()
        self.status: str = self.summary["status"]
        self.rounds: int = self.summary["rounds"]
        self.metrics: dict[str, Any] = self.summary["metrics"]
        self.intervals: dict[str, list[float]] = self.summary.get("intervals", {})
        self.model_sha256: str | None = self.summary["model_sha256"]
        self.global_sha256: str | None = self.summary.get("global_sha256", self.model_sha256)
        self.is_personalised = bool(self.summary.get("personalised"))

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.status}, {self.rounds} rounds, {self.metrics}>"

    @cached_property
    def history(self) -> "pandas.DataFrame":
        """The content of `rounds.jsonl`, as a DataFrame with a row for each round."""
        import pandas

        try:
            lines = (self.path / folder.ROUNDS).read_bytes().splitlines()[: self.rounds] if self.rounds else []
            return pandas.DataFrame([json.loads(line) for line in lines])
        except (OSError, ValueError) as error:
            raise self._damaged(folder.ROUNDS, error) from None

    @cached_property
    def clients(self) -> "pandas.DataFrame":
        """The content of `clients.csv`, as a DataFrame with a row for each client. It is empty until the run ends."""
        import pandas

        if self.status != "finished":
            return pandas.DataFrame()
        if "client" not in (table := self.table(folder.CLIENTS)):
            is_there = (self.path / folder.CLIENTS).exists()
            raise self._damaged(
                folder.CLIENTS, "it has no column 'client'" if is_there else FileNotFoundError("missing")
            )
        return table

    def table(self, name: str) -> "pandas.DataFrame":
        """One of the folder's CSV files, such as `calibration.csv`. It is empty if the run has none."""
        import pandas

        names = ("column", "group") if name == folder.SUBGROUPS else ("client",)
        try:
            # Only an empty metric is a gap. NA and null are names like any other.
            table = pandas.read_csv(
                self.path / name, dtype=dict.fromkeys(names, str), keep_default_na=False, na_values=""
            )
        except FileNotFoundError:
            return pandas.DataFrame()
        except (OSError, ValueError) as error:
            raise self._damaged(name, error) from None
        return table.assign(**{column: table[column].map(as_written) for column in names if column in table})

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The content of `scenario.yaml`, with every setting resolved."""
        values = read_document(self.path / folder.SCENARIO).values
        values.setdefault("seed", 0)
        values["train"]["optimizer"] = as_optimizer(values["train"]["optimizer"])
        return values

    @cached_property
    def details(self) -> dict[str, Any]:
        """The content of `details.json`, which holds what only the report shows."""
        try:
            return dict(json.loads((self.path / folder.DETAILS).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise self._damaged(folder.DETAILS, error) from None

    @property
    def headline(self) -> str | None:
        """The name of the metric that sums this run up."""
        names = list(self.metrics) or [name for name in self.history.columns if name not in RESERVED_METRICS]
        return next(
            (name for name in (self.preparation.make_task().main_metric, "loss", *names) if name in names), None
        )

    def worst_client(self, metric: str, is_lower_better: bool) -> float | None:
        """The worst of the clients' final values of a metric, or None if none has it."""
        values = self.clients[metric].dropna().tolist() if metric in self.clients else []
        return float((max if is_lower_better else min)(values)) if values else None

    def _repr_html_(self) -> str:
        return framed(self.path / folder.REPORT) or listed(
            f"{self.path}: {self.status}, {self.rounds} rounds", self.metrics
        )

    @cached_property
    def weights(self) -> Weights:
        """The global model's tensors; empty for a method without one."""
        if self.global_sha256 is None:
            return {}
        if self._checkpointed is None and self.status != "finished" and folder.holds_checkpoint(self.path):
            self._read_checkpoint()  # a full disk may have had no room for the model's own file
        try:
            weights = self._checkpointed or safetensors.torch.load((self.path / folder.MODEL).read_bytes())
        except (OSError, SafetensorError) as error:
            raise self._damaged(folder.MODEL, error) from None
        if tensors_sha256(weights) != self.global_sha256:
            raise self._damaged(folder.MODEL, "its tensors are not those that the summary names")
        return weights

    @cached_property
    def preparation(self) -> Preprocessor:
        """The fitted preprocessing, with the data's features and classes."""
        try:
            return migrate_preparation(json.loads((self.path / folder.PREPARATION).read_bytes()), self.path)
        except (OSError, ValueError) as error:
            raise self._damaged(folder.PREPARATION, type(error).__name__) from None

    @cached_property
    def model(self) -> nn.Module | None:
        """The global model in evaluation mode. It takes preprocessed inputs, and loading it runs your model's file."""
        model = self.build_model() if self.weights else None
        if model and model.pretrained and self.weights.keys() != model.initial_weights().keys():
            raise InputError(
                f"{self.path}: this site's model is more than one adapter. Use fedsim.predict, or load "
                f"{model.pretrained.output}/."
            )
        return model.module.eval() if model else None

    def build_model(self, task: Task | None = None) -> Model:
        """The run's network, with the global weights if there are any."""
        document = self.document(self._given_model)
        with document.locating():
            settings = schema.validate(document.values)
            plugin = self.trained_plugin("model", settings.model, document)
            if settings.runtime.device != "cpu":
                settings.runtime.device = "auto"  # this machine may have none
            model = build_model(plugin, self.preparation, settings.seed, settings.runtime, own_task=task)
        if any(map(nn.parameter.is_lazy, model.module.parameters())):  # they take their sizes from the weights
            model.module.load_state_dict(self.weights, strict=False)
        if model.grows:
            for name in self.weights.keys() & model.names:
                getattr(model.module, name).data = self.weights[name].clone()
        shapes = [
            {name: tensor.shape for name, tensor in own.items()} for own in (model.initial_weights(), self.weights)
        ]
        # A site's pretrained model may mix further adapters with its own.
        if self.weights and not (
            shapes[0].items() <= shapes[1].items() if model.pretrained else shapes[0] == shapes[1]
        ):
            raise InputError(
                f"{self.path}: {plugin.code.name} no longer fits the weights. Restore it, or use .weights."
            )
        weights = self.weights and self.weights | model.for_module(self.weights)
        model.module.load_state_dict(weights, strict=False)  # frozen and tied tensors are not stored
        model.module.eval()
        return model

    def document(self, overrides: Overrides = ()) -> Document:
        """scenario.yaml, with the user's files where they are now."""
        return relocated(read_document(self.path / folder.SCENARIO, overrides), self.path, self._code or {})

    def trained_plugin(self, key: str, choice: Choice, document: Document) -> Plugin:
        """The code of a block of `document`. The user's own files must be as the run was trained with them."""
        if (named := split_path(choice.name)) and named[0].is_file():
            self._refuse_edited(file_digests(named[0]))  # before any of it runs
        plugin = plugins.resolve(key, choice, "", document)
        if isinstance(choice.name, str):  # an object that the run was given is the very one that it trained
            self._refuse_edited(digests := plugin.code_digests())
            for path in self._unknown(digests):  # a library's, which may have been upgraded, or one with no record
                logger.warning("%s: the code in %s may not be what the run was trained with.", self.path, path)
        return plugin

    def trained_data_code(self, settings: schema.Settings, document: Document) -> dict[str, Plugin]:
        """The user's task, transform and collate function. Their files must be as the run was trained with them."""
        for choice in (settings.data.task, settings.data.transform, settings.data.collate):
            if isinstance(choice, Choice) and (named := split_path(choice.name)) and named[0].is_file():
                self._refuse_edited(file_digests(named[0]))
        found = data_plugins(settings.data, document)
        for plugin in found.values():
            self._refuse_edited(plugin.code_digests())
        return found

    def _refuse_edited(self, digests: dict[str, str]) -> None:
        if self._code is not None and (edited := next(filter(is_users_file, self._unknown(digests)), None)):
            raise InputError(
                f"{self.path}: the code in {edited} has changed since the run was trained. "
                "Undo the change, or train again."
            )

    def _unknown(self, digests: dict[str, str]) -> list[str]:
        return [path for path, digest in digests.items() if digest not in (self._code or {}).values()]

    @cached_property
    def _code(self) -> dict[str, str] | None:
        """The digests of the user's files. Format 1 has them only in its checkpoint."""
        if "code" in self.summary:
            return dict(self.summary["code"])
        if not folder.holds_checkpoint(self.path):
            return None
        with closing(Checkpoint(self.path / folder.CHECKPOINT)) as checkpoint:
            return Identity.read(checkpoint).code

    def _read_summary(self) -> dict[str, Any]:
        try:
            summary: dict[str, Any] = json.loads((self.path / folder.SUMMARY).read_bytes())
            if summary["format"] > FORMAT:
                raise InputError(
                    f"{self.path}: it has format {summary['format']}, and this fedsim reads {FORMAT}. Upgrade fedsim."
                )
            if missing := {"status", "rounds", "metrics", "model_sha256", "data"} - summary.keys():
                raise ValueError(f"{min(missing)!r} is missing")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise self._damaged(folder.SUMMARY, error) from None
        return summary

    def _read_checkpoint(self) -> dict[str, Any]:
        if not folder.holds_checkpoint(self.path):
            raise InputError(f"{self.path}: there is no run here. Name the folder that holds {folder.SUMMARY}.")
        with closing(Checkpoint(self.path / folder.CHECKPOINT)) as checkpoint:
            identity, state = Identity.read(checkpoint), ServerState.read(checkpoint)
        self._checkpointed = state.weights
        return folder.summarise("interrupted", identity, state, {})

    def _damaged(self, name: str, cause: object) -> InputError:
        fix = "Restore it from a copy, or run again."
        if isinstance(cause, FileNotFoundError) and folder.holds_checkpoint(self.path):
            cause, fix = "it is missing", "Run the scenario with --resume, which restores it from the checkpoint."
        return InputError(f"{self.path / name}: it cannot be read ({cause}). {fix}")


def framed(report: Path) -> str | None:
    """A report in a frame, which keeps its styles out of the notebook. None if there is none."""
    if not report.is_file():
        return None
    page = escape(report.read_text("utf-8", errors="replace"))
    return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 640px; border: 0"></iframe>'


def listed(title: str, values: Mapping[str, object]) -> str:
    rows = "".join(f"<tr><th>{escape(name)}</th><td>{escape(str(value))}</td></tr>" for name, value in values.items())
    return f"<table><caption>{escape(title)}</caption>{rows}</table>"
