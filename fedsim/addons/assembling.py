"""From a scenario's blocks to the add-ons at the server, and to their half at the sites."""

import logging
import math
from dataclasses import replace
from typing import Any

import torch

from fedsim.addons import soundness
from fedsim.addons.addon import Addon
from fedsim.addons.attacks import Attack, poisoned
from fedsim.addons.audit import Audit
from fedsim.addons.budget import Accounted, Mechanism, calibrate
from fedsim.addons.client_level import ClientLevel
from fedsim.addons.compression import Compression, make_codec
from fedsim.addons.disclosure import Disclosure
from fedsim.addons.example_level import ExampleLevel, releases_of
from fedsim.addons.secure import Members, SecureSum
from fedsim.addons.site import Site
from fedsim.base.client import Client
from fedsim.base.strategy import Strategy
from fedsim.data.partition import Partition
from fedsim.errors import SettingError, blaming
from fedsim.exchange.round import Round
from fedsim.privacy.accounting import Releases
from fedsim.randomness import SecretSeed
from fedsim.runtimes import DEPLOYMENT
from fedsim.runtimes.conduct import set_conduct
from fedsim.scenario.addons import PrivacySettings
from fedsim.scenario.schema import Settings

logger = logging.getLogger("fedsim")


def keep_noise(settings: Settings, earlier: dict[str, Any] | None) -> None:
    """A resumed run keeps the noise that was found for it, even if `rounds` has been raised."""
    if earlier and settings.privacy and settings.privacy.level and settings.privacy.noise is None:
        settings.privacy.noise = (earlier.get("privacy") or {}).get("noise")


class Assembly:
    """It equips the client and resolves the blocks in `settings` at once. `wrap` follows the strategy's `setup`."""

    def __init__(
        self,
        settings: Settings,
        client: Client,
        partition: Partition,
        cohort: int,
        inherited: set[str],
        secret: SecretSeed | None,
    ) -> None:
        """`secret` is what a simulation's noise follows in place of the seed."""
        self._settings, self._client, self._cohort = settings, client, cohort
        self._privacy = privacy = settings.privacy or PrivacySettings()
        soundness.check_settings(settings, client, cohort, len(partition.clients))
        self.partition = poisoned(settings.attack, partition, inherited) if settings.attack else partition
        self._mechanism = self._calibrate(secret) if privacy.level else None
        self._site = site = Site(settings.train, client.model.buffers)
        if privacy.level == "example":
            site.dp_sgd = self._mechanism
        if privacy.secure_sum:
            site.members, site.clip = Members(privacy.threshold), privacy.clip if privacy.level == "client" else None
        if settings.compression:
            site.codec = make_codec(settings.compression, getattr(torch, settings.runtime.precision), inherited)
            site.has_feedback = bool(settings.compression.feedback)
        if site.dp_sgd or site.members or site.codec:
            set_conduct(client, site)

    def wrap(self, strategy: Strategy, start: Round) -> list[Addon]:
        """Each wraps the one before it, so the last is the strategy to run."""
        settings, privacy, data = self._settings, self._privacy, self.partition.dataset
        if not (privacy.level or privacy.secure_sum or privacy.audit or settings.attack or settings.compression):
            return []
        with blaming("strategy", "declaring its parts"):
            expected = strategy.expects(replace(start, number=1))
        soundness.check_strategy(settings, strategy, self._client, expected)
        accounted = self._accounted(strategy, self._mechanism) if self._mechanism else None
        addons: list[Addon] = [accounted] if accounted else []

        def add(kind: Any, *arguments: Any) -> None:
            addons.append(kind(addons[-1] if addons else strategy, *arguments))

        if settings.attack:
            add(Attack, settings.attack, self.partition, self._client)
        if self._site.codec:
            add(Compression, self._site.codec)
        if privacy.secure_sum:
            add(SecureSum, privacy.threshold, self._cohort, privacy.level == "client")
        if privacy.level or privacy.secure_sum:
            add(Disclosure, privacy, self._client)
        if privacy.audit:
            add(Audit, data, self._client, settings.seed, accounted)
        add(type(type(strategy).__name__, (Addon,), {}))  # an error in a hook names the outermost class
        return addons

    def _calibrate(self, secret: SecretSeed | None) -> Mechanism:
        settings, privacy, clients = self._settings, self._privacy, len(self.partition.clients)
        if privacy.level == "client":
            planned, first = ({Releases(self._cohort / clients, rounds)} for rounds in (settings.rounds, 1))
            units, noun = clients, "clients"
        else:
            sizes = set(self.partition.train.sizes.tolist()) - {0}  # a deployed site knows only its own
            if not sizes:
                raise SettingError(
                    "privacy.level", "each client's epsilon needs its number of rows, and none is known."
                )
            visits = math.ceil(settings.rounds * self._cohort / clients)
            planned, first = ({releases_of(settings.train, n, rounds) for n in sizes} for rounds in (visits, 1))
            units, noun = max(sizes), "rows at a client"
        if privacy.delta and privacy.delta * units >= 1:
            logger.warning("privacy.delta is no smaller than one in %s %s, so it promises little.", f"{units:,}", noun)
        return calibrate(
            privacy, planned, first, None if settings.runtime.name == DEPLOYMENT else secret or settings.seed
        )

    def _accounted(self, strategy: Strategy, mechanism: Mechanism) -> Accounted:
        settings, partition, is_secure = self._settings, self.partition, self._privacy.secure_sum
        if self._privacy.level == "client":
            return ClientLevel(strategy, mechanism, self._cohort, len(partition.clients), is_secure)
        unit = "It protects single rows: a person with several rows has less protection."
        if group := settings.data.group or partition.dataset.group:
            unit = f"It protects single rows, not people: a {group!r} with several has less protection."
            logger.warning("privacy.level is example. %s", unit)
        if partition.dataset.preparation.text:
            unit += " A row is one window of a text."
        rows = {client: partition.train_rows(client) for client in partition.clients}
        return ExampleLevel(strategy, mechanism, settings.train, rows, max(settings.quorum, 1 + is_secure), unit)
