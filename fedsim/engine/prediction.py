"""A finished run's model applied to new rows."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.common.csv_text import Columns
from fedsim.common.errors import InputError, blaming, brief, suggest
from fedsim.common.files import absolute
from fedsim.common.parts import Parts, Weights, copy_parts
from fedsim.common.randomness import keyed_globals
from fedsim.common.registry import DEPLOYMENT
from fedsim.core.client import Client
from fedsim.core.round import Round
from fedsim.core.spec import MethodSpec
from fedsim.core.strategy import NewRows, Strategy
from fedsim.data.batch import USUAL_TARGETS, inputs_of
from fedsim.data.datasets import examples_of, numbered
from fedsim.data.examples import Examples, LazyRows
from fedsim.data.federated import Roster, Rows
from fedsim.data.indices import Indices
from fedsim.data.loader import READING_KEYS
from fedsim.data.new_rows import Block, find_unfamiliar, prepared_inputs, read_new_rows
from fedsim.data.new_rows_mapping import NONE, MappingChoice
from fedsim.data.own_code import plain_examples
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.server_rows import no_rows
from fedsim.data.site_mapping import SiteMapping, read_mappings
from fedsim.data.spelling import finder, name_key
from fedsim.data.table import Table
from fedsim.data.written import Written
from fedsim.engine.build import first_round, set_up
from fedsim.engine.method import build_strategy, build_task, resolve_method, with_options
from fedsim.engine.threshold import at_threshold, resolve_threshold
from fedsim.models.model import Model
from fedsim.scenario import schema
from fedsim.scenario.document import Document, Overrides
from fedsim.scenario.schema import Settings
from fedsim.store import folder
from fedsim.store.checkpoint import Checkpoint, ClientStates, ServerState
from fedsim.store.result import Run
from fedsim.tasks.columns import as_lists
from fedsim.tasks.own import OwnTask
from fedsim.training.binding import bind_client

logger = logging.getLogger("fedsim")

FLAG = "flag"


def predict(
    run: Run,
    data: Any,
    overrides: Overrides = (),
    client_name: str | None = None,
    top: int | None = None,
    threshold: float | str | None = None,
    mapping: str | None = None,
) -> Iterator[Columns]:
    """The output in blocks, with a row for each row of the data, in its order. `top` asks for explanations."""
    cut = None if threshold is None else resolve_threshold(run, threshold)
    predictor = restore_predictor(run, overrides, client_name, top)
    preparation, flagged, rows = run.preparation, 0, 0
    waiting: list[Block] = []  # the columns are known only once there is a row to predict
    predicted: Columns = {}
    choice = _mapping_choice(run, predictor.settings, client_name, mapping)
    for block in read_new_rows(data, predictor.settings, preparation, predictor.reads_as_written, choice):
        waiting.append(block)
        if len(block.table):
            predicted = predictor.predict(block.table)
            predicted = predicted if cut is None else at_threshold(predicted, preparation, cut)
        while predicted and waiting:
            columns = _output(own := waiting.pop(0), predicted, preparation)
            flagged, rows = flagged + sum(map(bool, columns.get(FLAG, ()))), rows + own.rows
            yield columns
    if waiting:
        raise InputError(f"{waiting[0].table.origin}: it holds no rows of data. Save it again with its rows.")
    if flagged:
        logger.warning("%s of %s rows are flagged; the column %r says why.", f"{flagged:,}", f"{rows:,}", FLAG)


def _mapping_choice(run: Run, settings: Settings, client_name: str | None, named: str | None) -> MappingChoice:
    """`named` is a site, a file or `none`. Without it, a site's results use that site's mapping."""
    stored = read_mappings(settings.data.mappings, Document({}))
    if named is None and (not stored or "site" in run.summary):
        return MappingChoice(default=next(iter(stored), None))
    mapped = finder([own.site for own in stored])
    clients = run.table(folder.CLIENTS).get("client", ())
    sites = [*stored, *(SiteMapping(name) for name in map(str, clients) if mapped(name) < 0)]
    names = [own.site for own in sites]
    if named is None:
        index = -1 if client_name is None else finder(names)(client_name)
        return MappingChoice(sites, sites[index] if index >= 0 else None)
    if (index := finder(names)(named)) >= 0:
        return MappingChoice(default=sites[index])
    if named == NONE:
        return MappingChoice()
    if not (path := absolute(named, Path.cwd())).is_file():
        raise InputError(f"--mapping: {brief(named)} is no site and no file. {suggest(named, [*names[:40], NONE])}")
    return MappingChoice(default=SiteMapping.read(path.stem, path))


def joined(blocks: Iterable[Columns]) -> Columns:
    """Blocks with the same columns, end to end."""
    first, *others = blocks
    return {name: _end_to_end([own[name] for own in (first, *others)]) for name in first} if others else first


def _end_to_end(parts: Sequence[Any]) -> Any:
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return [cell for part in parts for cell in part]


def _output(block: Block, predicted: Columns, preparation: Preprocessor) -> Columns:
    """The predictions at their rows' indices, with the ids and, for a table, the flags."""
    columns = {name: _with_gaps(values, block.places, block.rows) for name, values in predicted.items()}
    ids = {name: cells for name, cells in block.ids.items() if name not in (*columns, FLAG)}
    if block.table.has_arrays:
        return ids | columns
    unfamiliar = find_unfamiliar(block.table, preparation.features) if len(block.table) else {}
    flags = block.others | {int(block.places[row]): problem for row, problem in unfamiliar.items()}
    return columns | ids | {FLAG: [flags.get(index, "") for index in range(block.rows)]}


def _with_gaps(values: Any, indices: Indices, rows: int) -> Any:
    """With an empty cell for each row that is not among the indices."""
    if len(indices) == rows:
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "f":
        numbers = np.full((rows, *values.shape[1:]), np.nan, values.dtype)
        numbers[indices] = values[: len(indices)]
        return numbers
    by_index = dict(zip(indices.tolist(), values, strict=False))
    return list(map(by_index.get, range(rows)))


@dataclass(frozen=True)
class Restored:
    strategy: Strategy
    round: Round
    state: Parts
    """Of the client that was asked for."""

    def weights_of(self, client: Client, name: str) -> Weights:
        """The weights that this client was evaluated with."""
        return client.begin(copy_parts(self.strategy.instruct_evaluation(self.round, name)), self.state)


@dataclass(frozen=True)
class Predictor:
    folder: Path
    settings: Settings
    client: Client
    weights: Weights
    client_name: str | None
    top: int | None
    method: Restored | None
    examples: Examples

    @property
    def reads_as_written(self) -> bool:
        as_written = MethodSpec.read(None, self.client).as_written
        return bool(as_written and not as_written.prepared and self.client.model.preparation.shape == [1])

    def predict(self, table: Table) -> Columns:
        client, model = self.client, self.client.model
        with blaming("predict", "running the model"), torch.no_grad():
            if self.reads_as_written:
                return client.predict_written(self.weights, Written(table, np.arange(len(table))))
            if model.preparation.text:
                return model.predictions(_after_each_text(client, self.weights, table))
            if isinstance(model.task, OwnTask) or self.examples.has_own_code or table.sheets[0].dataset:
                return joined(
                    self._of_own(part)
                    for rows in self._own_rows(table)
                    for _, part in model.parts_of(rows, self.settings.train)
                )
            batches = _inputs(model, table, self.settings.runtime.precision)
            return joined(self._of_batch(table, rows, x) for rows, x in batches)

    def columns_of(self, x: Tensor) -> Columns:
        """For one batch of prepared inputs."""
        model = self.client.model
        if not isinstance(model.task, OwnTask):
            return model.predictions(self.client.predict(self.weights, x))
        return self._of_own_task(self._without_targets(x))

    def _of_own_task(self, rows: Rows) -> Columns:
        client, batch = self.client, rows.batch
        if columns := client._through_task(client.model.task.predict, self.weights, rows):
            return dict(columns)
        keys = (client.model.preparation.label, *USUAL_TARGETS) if isinstance(batch, Mapping) else ()
        x = inputs_of(batch, next((key for key in keys if key in batch), None), fields=2)
        return {"prediction": as_lists(client.predict(self.weights, x))}

    def _without_targets(self, x: Tensor) -> Rows:
        targets = self.client.model.preparation.targets
        return Rows(x, torch.zeros(x.shape[0], *(targets.shape if targets else ()), dtype=torch.int64))

    def _own_rows(self, table: Table) -> Iterator[Rows]:
        """New rows need no target, so arrays and tables get zeros."""
        preparation, examples = self.client.model.preparation, self.examples
        if table.sheets[0].dataset:
            examples = replace(examples_of(table.sheets, examples), label=preparation.label)
            yield from (LazyRows(numbered(n, sheet.rows), examples, False) for n, sheet in enumerate(table.sheets))
            return
        for _, x in _inputs(self.client.model, table, self.settings.runtime.precision):
            rows = self._without_targets(x)
            yield LazyRows(rows, examples, False) if examples.has_own_code else rows

    def _of_own(self, rows: Rows) -> Columns:
        model, form = self.client.model, self.client.model.preparation.form
        if self.top:
            raise InputError(f"{self.folder}: batches of your own cannot be explained. Leave out --explain.")
        with keyed_globals(self.settings.seed, "predict"):
            if isinstance(model.task, OwnTask):
                return self._of_own_task(rows)
            x = inputs_of(rows.batch, model.preparation.label, form.fields if form else None)
            return model.predictions(self.client.predict(self.weights, x))

    def _of_batch(self, table: Table, rows: Indices, x: Tensor) -> Columns:
        model = self.client.model
        if model.pretrained and model.preparation.task == "generation":
            parts, order = self._passes(x)
            written = [text for part in parts for text in model.pretrained.generate(self.weights, x[part])]
            return {"prediction": [written[index] for index in order.tolist()]}
        outputs = self._outputs(x)
        return model.predictions(outputs) | self._explain(table, rows, x, outputs)

    def _passes(self, x: Tensor) -> tuple[Sequence[slice | Tensor], Tensor]:
        """The rows in groups that fit in memory, and the order that puts the groups' results back in place."""
        parts, numbers = self.client.model.passes(x, self.settings.train), torch.arange(len(x))
        return parts, torch.cat([numbers[part] for part in parts]).argsort()

    def _outputs(self, x: Tensor) -> Tensor:
        parts, order = self._passes(x)
        return torch.cat([self.client.predict(self.weights, x[part]) for part in parts])[order]

    def _explain(self, table: Table, rows: Indices, x: Tensor, outputs: Tensor) -> Columns:
        if not (self.top and self.method):
            return {}
        prose = [feature.name for feature in self.client.model.preparation.features if feature.kind == "text"]
        texts = {name: table.texts(name_key(name))[rows[0] : rows[-1] + 1] for name in prose}
        asked = NewRows(x, outputs, texts, self.top, self.client_name, self.folder, self._outputs)
        with blaming("predict", "explaining the predictions"), torch.enable_grad():
            explained = self.method.strategy.explain(self.method.round, asked)
        if explained is None:
            raise InputError(
                f"{self.folder}: its strategy, {self.settings.strategy.name}, gives no explanations. "
                "Leave out --explain, or train with one that does; `fedsim list strategies` shows them."
            )
        return explained


def restore_predictor(run: Run, overrides: Overrides, client_name: str | None, top: int | None) -> Predictor:
    if top is not None and (type(top) is not int or top < 1):
        raise InputError(f"top: it is {brief(top)}. Make it a whole number above 0.")
    if not run.preparation.has_rows:
        raise InputError(
            f"{run.path}: its clients loaded their own data, so fedsim cannot prepare more. Use run.model."
        )
    if not run.weights and client_name is None:
        fix = "Name a client with --client." if run.is_personalised else "Name another run."
        raise InputError(f"{run.path}: this run has no model to predict with. {fix}")
    if run.status != "finished":
        logger.warning("%s is %s, so this is its model after round %d.", run.path, run.status, run.rounds)
    if run.is_personalised and client_name is None:
        message = "%s is personalised. This is the shared model, in which any personal layers are untrained. %s"
        logger.warning(message, run.path, "Use --client for a client's own model.")
    document, preparation = run.document(overrides), run.preparation
    if top and preparation.task not in ("classification", "regression"):
        raise InputError(
            f"{run.path}: its task is {preparation.task}, and only a class or a number can be explained. "
            "Leave out --explain."
        )
    if fixed := document.overridden_outside(READING_KEYS):
        raise InputError(
            f"override {fixed[0]}: the run has fixed it. Only these can change: {', '.join(READING_KEYS)}."
        )
    with document.locating():
        settings = schema.validate(document.values)
        client, weights, method = restore_client(run, settings, document), run.weights, None
        examples = plain_examples(run.trained_data_code(settings, document), settings.data, settings.runtime.precision)
        if client_name is not None or top:
            method = restore_method(run, settings, document, client, client_name)
        if method and client_name is not None:
            with blaming("client", f"finding the model of {client_name}"):
                weights = method.weights_of(client, client_name)
    if not weights:
        raise InputError(f"{run.path}: this run has no model to predict with. Name another run.")
    return Predictor(run.path, settings, client, weights, client_name, top, method, examples)


def client_weights(run: Run, name: str) -> Weights:
    document = run.document()
    with document.locating():
        settings = schema.validate(document.values)
        client = restore_client(run, settings, document)
        method = restore_method(run, settings, document, client, name)
        with blaming("client", f"finding the model of {name}"):
            weights = method.weights_of(client, name)
    return weights | client.model.for_module(weights)


def _inputs(model: Model, table: Table, dtype: str) -> Iterator[tuple[Indices, Tensor]]:
    encoder = model.pretrained.encoder if model.pretrained and model.preparation.tokenized else None
    return prepared_inputs(model.preparation, table, dtype, encoder)


def _after_each_text(client: Client, weights: Weights, table: Table) -> Tensor:
    preparation = client.model.preparation
    texts = table.texts(table.key(str(preparation.text), "the model needs"))
    windows = (torch.tensor([numbers[-preparation.shape[0] :]]) for numbers in preparation.encode_characters(texts))
    return torch.stack([client.predict(weights, window)[0, -1].clone() for window in windows])


def restore_client(run: Run, settings: Settings, document: Document) -> Client:
    plugin = run.trained_plugin("client", settings.client, document)
    if getattr(plugin.code.target, "has_opaque_loop", True):  # a ClientApp, or a loop that its strategy may add to
        run.trained_plugin("strategy", settings.strategy, document)
        plugin = resolve_method(settings, document)[1]
    client: Client = plugin.build()
    task = build_task(run.trained_data_code(settings, document).get("task"))
    bind_client(client, run.build_model(task), settings.train)
    return client


def restore_method(run: Run, settings: Settings, document: Document, client: Client, name: str | None) -> Restored:
    if name is not None and settings.runtime.name == DEPLOYMENT:
        raise InputError(
            f"{run.path}: --client is for simulations. Each site has its own folder; name that, without it."
        )
    if run.status != "finished" or not folder.holds_checkpoint(run.path):
        raise InputError(f"{run.path}: this needs a finished run with its {folder.CHECKPOINT}. Finish or restore it.")
    clients = Roster(run.clients["client"])
    if name is not None and name not in clients:
        raise InputError(f"{run.path}: the run has no client {brief(name)}. {suggest(name, clients[:40])}")
    with closing(Checkpoint(run.path / folder.CHECKPOINT)) as checkpoint:
        server = ServerState.read(checkpoint)
        state = {} if name is None else ClientStates(checkpoint, 0).get(name).restore()
    strategy = build_strategy(run.trained_plugin("strategy", settings.strategy, document), client)
    strategy, _ = with_options(strategy, spec := MethodSpec.read(strategy, client), settings, document)
    start = first_round(settings, clients, client.model)
    start.data = no_rows(run.preparation, settings) if settings.data.server_has_rows else None
    start = set_up(strategy, client, spec, start, "loading the checkpoint")
    with blaming("strategy", "loading the checkpoint"):
        strategy.load_state_dict({key: value.restore() for key, value in server.strategy.items()})
    return Restored(strategy, start.at(server.round, server.weights), state)
