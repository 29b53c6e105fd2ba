"""A site's federation, built from its kit's scenario and its own file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.common.floor import Floor
from fedsim.data.federated import FederatedData
from fedsim.data.federated_statistics import FederatedStatistics, Summaries, Unsettled
from fedsim.data.loader import READING_KEYS, Load, OneSite, load_partition
from fedsim.data.sheet import Sheet
from fedsim.data.site_mapping import SiteMapping
from fedsim.data.sources import Sources, sharing_sources
from fedsim.data.spelling import finder
from fedsim.deployment import kit
from fedsim.deployment.kit import Kit
from fedsim.deployment.limits import Limits
from fedsim.deployment.wire import Facts, Terms
from fedsim.engine.build import build_federation
from fedsim.runtimes.federation import Federation
from fedsim.scenario import schema
from fedsim.scenario.data import THE_CLIENTS_OWN
from fedsim.scenario.document import Overrides

logger = logging.getLogger("fedsim")

OWN_KEYS = (*READING_KEYS, "data.sites_differ", "client.node_config", "runtime.threads", "runtime.device")
"""The settings that a site may choose for itself."""
_DECIDED_BY_ROWS = {"label", "task", "raw", "normalize", "messages", "validation", "validation_min_rows"}


class OwnRows:
    may_change = False
    """Whether a run may go on with other rows than this site began it with."""

    def __init__(
        self,
        own: Kit,
        data: str | list[str] | None,
        test: str | None = None,
        overrides: Overrides = (),
        mapping: Path | None = None,
    ) -> None:
        """Without `data`, the client must load its own. `mapping` is the file to use in place of the kit's."""
        self.origin = str(data or "the client's own data")
        self.limits = Limits.read(own.path / kit.LIMITS)
        self.mapping = _own_mapping(own, mapping, self.limits)
        self._kit = own
        self.document = own.document(overrides, OWN_KEYS)
        # The site's results keep it, for `fedsim predict`. Whatever the scenario says here is dropped.
        stored = {} if self.mapping.is_empty else {own.manifest.site: self.mapping.stored()}
        self.document.values["data"]["mappings"] = stored
        if data is not None:
            self.document.override("data.source", data)
        elif self.document.values["data"]["source"] != THE_CLIENTS_OWN:
            raise InputError("--data: missing. Name this site's rows, for example --data patients.csv.")
        if test is not None:
            self.document.override("data.test", test)
        with self.document.locating():
            settings = schema.validate(self.document.values)
        self.only_tests = is_test_site(own, settings)
        """Whether this is the site that the scenario leaves out of training."""
        self.is_masked = settings.has_secure_sum
        self.floor = Floor(max(settings.min_count, self.limits.min_count), own.manifest.site)
        self.pool = FederatedStatistics(self.origin, Summaries(), self.floor)
        """The pool of the latest pass over the rows."""
        unmet = unmet_limits(own, self.limits, settings, self.document.is_overridden("data.columns"))
        if unmet and not own.is_standing:  # a standing site checks them as it reviews each study
            raise InputError(f"{next(iter(unmet.values()))} Otherwise ask the coordinator for another kit.")
        self._sources: Sources = {}
        self._said: set[str] = set()

    def read(self) -> None:
        """Refuse a file that cannot be read now, and not only once the server is there."""
        with suppress(Unsettled):
            self.federation(Terms(run="", sites=self._kit.manifest.sites))

    def federation(self, terms: Terms, is_alone: bool = False) -> Federation:
        """Raises Unsettled until the terms have every total that the rows need."""
        self.pool = FederatedStatistics(self.origin, terms.totals, None if terms.earlier else self.floor, is_alone)
        with sharing_sources(self._sources) as self._sources, self._saying_once(), self._naming_limits():
            federation = build_federation(self.document, load=self.load(terms))
        self._sources = self._sources if is_alone else {}
        if not is_alone:
            with self.document.locating():
                federation.client.model.load()
        return federation

    def load(self, terms: Terms) -> Load:
        client = self.client_in(terms)
        sites = terms.sites if client in terms.sites else [*terms.sites, client]  # no later site changes its rows
        one = OneSite(client, sites, self.pool, self.admit, self.only_tests, client in terms.joined, self.mapping)
        return partial(load_partition, one=one, earlier=terms.earlier)

    def client_in(self, terms: Terms) -> str:
        """The client whose rows these are. A site that only tests is none, and takes the place of the first."""
        return site if (site := self._kit.manifest.site) in (*terms.sites, *terms.joined) else terms.sites[0]

    def admit(self, sheets: list[Sheet]) -> list[Sheet]:
        return [self.limits.admit(sheet, self.mapping) for sheet in sheets]

    @contextmanager
    def _saying_once(self) -> Iterator[None]:
        """Every pass would repeat the warnings of the one before."""

        def is_new(record: logging.LogRecord) -> bool:
            is_said = record.getMessage() in self._said
            self._said.add(record.getMessage())
            return not is_said

        logger.addFilter(is_new)
        try:
            yield
        finally:
            logger.removeFilter(is_new)

    @contextmanager
    def _naming_limits(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.limits.columns is not None and "column" in str(error):
                error.add_note(f"Only the columns that {Path(self._kit.path, kit.LIMITS)} lists are read.")
            raise


def _own_mapping(own: Kit, given: Path | None, limits: Limits) -> SiteMapping:
    site, path = own.manifest.site, given or own.path / kit.MAPPING
    mapping = SiteMapping.read(site, path) if path.exists() else SiteMapping.none_in(site, path)
    allowed = mapping.only(lambda name: limits.allows(name, mapping.source_of(name)))
    return replace(allowed, usual=tuple(own.manifest.columns))


def is_test_site(own: Kit, settings: schema.Settings) -> bool:
    return bool(tested := settings.data.test_site) and finder([own.manifest.site])(str(tested)) == 0


def unmet_limits(own: Kit, limits: Limits, settings: schema.Settings, site_names_columns: bool) -> dict[str, str]:
    """For each key of limits.yaml that a scenario does not meet, a message that says why.

    `site_names_columns` is whether `data.columns` comes from the site's own command. A scenario's `data.columns` names
    a file's columns by position, so it could give a column that the site withholds the name of one that it allows.
    """
    unmet = {}
    if limits.columns is not None and settings.data.columns and not site_names_columns:
        unmet["columns"] = (
            "columns is set, and the scenario's data.columns could rename a column that it leaves out. "
            "To name the file's columns yourself, add data.columns=[...] to this site's command."
        )
    if limits.only_evaluates and not is_test_site(own, settings):
        unmet["only_evaluates"] = (
            f"only_evaluates is set, and the scenario has no `data.test_site: {own.manifest.site}`. "
            "Remove it to let this site train."
        )
    if limits.max_epsilon and settings.privacy_level != "example":
        unmet["max_epsilon"] = (
            "max_epsilon is set, and the scenario has no `privacy.level: example`. "
            "Remove it to run without differential privacy."
        )
    return {key: f"{own.path / kit.LIMITS}: {problem}" for key, problem in unmet.items()}


def columns_read(federation: Federation) -> list[str]:
    """List the columns that the model reads, apart from the label."""
    preparation = federation.data.preparation
    return [*federation.pool.columns, *preparation.tokenized, *filter(None, [preparation.text])]


def told_rows(partition: FederatedData, site: str, floor: Floor) -> tuple[int, int, int]:
    """The number of training rows is always sent, because it is the weight of the site's model update."""
    train, *held_out = partition.row_counts(site)
    validation, test = (rows if rows >= floor.min_count else 0 for rows in held_out)
    return train, validation, test


def facts_of(federation: Federation, site: str, floor: Floor) -> Facts:
    partition, decided = federation.partition, federation.settings.data.model_dump(include=_DECIDED_BY_ROWS)
    return Facts(
        preparation=partition.dataset.preparation,
        rows=told_rows(partition, site, floor),
        is_integer=not partition.dataset.train.held.x.is_floating_point(),
        resolved={key: value for key, value in decided.items() if not isinstance(value, dict)},  # a path is the site's
        defaults=partition.dataset.defaults,
    )
