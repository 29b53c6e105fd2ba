"""A site's own cap on epsilon. It counts every run from the kit, or a server could pass it by starting anew."""

import json
from pathlib import Path

from fedsim.common.errors import InputError
from fedsim.core.round import Header
from fedsim.deployment.limits import Limits
from fedsim.scenario.schema import Settings
from fedsim.transforms.example_level import DP_SGD, releases_of
from fedsim.transforms.privacy.accounting import Accountant, Releases
from fedsim.transforms.privacy.ledger import Ledger


def check_scenario(settings: Settings, limits: Path) -> None:
    if settings.privacy_level != "example":
        raise InputError(
            f"{limits}: max_epsilon is set, and the scenario has no `privacy.level: example`, so no epsilon would hold "
            "at this site. Ask the coordinator for a kit that has it."
        )


def charge(ledger_path: Path, limits: Limits, settings: Settings, rows: int, header: Header) -> bool:
    """Record one more round of training, unless it would pass the ceiling at the site's own delta."""
    privacy, ledger = settings.privacy, Ledger(ledger_path)
    assert limits.max_epsilon and privacy and privacy.noise is not None
    noise = max(privacy.noise, *header.orders.get(DP_SGD, [0])[:1])
    name = json.dumps([noise, *releases_of(settings.train, rows)])
    spent = [(*json.loads(kind), rounds) for kind, rounds in (*ledger.rounds.items(), (name, 1))]
    noises, rates, steps, rounds = zip(*spent, strict=True)
    # Runs may differ. Taking the least noise and the highest rate for them all can only overstate epsilon.
    releases = Releases(max(rates), sum(each * count for each, count in zip(steps, rounds, strict=True)))
    if is_allowed := Accountant(limits.delta, privacy.accountant).is_within(limits.max_epsilon, releases, min(noises)):
        ledger.charge([name])
    return is_allowed
