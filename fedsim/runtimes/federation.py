"""Everything that a scenario describes, built and checked but not yet run."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedsim.common.parts import Weights
from fedsim.common.randomness import SecretSeed
from fedsim.core.client import Client
from fedsim.core.round import Round
from fedsim.core.spec import MethodSpec
from fedsim.core.strategy import Strategy
from fedsim.data.federated import FederatedData, Partition
from fedsim.data.server_rows import digest_of
from fedsim.data.set_aside import Unseen
from fedsim.data.summaries import Pool
from fedsim.runtimes.devices.fleet import Fleet
from fedsim.runtimes.plan import Plan
from fedsim.runtimes.worker import ClientWorker
from fedsim.scenario.document import Document
from fedsim.scenario.schema import Settings
from fedsim.store.identity import Identity
from fedsim.transforms.transform import Transform, client_halves


@dataclass
class Federation:
    settings: Settings
    """With every default and `auto` resolved."""
    data: FederatedData
    strategy: Strategy
    client: Client
    spec: MethodSpec
    transforms: list[Transform]
    plan: Plan
    start: Round
    """Round 0, from which each later one is made."""
    fleet: Fleet | None
    code: dict[str, str]
    """A digest of each of the user's files."""
    stated: frozenset[str]
    """The dotted keys that the scenario sets, and does not leave to a default."""
    pool: Pool
    """Where the clients' summaries met. It knows what they withheld, and what a deployment would ask for."""
    secret: SecretSeed | None = field(repr=False)
    """What a deployed server's hooks or a simulation's privacy noise follow."""
    unseen: Unseen | None = None
    agreement: dict[str, Any] | None = None
    """What a deployment's sites agreed about their data."""
    keeps_preparation: bool = False
    has_default_rounds: bool = False
    document: Document = field(default_factory=lambda: Document({}), repr=False)
    """The scenario as it was given."""

    @property
    def partition(self) -> Partition:
        """The data, for code that runs only where the rows are."""
        assert isinstance(self.data, Partition)
        return self.data

    @property
    def outputs(self) -> tuple[str, ...]:
        saved = filter(None, [None if self.spec.unsavable else self.client.model.output])
        return tuple(dict.fromkeys([*self.spec.strategy_outputs, *self.spec.client_outputs, *saved]))

    def initial_weights(self) -> Weights:
        return self.client.model.initial_weights() if self.spec.has_global_model else {}

    def round(self, number: int, weights: Weights) -> Round:
        return self.start.at(number, weights)

    def worker(self, *first: Transform) -> ClientWorker:
        """`first` act at the client before the scenario's transforms."""
        data, own = self.partition, client_halves(self.spec, self.transforms)
        return ClientWorker(
            self.client, self.spec, (*first, *own), data.pooled() if self.spec.pools_rows else data, self.plan
        )

    @cached_property
    def identity(self) -> Identity:
        facts = self.data.facts()
        if rows := self.start.data:
            facts["server"] = digest_of(rows)
        if self.unseen:
            facts["unseen"] = self.unseen.partition.facts()["sha256"]
        return Identity(
            self.settings.model_dump(),
            facts,
            self.code,
            self.data.preparation.model_dump(),
            self.spec.personalised,
            self.agreement,
            hex(self.secret) if self.secret else None,
            self.keeps_preparation,
            self.has_default_rounds,
        )
