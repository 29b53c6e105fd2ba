"""From a scenario's blocks to its list of transforms."""

import inspect
import logging
import math
from typing import Any, cast

import torch

from fedsim.common.errors import SettingError, blaming
from fedsim.common.randomness import keyed_globals
from fedsim.core.client import Client
from fedsim.core.introspection import refuse_unused
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import FederatedData, Partition
from fedsim.scenario import plugins
from fedsim.scenario.document import Document
from fedsim.scenario.plugins import Plugin
from fedsim.scenario.schema import Settings
from fedsim.scenario.transforms import PrivacySettings
from fedsim.transforms import soundness
from fedsim.transforms.attacks import Attack
from fedsim.transforms.audit import Audit
from fedsim.transforms.budget import Accounted, Mechanism, calibrate
from fedsim.transforms.client_level import ClientLevel
from fedsim.transforms.clipping import make_clip
from fedsim.transforms.compression import Compression, make_codec
from fedsim.transforms.disclosure import Disclosure
from fedsim.transforms.every_client import EveryClient
from fedsim.transforms.example_level import ExampleLevel, releases_of
from fedsim.transforms.privacy.accounting import Releases
from fedsim.transforms.secure_sum import SecureSum
from fedsim.transforms.transform import Transform

logger = logging.getLogger("fedsim")


def keep_noise(settings: Settings, earlier: dict[str, Any] | None) -> None:
    """A resumed run keeps the noise that was found for it, even if `rounds` has been raised."""
    if earlier and settings.privacy and settings.privacy.level and settings.privacy.noise is None:
        settings.privacy.noise = (earlier.get("privacy") or {}).get("noise")


def resolve_transforms(settings: Settings, document: Document) -> list[Plugin]:
    """Find the code of the user's transforms, and fill in their options in `settings`."""
    found = []
    for choice in settings.transforms or ():
        code = plugins.find_code("transforms", choice.name, document.folder_of("transforms"), "transforms", {})
        if not (inspect.isclass(code.target) and issubclass(code.target, Transform)):
            raise SettingError("transforms", f"{code.name} is not a transform. Name a subclass of fedsim.Transform.")
        found.append(plugins.configure("transforms", code, choice, document))
    settings.transforms = [plugin.resolved for plugin in found] or None
    return found


def build_transforms(
    settings: Settings,
    own: list[Plugin],
    client: Client,
    spec: MethodSpec,
    data: FederatedData,
    noise_seed: int | None,
    inherited: set[str],
) -> list[Transform]:
    """List the transforms in the order in which a client applies them. With no `noise_seed`, noise is secret."""
    privacy = settings.privacy or PrivacySettings()
    buffers, cohort = client.model.buffers, int(settings.clients_per_round)
    transforms: list[Transform] = [EveryClient(settings, cohort)] if spec.pools_sums else []
    for number, plugin in enumerate(own, start=1):
        with keyed_globals(settings.seed, "build transform", round=number):
            transforms.append(built := plugin.build())
        with blaming("transforms", f"checking {plugin.code.name}"):
            refuse_unused(built, vars(Transform), {})
        vars(built)["name"] = f"{soundness.OWN}{type(built).__name__} ({number})"
    accounted = _accounted(settings, privacy, data, cohort, noise_seed) if privacy.level else None
    transforms += [accounted] if accounted else []
    if settings.attack:
        transforms.append(Attack(settings.attack, cast(Partition, data), client))
    if settings.compression:
        codec = make_codec(settings.compression, getattr(torch, settings.runtime.precision), inherited)
        transforms.append(Compression(codec, buffers, bool(settings.compression.feedback)))
    if privacy.secure_sum:
        # A sum without one site, and then the same sum with it, would give that site's own away.
        threshold = 1.0 if spec.pools_sums else privacy.threshold
        clip = accounted.clip if isinstance(accounted, ClientLevel) else None
        transforms.append(SecureSum(threshold, cohort, clip, buffers))
    if privacy.level or privacy.secure_sum:
        transforms.append(Disclosure(privacy, data.preparation))
    if privacy.audit:
        transforms.append(Audit(cast(Partition, data).dataset, client, settings.seed, accounted))
    return transforms


def _accounted(
    settings: Settings, privacy: PrivacySettings, data: FederatedData, cohort: int, noise_seed: int | None
) -> Accounted:
    mechanism = _calibrate(settings, privacy, data, cohort, noise_seed)
    if privacy.level == "client":
        return ClientLevel(mechanism, make_clip(privacy, cohort), cohort, len(data.clients), settings.has_secure_sum)
    unit = "It protects single rows: a person with several rows has less protection."
    if group := settings.data.group or data.group:
        unit = f"It protects single rows, not people: a {group!r} with several has less protection."
        logger.warning("privacy.level is example. %s", unit)
    if data.preparation.text:
        unit += " A row is one window of a text."
    rows = {client: data.train_rows(client) for client in data.clients}
    return ExampleLevel(mechanism, settings.train, rows, max(settings.quorum, 1 + settings.has_secure_sum), unit)


def _calibrate(
    settings: Settings, privacy: PrivacySettings, data: FederatedData, cohort: int, noise_seed: int | None
) -> Mechanism:
    clients = len(data.clients)
    if privacy.level == "client":
        planned, first = ({Releases(cohort / clients, rounds)} for rounds in (settings.rounds, 1))
        units, noun = clients, "clients"
    else:
        sizes = set(data.sizes["train"].tolist()) - {0}  # a deployed site knows only its own
        if not sizes:
            raise SettingError("privacy.level", "each client's epsilon needs its number of rows, and none is known.")
        visits = math.ceil(settings.rounds * cohort / clients)
        planned, first = ({releases_of(settings.train, n, rounds) for n in sizes} for rounds in (visits, 1))
        units, noun = max(sizes), "rows at a client"
    if privacy.delta and privacy.delta * units >= 1:
        logger.warning(
            "privacy.delta is at least one in %s %s, so the guarantee is weak. Lower it.", f"{units:,}", noun
        )
    return calibrate(privacy, planned, first, noise_seed)
