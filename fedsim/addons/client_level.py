"""Client-level differential privacy: DP-FedAvg of McMahan et al. 2018 (arXiv:1710.06963), with equal weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedsim.addons.addon import declared_weights, parameters_in, read_singly
from fedsim.addons.budget import Accounted, Mechanism
from fedsim.base.strategy import Strategy
from fedsim.errors import RunError
from fedsim.exchange.messages import Exchange, Part
from fedsim.exchange.queries import Ask
from fedsim.exchange.round import Round
from fedsim.exchange.tally import Tally
from fedsim.exchange.updates import Updates
from fedsim.parts import WEIGHTS, Weights, as_change, as_vector, from_vector, map_tensors, tensors_of
from fedsim.privacy.accounting import Releases
from fedsim.privacy.clipping import clip_rows
from fedsim.runtimes.sites import Dispatch

_EVERYONE = ""


class ClientLevel(Accounted):
    """mean = (sum of clipped updates + N(0, (noise * clip)^2)) / cohort, where `cohort` is the expected size."""

    def __init__(self, base: Strategy, mechanism: Mechanism, cohort: int, clients: int, sites_clip: bool) -> None:
        super().__init__(base, mechanism)
        self._cohort, self._rate, self._sites_clip = cohort, cohort / clients, sites_clip
        self._waiting: set[str] = set()
        self._clipped: set[str] = set()
        self._is_pending = False

    def spent(self) -> float:
        return self.mechanism.epsilon([Releases(self._rate, self._ledger.rounds[_EVERYONE])])

    def select(self, round: Round) -> Sequence[str]:
        self._require_noised()
        is_drawn = (
            self.mechanism.source("private cohort", _EVERYONE, round.number).random(len(round.clients)) < self._rate
        )
        cohort = [round.clients[place] for place in np.flatnonzero(is_drawn).tolist()] if self._can_go_on() else []
        self._waiting, self._clipped, self._is_pending = set(cohort), set(), True
        return cohort

    def expects(self, round: Round) -> dict[str, Part]:
        expected = super().expects(round)
        if expected.keys() != {WEIGHTS} or expected[WEIGHTS].read != "sum":
            raise RunError(f"client-level privacy covers only a sum of {WEIGHTS!r}, and the strategy now reads more.")
        return {WEIGHTS: replace(expected[WEIGHTS], weighted=False)}

    def carry(self, exchange: Exchange, dispatch: Dispatch) -> Iterator[Tally]:
        if not exchange.instructions.keys() <= self._waiting:
            raise RunError(f"round {exchange.round.number}: a client was asked twice, or without being drawn.")
        self._waiting -= exchange.instructions.keys()
        like = parameters_in(declared_weights(exchange), exchange.round.buffers)
        for tally in dispatch(
            exchange if self._sites_clip else replace(exchange, expected=read_singly(exchange.expected))
        ):
            if updates := tally.each.pop(WEIGHTS, None):
                rows = torch.stack([as_vector({name: update[name] for name in like}) for update in updates.values()])
                tally.sums[WEIGHTS] = from_vector(clip_rows(rows, self.mechanism.clip).sum(dim=0), like)
            self._clipped |= tally.examples.keys()
            yield tally

    def aggregate(self, updates: Updates) -> Weights | None:
        round, mechanism = updates.round, self.mechanism
        if not self._is_pending or not set(updates.clients) <= self._clipped:
            raise RunError("an update has come past the sampling and clipping that privacy.level needs.")
        self._is_pending, change = False, None
        if self._can_go_on():  # a replayed round may have taken the last of it
            self._ledger.charge([_EVERYONE])
            whole = tensors_of(self.expects(round)[WEIGHTS].like) or {}
            like = parameters_in(whole, round.buffers)
            source = mechanism.source("private noise", _EVERYONE, round.number)
            draws = source.standard_normal(sum(map(torch.numel, like.values())))
            total = torch.from_numpy(draws) * (mechanism.noise * mechanism.clip)
            if len(updates):
                total += as_vector(parameters_in(updates.part(WEIGHTS).sum(), round.buffers))
            mean = as_change(map_tensors(torch.zeros_like, whole) | from_vector(total / self._cohort, like), whole)
            # With only the noised mean to read, no strategy can put anything else of the replies into the model.
            noised = updates.with_mean(mean, self._cohort).withholding("privacy.level", "clients", "examples", "losses")
            change = super().aggregate(noised)
        round.record(epsilon=self.spent())
        if not self._can_go_on():
            round.stop()
        return change

    def conclude(self, round: Round, ask: Ask) -> None:
        self._require_noised()
        super().conclude(round, ask)

    def facts(self) -> dict[str, str]:
        mechanism = self.mechanism
        return {
            "privacy": f"each client, at rate {self._rate:.4g}, clip {mechanism.clip:g} and noise {mechanism.noise:g}"
        }

    def _promise(self, round: Round) -> Iterator[str]:
        mechanism = self.mechanism
        yield (
            f"Privacy: the global models of all rounds together have client-level differential privacy, with "
            f"{self._figures(self.spent())}, against adding or removing one client's whole contribution. In each of "
            f"{self._ledger.rounds[_EVERYONE]:,} noised rounds a client took part with the chance {self._rate:.4g}, "
            f"its update was clipped to {mechanism.clip:g}, and the sum got noise of {mechanism.noise:g} times that."
        )
        seen = "the exact sum, which the sites clip" if self._sites_clip else "each client's exact update"
        hidden = ", and to keep secret who took part" * (self._rate < 1)
        yield (
            f"It trusts the server, which sees {seen}, to add the noise{hidden}. It does not cover what stays at a "
            "client, such as a personal model. The number of clients is taken to be public."
        )

    def _can_go_on(self) -> bool:
        return self.mechanism.affords(Releases(self._rate, self._ledger.rounds[_EVERYONE] + 1))

    def _require_noised(self) -> None:
        """A round that left the model as it was would show that its cohort was empty."""
        if self._is_pending:
            raise RunError("the last round ended without the noise that privacy.level needs.")
