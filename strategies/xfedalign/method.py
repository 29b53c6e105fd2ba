"""xFedAlign: Wasif et al., Explainable Federated Learning via Global-Local Attribution Alignment, ICML 2026."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from fedsim import Ask, Client, Exhibit, Note, Part, Parts, Round, SettingError, Strategy, Table
from fedsim.clients.explaining import answers, artifact, checking
from fedsim.clients.explaining.surrogate import Fitting
from fedsim.clients.explaining.tables import Array, mix, normalise
from fedsim.strategies.xfedalign.check import Check
from fedsim.strategies.xfedalign.explainer import Explainer
from fedsim.strategies.xfedalign.findings import Findings
from fedsim.strategies.xfedalign.poisoning import PoisonClass, PoisonClients, Poisoning, PoisonStrength
from fedsim.strategies.xfedalign.prior import Rule, next_prior, warmed
from fedsim.strategies.xfedalign.public_rows import PublicRows, require_public_rows
from fedsim.toolkit.options import Count
from fedsim.toolkit.training import Accountant, Releases

logger = logging.getLogger("fedsim")

Positive = Annotated[float, Field(gt=0, le=1e9)]
Steps = Annotated[int, Field(ge=0, le=10**6)]


class XFedAlign(Explainer):
    """xFedAlign (Wasif et al. 2026): feature importances for a federated model, aligned across the sites.

    After each round, the sites measure what the new model relies on, and upload sparse tables S_i. The global table is
    Pi <- Norm((1 - beta_t) median_i S_i + beta_t Pi). A site with the table E_i gets the aligned table (1 - beta_t) E_i
    + beta_t Pi. We follow the authors' code, not the paper's text; docs/xfedalign.md lists our changes.
    """

    queries = {  # noqa: RUF012
        **Explainer.queries,
        "explaining artifact": answers.send_artifact,
        "explaining artifact to sum": answers.send_artifact_to_sum,
    }

    def __init__(
        self,
        top_k: Annotated[Count, Field(description="How many features of each class an upload keeps.")] = 128,
        clip: Annotated[Positive, Field(description="The maximum L2 norm of each class's uploaded importances.")] = 5.0,
        beta: Annotated[
            float, Field(ge=0, le=1, description="The weight of the global table in a site's aligned table.")
        ] = 0.35,
        warmup: Annotated[Steps, Field(description="The rounds over which `beta` rises.")] = 4,
        prior: Annotated[
            Rule,
            Field(
                description="How uploads are combined. `uniform` ignores them. Secure aggregation always uses the mean."
            ),
        ] = "median",
        every: Annotated[Count, Field(description="Rounds between uploads.")] = 1,
        temperature: Annotated[Positive, Field(description="The softmax temperature of the linear surrogate.")] = 3.0,
        l1: Annotated[float, Field(ge=0, le=1e9, description="The surrogate's L1 penalty.")] = 1e-4,
        steps: Annotated[Steps, Field(ge=1, description="The surrogate's training steps.")] = 100,
        batch_size: Annotated[Count, Field(description="The surrogate's batch size.")] = 64,
        lr: Annotated[
            Positive | Literal["auto"],
            Field(description="The surrogate's learning rate. `auto` follows the inputs' scale."),
        ] = "auto",
        local_steps: Annotated[
            Steps, Field(description="Local training steps at the end, to find sites that disagree; 0 skips them.")
        ] = 100,
        epsilon: Annotated[Positive | None, Field(description="The privacy budget of all a site's uploads.")] = None,
        delta: Annotated[float, Field(gt=0, lt=1, description="The delta that goes with `epsilon`.")] = 1e-5,
        noise: Annotated[
            Literal["secret", "seeded"],
            Field(description="`seeded` makes a simulation's noise repeatable. A real site's is always secret."),
        ] = "secret",
        poison_clients: PoisonClients = 0,
        poison_strength: PoisonStrength = 0.4,
        poison_class: PoisonClass = None,
        surrogate: Annotated[
            Literal["auto", "linear"],
            Field(
                description="`auto` measures columns on the model itself. `linear` uses the paper's surrogate for "
                "every feature."
            ),
        ] = "auto",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.top_k, self.clip, self.every, self.surrogate = top_k, clip, every, surrogate
        self.beta, self.warmup, self.rule = beta, warmup, prior
        self.fitting, self.local_steps = Fitting(temperature, l1, steps, batch_size, lr), local_steps
        self.epsilon, self.delta, self.is_secret = epsilon, delta, noise == "secret"
        self._poison = poison_clients, poison_strength, poison_class

    def setup(self, round: Round) -> None:
        if round.secret is not None:  # a deployment
            self.is_secret = True
            if self.epsilon and self.measure == "auto":  # the full tables would undo the noise
                self.measure = 0
        super().setup(round)
        self.check_size(round.clients_per_round, "clients_per_round")
        if self._poison[0] and (round.has_secure_sum or round.privacy_level):
            problem = "it alters single uploads, and under privacy.secure_sum or privacy.level the server has none"
            raise SettingError("strategy.poison_clients", f"{problem}. Remove one of them.")
        if round.privacy_level:
            self._ask_no_site(round)
        self.poisoning = Poisoning.of(round, self.layout, *self._poison) if self._poison[0] else None
        self.table = self.honest_table = normalise(np.zeros(self.shape))
        self.uploads = Counter[str]()
        self.rejected: dict[str, tuple[int, str]] = {}
        self.artifact_bytes = 0
        # Both are checkpointed, so a run that is resumed with more rounds keeps to its first budget.
        self.allowed, self.noise_multiplier = max((round.planned or 0) // self.every, 1), 0.0
        if self.epsilon:
            try:
                self.noise_multiplier = Accountant(self.delta, "rdp").noise_for(
                    self.epsilon, [Releases(1, self.allowed)]
                )
            except ValueError as error:
                raise SettingError("strategy.epsilon", f"{error}. Raise it.") from None
            if self.measured:
                logger.warning(
                    "strategy.epsilon covers the uploads only. The final measures, with each site's full table, are "
                    "sent without noise; strategy.measure=0 withholds them."
                )

    def _ask_no_site(self, round: Round) -> None:
        """Whatever follows from a private model and public rows alone is as private as the model."""
        require_public_rows(round, self.layout)
        if self.epsilon:
            raise SettingError("strategy.epsilon", "under privacy.level no site uploads a table. Remove it.")
        self.queries, self.measured = dict(self.base.queries), []

    def equip(self, client: Client, round: Round) -> None:
        super().equip(client, round)
        self._client = client
        if round.privacy_level and (self.personalised or client.personalised):
            raise SettingError(
                "privacy.level",
                "the sites' tables would fall outside its epsilon, and the server cannot explain models that stay at "
                "the sites. Choose a strategy.base with one model for all, or remove privacy.level.",
            )

    @property
    def sigma(self) -> float:
        return self.noise_multiplier * artifact.sensitivity(self.shape[0], self.clip)

    def follow_up(self, round: Round, cohort: Sequence[str], ask: Ask) -> None:
        super().follow_up(round, cohort, ask)
        if round.number % self.every == 0:
            self._update_prior(round, cohort, ask)

    def conclude(self, round: Round, ask: Ask) -> None:
        if not (self.uploads or round.privacy_level):  # the run ended before the first upload was due
            self._update_prior(round, Strategy.select(self, round), ask)
        super().conclude(round, ask)
        rejected = sum(count for count, _ in self.rejected.values())
        round.record(artifact_bytes=self.artifact_bytes, artifacts_rejected=rejected)
        if self.epsilon:
            round.record(artifact_epsilon=self._spent(), artifact_sigma=self.sigma)

    def gather(self, round: Round, ask: Ask) -> Findings:
        found = self._gather_at_server(round) if round.privacy_level else super().gather(round, ask)
        found.shuffled, found.is_noised = self.source()["shuffled"], bool(self.epsilon)
        return found

    def _gather_at_server(self, round: Round) -> Findings:
        client, rows, anyone = self._client, PublicRows(round, self.layout), round.clients[0]
        with client.model.evaluating():
            sums = answers.send_table_to_sum(client, self.query(round, anyone, self.source()), {}, rows)["table"]
            found = self.findings_from_sums(round, sums)
            found.table = sums["sizes"].numpy()
            columns, asked = self.check_query(found)
            reply = checking.send_check(client, self.query(round, anyone, {"columns": columns}) | asked, {}, rows)
        found.check = Check.of(columns, reply["check"])
        return found

    def _update_prior(self, round: Round, cohort: Sequence[str], ask: Ask) -> None:
        # A site's table hardly changes between rounds, so sums over changing cohorts could be solved for it.
        able = self._panel if round.has_secure_sum else cohort
        sites = [site for site in able if not self.epsilon or self.uploads[site] < self.allowed]
        self.uploads.update(sites)
        asked = self.source() | {"top_k": self.top_k, "clip": self.clip}
        asked |= {"sigma": self.sigma, "is_secret": self.is_secret}
        instructions = {site: self.query(round, site, asked) for site in sites}
        uploads = (
            self._summed_uploads(instructions, ask) if round.has_secure_sum else self._uploads(round, instructions, ask)
        )
        beta = warmed(self.beta, self.warmup, round.number)
        if self.poisoning:
            self.honest_table = next_prior(self.honest_table, list(uploads.values()), beta, self.rule)
            for site in self.poisoning.clients & uploads.keys():  # it must still fit into an artifact
                sent = artifact.pack(self.poisoning.poisoned(uploads[site]), self.top_k)
                uploads[site] = artifact.unpack(sent, self.layout.count)
        self.table = next_prior(self.table, list(uploads.values()), beta, self.rule)

    def _summed_uploads(self, instructions: dict[str, Parts], ask: Ask) -> dict[str, Array]:
        """The uploads' sum as a single upload, so that the median gives the sites' mean."""
        like = torch.zeros(self.shape, dtype=torch.float64)
        replies = ask("explaining artifact to sum", instructions, {"artifact": Part(like, "sum", weighted=False)})
        self._reject(replies.dropped)
        if not replies.clients:
            return {}
        self.artifact_bytes = replies.bytes_up // len(replies)
        return {"": replies.part("artifact").sum().numpy().clip(min=0)}

    def _uploads(self, round: Round, instructions: dict[str, Parts], ask: Ask) -> dict[str, Array]:
        replies = ask("explaining artifact", instructions, {"artifact": Part(artifact.blank(*self.shape, self.top_k))})
        if replies.clients:
            self.artifact_bytes = replies.bytes_up // len(replies)
        uploads, errors = {}, dict(replies.dropped)
        for site, received in replies.part("artifact").each().items():
            try:
                uploads[site] = artifact.unpack(received, self.layout.count)
            except ValueError as error:
                errors[site] = str(error)
                if site not in self.rejected:
                    logger.warning("Round %d: the artifact of client %s is rejected: %s.", round.number, site, error)
        self._reject(errors)
        return uploads

    def _reject(self, errors: dict[str, str]) -> None:
        for site, reason in errors.items():
            count, first = self.rejected.get(site, (0, reason))
            self.rejected[site] = count + 1, first

    def source(self) -> Parts:
        shuffled = self.layout.shuffled if self.surrogate == "auto" else []
        return {"source": "surrogate", "fitting": asdict(self.fitting), "shuffled": shuffled}

    def extra_measures(self) -> Parts:
        return {"local_steps": self.local_steps, "fitting": asdict(self.fitting)}

    def bring_together(self, round: Round, own: dict[str, Array], honest: bool) -> tuple[Array, dict[str, Array]]:
        prior, beta = self.honest_table if honest else self.table, warmed(self.beta, self.warmup, round.number)
        return prior, {site: mix(table, prior, beta) for site, table in own.items()}

    def report(self, round: Round) -> Sequence[Exhibit]:
        uploads = [] if round.privacy_level else [Note(" ".join(self._privacy())), *self._rejections()]
        return [*super().report(round), *uploads]

    def coverage(self, round: Round) -> Iterator[str]:
        if not round.privacy_level:
            yield from super().coverage(round)
            return
        rows = (
            "the rows of data.server, which epsilon does not protect"
            if round.data
            else "made-up rows, which have only each column's mean and standard deviation, or its categories"
        )
        yield f"Under privacy.level no site was asked, so the table costs no epsilon. The server made it from {rows}."

    def _spent(self) -> float:
        """The epsilon of the site with the most uploads. The server knows who took part, so sampling is no help."""
        releases = [Releases(1, count) for count in self.uploads.values()]
        return Accountant(self.delta, "rdp").epsilon(releases, self.noise_multiplier)

    def _privacy(self) -> Iterator[str]:
        yield f"An upload is {self.artifact_bytes:,} bytes."
        if not self.epsilon:
            yield "It carries no noise, so nothing here has a privacy guarantee; strategy.epsilon adds one."
            return
        yield (
            f"Each has Gaussian noise of standard deviation {self.sigma:.3g}, on rows of length at most {self.clip:g}. "
            f"That gives epsilon {self._spent():.3g} at delta {self.delta:g} over a site's "
            f"{max(self.uploads.values(), default=0):,} uploads, of {self.allowed:,} allowed. It covers what the "
            "uploads, and so the global table, add about all of one site's rows, given the model. It does not cover "
            "the model's weights, the column statistics, or the evaluation, which are sent without noise."
        )
        if self.measured:
            yield (
                "Nor does it cover the sites' own and aligned tables, their words and their measures, which were "
                "sent without noise; strategy.measure=0 withholds them."
            )
        if not self.is_secret:
            yield "The noise follows from the seed, so it protects nothing from anyone who knows that."
        if self.sigma > self.clip * np.sqrt(len(self.uploads) / min(self.top_k, self.layout.count)):
            yield "The noise is too large for this few sites: expect the global table to be mostly noise."

    def _rejections(self) -> Iterator[Table]:
        if self.rejected:
            counts, reasons = zip(*self.rejected.values(), strict=True)
            columns = {"site": self.rejected.keys(), "uploads": counts, "first reason": reasons}
            yield Table("Rejected artifacts", columns, "The prior was made without them. Their training still counted.")
