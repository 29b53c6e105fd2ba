"""From a scenario's `data` and `partition` blocks to each client's prepared rows."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim.common.errors import SettingError, suggest
from fedsim.common.floor import MAX_SITES, Floor
from fedsim.common.registry import KINDS
from fedsim.data.assignment import DEFAULT_TEST_SHARE, Assigner, without_siteless_rows
from fedsim.data.batch import BatchForm
from fedsim.data.datasets import (
    examples_of,
    needs_arrays,
    read_on_demand,
    read_once,
    with_labels,
    would_convert,
)
from fedsim.data.federated import Dataset, FederatedData, Partition, Rows
from fedsim.data.harmonising import converted, reading_through, renamed_and_recoded, with_own_mappings
from fedsim.data.identifiers import People, find_people
from fedsim.data.kinds import stated_kinds
from fedsim.data.labels import require_named_classes
from fedsim.data.missing import without_listed
from fedsim.data.notation import FORMAT_1
from fedsim.data.own_code import data_plugins, plain_examples
from fedsim.data.partitioners import Sites
from fedsim.data.preprocessing import prepare
from fedsim.data.preprocessor import Preprocessor
from fedsim.data.readers.splits import like_training
from fedsim.data.set_aside import SetAside, Unseen
from fedsim.data.sheet import Reading, Sheet, Source
from fedsim.data.site_mapping import FILE, SiteMapping, read_mappings
from fedsim.data.sources import Origin, find_origin, read_source, with_arguments, with_inputs
from fedsim.data.spelling import name_key
from fedsim.data.summaries import Pool
from fedsim.data.supervision import USUAL_LABELS, check_test_labels, read_supervision, require_label_to_skew
from fedsim.data.table import Table
from fedsim.data.tokens import Encoder
from fedsim.data.totals import without_totals
from fedsim.data.written import AsWritten
from fedsim.scenario import plugins
from fedsim.scenario.data import DataSettings
from fedsim.scenario.document import Document
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import PartitionChoice, Settings

logger = logging.getLogger("fedsim")

VALIDATION_SHARE = 0.1
READING_KEYS = tuple(
    f"data.{name}" for name in ("columns", "sheet", "encoding", "decimal", "dates", "first_year", "units", "missing")
)
"""The settings that say how one file is written, and so may differ from file to file."""


@dataclass(frozen=True)
class Loaded:
    partition: FederatedData
    data: DataSettings
    """The `data` block with absolute paths and its defaults filled in. `choice` is the same for `partition`."""
    choice: PartitionChoice
    code: dict[str, str]
    pool: Pool = field(default_factory=Pool)
    other_raw: bool | None = None
    """The value of `data.raw` that would give the model other tensors, where the scenario leaves that open."""
    unseen: Unseen | None = None
    server: Rows | None = None


@dataclass(frozen=True)
class OneSite:
    """A real site, which loads only its own rows."""

    name: str
    sites: list[str]
    pool: Pool
    admit: Callable[[list[Sheet]], list[Sheet]]
    """Removes what the site lets nothing read."""
    only_tests: bool = False
    """Whether it is the `data.test_site`. It then stands in for another site, whose totals prepare its rows."""
    is_outside: bool = False
    """Whether its rows are not in the totals. `only_tests` implies it."""
    mapping: SiteMapping | None = None
    """The site's own mapping. It ignores `data.mappings`, with which a scenario could rename a withheld column."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_outside", self.is_outside or self.only_tests)


Load = Callable[[Settings, Document, Encoder | None, AsWritten | None], Loaded]


def load_partition(
    settings: Settings,
    document: Document,
    encoder: Encoder | None = None,
    as_written: AsWritten | None = None,
    one: OneSite | None = None,
    earlier: Preprocessor | None = None,
) -> Loaded:
    """`encoder` is that of a model which prepares its own inputs, and `as_written` is the client's.

    `earlier` is the preprocessing of a run in stored format 1. Its model fits the rows as they were read then, so it
    keeps its columns and its split, and has no disclosure floor.
    """
    pool = one.pool if one else Pool()
    if one:
        has_joined = one.is_outside and not one.only_tests
        pool.is_outside, pool.site_count = one.is_outside, len(one.sites) - has_joined
        mappings = [one.mapping or SiteMapping.none_in(one.name, Path(FILE))]
    else:
        mappings = read_mappings(settings.data.mappings, document)
    if settings.data.is_the_clients_own:
        return _without_rows(settings, document, one, mappings)
    origin = find_origin("data.source", settings.data.source, document.folder_of("data.source"))
    defaults = origin.named.defaults if origin.named else {}
    data = settings.data.model_copy(
        update={key: value for key, value in defaults.items() if key not in settings.data.model_fields_set}
    )
    origin, data.options = with_arguments(origin, settings, document)
    plugin = _partitioner(settings.partition, origin, document)
    site = plugin.arguments.get("column") or plugin.arguments.get("partition_by")
    by_file = plugin.code.target is Sites and not site
    reading = replace(_reading(data, site, encoder, as_written), by_site=by_file, as_format_1=earlier is not None)
    reading = replace(reading, wanted=(*reading.wanted, *map(name_key, settings.evaluate.cut_points)))
    code = data_plugins(data, document)
    examples, is_own_task = plain_examples(code, data, settings.runtime.precision), "task" in code
    is_raw = is_own_task and not origin.named if data.raw is None else data.raw
    reading = replace(
        reading, is_raw=is_raw, keeps_datasets=not earlier, has_collate="collate" in code, has_own_task=is_own_task
    )
    source, origins = _read_splits(origin, data, reading_through(reading, mappings), document)
    data.mappings = {mapping.site: mapping.stored() for mapping in mappings if not mapping.is_empty}
    if settings.evaluate.watches_validation and not (earlier or source.validation):
        _hold_out_by_default(data, settings.min_count)
    training, test, validation = (
        one.admit(sheets) if one and sheets else sheets for sheets in (source.sheets, source.test, source.validation)
    )
    if one and one.only_tests:  # the code below needs training rows, of which nothing is then sent or fitted
        test, validation = [*training, *validation], []
    is_interpreted = not earlier and (not as_written or as_written.prepared)
    sheets, given = [*training, *test, *validation], training[0].dataset
    if one:
        sheets = [replace(sheet, mapping=mappings[0]) for sheet in sheets]
    else:
        sheets = with_own_mappings(sheets, len(training), mappings, site)
    sheets = [renamed_and_recoded(sheet, data) for sheet in sheets]
    if any(sheet.dataset for sheet in sheets):
        if reason := needs_arrays(settings, encoder, as_written):
            sheets = read_once(sheets, reading, reason)
        else:
            sheets, examples = with_labels(sheets, examples_of(sheets, examples), data, plugin)
    sheets = [without_listed(sheet, data.missing) for sheet in sheets]
    if is_interpreted:
        sheets = [without_totals(sheet, data.decimal) for sheet in sheets]
    sheets = [converted(sheet, data) for sheet in sheets]
    table = Table(sheets, data, {key: FORMAT_1 for sheet in sheets for key in sheet.cells} if earlier else None)
    _check_named_columns(table, data)
    resize = ", or set data.image_size in the scenario" if table.sheets[0].depth else ""
    pool.same("form", table.form, f"Save it as they do{resize}.")
    for column in as_written.columns if as_written else ():
        table.key(column, "the method reads")
    if site and not one:
        table = without_siteless_rows(table, site)
    lists_messages = data.messages is not None
    if earlier and not data.task:  # a stored run is not asked again what its labels are
        data.task = earlier.task  # type: ignore[assignment]
    table, labels = read_supervision(table, data, pool, encoder, as_written, bool(examples.datasets))
    require_label_to_skew(labels, plugin)
    data.task = code["task"].resolved if is_own_task else labels.task  # type: ignore[assignment]
    is_given_test = table.sheet_of_row >= len(training)
    check_test_labels(replace(labels, classes=[]) if one else labels, is_given_test, training, test)
    if table.has_arrays:
        table.forget()
    people = _people(table, len(training), data, site, by_file and not one) if is_interpreted else None
    assigner = Assigner(table, labels, is_given_test, data, settings.seed, len(validation), people, source.untested)
    assignment = assigner.as_site(one.name, one.sites, one.only_tests) if one else assigner.assign(plugin)
    if table.has_arrays:
        table.forget()
    are_sites = plugin.code.target is Sites and len(assignment.clients) <= MAX_SITES
    if not earlier and are_sites and not (one or origin.named or table.has_arrays):
        pool = Pool(Floor(settings.min_count))
        require_named_classes(labels, assignment.owners, data, pool)
    if data.messages and not lists_messages:
        problem = f"a site reads dialogues only if the scenario lists them. Write data.messages: {data.messages}."
        pool.require("data.messages", problem)
    settings = settings.model_copy(update={"data": data})
    aside = SetAside(assignment, settings)
    partition = prepare(table, labels, aside.assignment, settings, site, encoder, pool, as_written, reading, earlier)
    if pool.floor and pool.floor.withheld and not one:
        logger.info("As at real sites, privacy.min_count withholds some summaries. `fedsim check` lists them.")

    first, preparation = table.sheets[0], partition.preparation
    if examples.has_own_code:
        partition = read_on_demand(partition, examples, first.origin, given.batch_size if given else None)
    elif is_own_task or first.is_raw:
        preparation.form = BatchForm(shape=preparation.shape, dtype=str(partition.sample.dtype).removeprefix("torch."))
    other_raw = None
    if examples.datasets:
        other_raw = False if would_convert(partition.sample_rows()) else None
    elif first.x is not None and not (first.is_raw or first.depth or earlier or origin.named):
        other_raw = True if first.is_reshaped or first.x.dtype.kind != "f" else None
    data = data.model_copy(update={name: each.resolved for name, each in code.items()})

    digests = [plugin.digests(), *(found.digests() for found in origins), *(own.digests() for own in code.values())]
    choice = PartitionChoice.model_validate(plugin.resolved.model_dump() | settings.partition.shifts())
    files = {path: digest for own in digests for path, digest in own.items()}
    partition, unseen, server = aside.take_from(partition)
    other_raw = other_raw if settings.data.raw is None else None
    return Loaded(partition, data, choice, files, pool, other_raw, unseen, server)


def _without_rows(settings: Settings, document: Document, one: OneSite | None, mappings: list[SiteMapping]) -> Loaded:
    """Each client loads its own data, so all that there is to make is their names."""
    needing_rows = {
        "evaluate.unseen": settings.evaluate.unseen,
        "evaluate.subgroups": settings.evaluate.subgroups,
        "evaluate.alone": settings.evaluate.alone,
        "data.server": settings.data.server_has_rows,
        **{mapping.origin: not mapping.is_empty for mapping in mappings if not one},  # a site has it for other runs
    }
    if key := next((key for key, is_set in needing_rows.items() if is_set), settings.data.fold_key):
        raise SettingError(key, "the clients load their own data, so fedsim can prepare no rows for it. Remove it.")
    plugin = plugins.resolve("partition", settings.partition, KINDS["partition"].default, document)
    choice = PartitionChoice.model_validate(plugin.resolved.model_dump())
    count = (choice.model_extra or {}).get("clients", 0)
    usual = plugins.resolve("partition", PartitionChoice.model_validate({"clients": count or 1}), "iid", document)
    if (
        not one
        and choice.model_dump() | settings.partition.shifts()
        != usual.resolved.model_dump() | PartitionChoice().shifts()
    ):
        raise SettingError("partition", "the clients load their own data, so it takes only `clients`. Remove the rest.")
    names = one.sites if one else list(map(str, range(count)))
    owners = np.array([names.index(one.name)]) if one else np.arange(count)
    rows = Rows(torch.zeros(len(owners), 1), torch.zeros(len(owners), dtype=torch.int64))
    preparation = Preprocessor(task="none", shape=[], form=BatchForm(), has_rows=False)
    dataset = Dataset(rows, rows.take(owners[:0]), rows.take(owners[:0]), preparation)
    return Loaded(Partition(dataset, names, [owners, owners[:0], owners[:0]], settings.seed), settings.data, choice, {})


def _reading(data: DataSettings, site: str | None, encoder: Encoder | None, as_written: AsWritten | None) -> Reading:
    worded = [site, data.group, data.messages, *data.text, *data.categorical, *data.codes]
    if data.task in ("generation", "classification") or data.time:
        worded.append(data.label)
    wanted = (*(data.targets or [data.label or USUAL_LABELS[0]]), data.time)
    reading = replace(
        with_inputs(reading_for(data, list(wanted), worded), data),
        takes_vectors=encoder is None,  # a pretrained model reads the text, whatever ids or embeddings lie beside it
        needs_classes=data.task != "none" and (not as_written or as_written.prepared),
        classes=(*data.classes, *data.labels),
    )
    if encoder and encoder.image_side:  # its own processor stretches an image too
        reading = replace(reading, image_shape=reading.image_shape or (encoder.image_side,) * 2, stretches=True)
    if as_written:
        usual = reading.wanted if as_written.prepared else reading.verbatim
        keys = (*usual, *map(name_key, as_written.columns))
        reading = replace(reading, wanted=keys, as_written=True, files=as_written.files)
    return reading


def _read_splits(
    origin: Origin, data: DataSettings, reading: Reading, document: Document
) -> tuple[Source, list[Origin]]:
    """Read the source and any rows that `data.test` names. It fills in `data.source` and `data.test`."""
    source, origins = read_source(origin, reading), [origin]
    if data.fold_key:
        if data.test not in (None, 0.0):
            logger.info("data.test is not used, because %s is set.", data.fold_key)
        data.test = 0.0
    data.source, test = origin.stored, source.test if data.test is None else []
    if data.test is None and not source.test:
        data.test = DEFAULT_TEST_SHARE
    elif data.test is not None and not isinstance(data.test, float):
        origins.append(find_origin("data.test", data.test, document.folder_of("data.test")))
        given = read_source(origins[1], like_training(reading, source.sheets))
        data.test, test = origins[1].stored, given.test or given.sheets
    if source.test and test is not source.test:
        logger.info(
            "%s: this test split is not used, because %s is set.", source.test[0].origin, data.fold_key or "data.test"
        )
    validation, untested = (
        [] if reading.as_format_1 else source.validation,
        source.untested if data.test is None else frozenset(),
    )
    return Source(source.sheets, test, validation, untested), origins


def _hold_out_by_default(data: DataSettings, min_count: int) -> None:
    if "validation" not in data.model_fields_set:
        data.validation = VALIDATION_SHARE
        if "validation_min_rows" not in data.model_fields_set:
            data.validation_min_rows = min_count


def reading_for(data: DataSettings, wanted: list[Any], verbatim: list[Any]) -> Reading:
    """Both lists name columns that the header should hold; a None among them is skipped."""
    return Reading(
        wanted=tuple(name_key(name) for name in wanted + verbatim if isinstance(name, str)),
        verbatim=tuple(name_key(name) for name in verbatim if isinstance(name, str)),
        decimal=data.decimal,
        columns=tuple(data.columns),
        sheet=data.sheet,
        encoding=data.encoding,
        image_shape=(data.image_size,) * 2 if data.image_size else (),
    )


def _check_named_columns(table: Table, data: DataSettings) -> None:
    """A misspelt name would leave its column as it is. A site may lack a column that the scenario drops."""
    headers = table.headers
    for setting in ("missing", "units", "first_year", "sites_differ"):
        names = getattr(data, setting)
        if isinstance(names, bool) or (setting == "missing" and isinstance(names, list)):
            continue
        for name in names:
            if name_key(name) not in headers and name not in data.drop:
                problem = f"{table.origin} has no column {name!r}. {suggest(name, list(headers.values())[:40])}"
                raise SettingError(f"data.{setting}", problem)


def _people(table: Table, files: int, data: DataSettings, site: str | None, by_file: bool) -> People | None:
    if data.group is not None:
        return None
    listed = (data.label, data.time, *data.targets, data.messages, site, *data.keep, *stated_kinds(data))
    skipped, dropped = {name_key(name) for name in listed if name}, set(map(name_key, data.drop))
    people = find_people(table, files, skipped, dropped, by_file)
    for key in people.keys if people else ():
        table.note(key, "rows that share its value stay in one split")
        message = (
            "%s: column %r repeats, so rows that share a value are held out together (data.group: false stops this)."
        )
        logger.info(message, table.origin, table.header(key))
    return people


def _partitioner(choice: PartitionChoice, origin: Origin, document: Document) -> Plugin:
    natural = origin.named.site_column if origin.named else None
    options = choice.model_extra or {}
    if natural and (choice.name == "site" or (choice.name is None and not options)):
        choice = PartitionChoice.model_validate({"name": "site", "column": natural} | options)
    return plugins.resolve("partition", choice, KINDS["partition"].default, document)
