"""The client `ps-ppo`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim import (
    WEIGHTS,
    AsWritten,
    Chart,
    ClientData,
    Exhibit,
    Function,
    Note,
    Parts,
    Reply,
    Round,
    Rows,
    SettingError,
    Weights,
    Written,
    optimizing,
)
from fedsim.clients.language.causal import mask_of
from fedsim.clients.language.prompts import PROMPT
from fedsim.clients.language.ps_ppo import cutoffs
from fedsim.clients.language.ps_ppo.costs import Cost, Totals, costing, now
from fedsim.clients.language.ps_ppo.objective import prefix_loss
from fedsim.clients.language.ps_ppo.trace import Trace
from fedsim.clients.language.rewards import Rollouts, Sampler, reward_metrics
from fedsim.clients.language.tuning import TuningClient, logger
from fedsim.toolkit.options import Count, Share
from fedsim.toolkit.tensors import map_tensors, own
from fedsim.toolkit.training import NO_ROW, plan_batches

Budget = Annotated[float, Field(ge=1)]
_TOTALS = "totals"


class Group(NamedTuple):
    rollouts: Rollouts
    law: cutoffs.Law
    cutoffs: list[int]
    seconds: float = 0.0
    """The time that it took to compute the law."""


class PsPpoClient(TuningClient):
    """Trains a language model on a reward, from sampled prefixes (PS-PPO, Hwang and Kim 2026, arXiv:2606.29758).

    Each row is a prompt, and the client's weight in the average is its number of prompts.
    """

    as_written = AsWritten(columns=(PROMPT,))

    def __init__(
        self,
        reward: Annotated[
            Function, Field(description="A function that takes `completions`, and returns a number for each.")
        ],
        rollouts: Annotated[int, Field(ge=2, le=1024, description="Completions of each prompt.")] = 8,
        new_tokens: Annotated[Count, Field(description="The most tokens in a completion.")] = 256,
        budget: Annotated[Budget, Field(description="The mean number of tokens per completion to train on.")] = 128,
        budgets: Annotated[
            dict[str, Budget] | None, Field(description="Other budgets for some clients, by the client's name.")
        ] = None,
        law: Annotated[
            Literal["optimal", "exponential", "fixed", "full"],
            Field(description="How cutoffs are drawn. `fixed` is biased, and `full` cuts nothing."),
        ] = "optimal",
        floor: Annotated[
            Share, Field(gt=0, description="The lowest probability with which `optimal` keeps a position.")
        ] = 0.02,
        clip: Annotated[PositiveFloat, Field(description="PPO's limit on the change in a token's probability.")] = 0.1,
        refresh: Annotated[Count, Field(description="How many steps' completions are generated together.")] = 1,
        temperature: Annotated[PositiveFloat, Field(description="The sampling temperature.")] = 1.0,
        may_end: Annotated[
            bool, Field(description="`false` bans the end token, so all completions have full length.")
        ] = True,
        chat: Annotated[bool, Field(description="Put plain text in the chat template, as messages are.")] = False,
        samples: Annotated[Count, Field(description="Completions of the test prompts in an evaluation.")] = 256,
        sample_tokens: Annotated[
            Count | None, Field(description="The most tokens in those completions. Default: `new_tokens`.")
        ] = None,
        measure_saving: Annotated[
            bool, Field(description="Also time a full-length gradient on each round's first prompt, for comparison.")
        ] = True,
    ) -> None:
        self.reward, self.rollouts, self.new_tokens, self.chat = reward, rollouts, new_tokens, chat
        self.budget, self.budgets, self.law, self.floor = budget, budgets or {}, law, floor
        self.clip, self.refresh, self.temperature, self.may_end = clip, refresh, temperature, may_end
        self.samples, self.sample_tokens = samples, sample_tokens or new_tokens
        self.measure_saving = measure_saving and law != "full"
        least = cutoffs.least_budget(new_tokens, floor)
        for key, value in {"budget": budget, **{f"budgets.{k}": v for k, v in self.budgets.items()}}.items():
            if law == "optimal" and value < least:
                raise SettingError(
                    f"client.{key}",
                    f"it is {value:g}, but client.floor alone keeps {least:g} of {new_tokens} tokens. "
                    "Raise it, or lower the floor.",
                )

    def setup(self) -> None:
        super().setup()
        self._sampler = Sampler(self.adapted, self.reward, self.new_tokens, self.chat, self.temperature, self.may_end)
        self._tester = replace(self._sampler, new_tokens=self.sample_tokens)

    def check(self, rows: Rows) -> None:
        longer = self._tester if self.sample_tokens > self.new_tokens else self._sampler
        self.note_cut(longer.check(rows.cells), rows)

    def work(self, instruction: Parts, state: Parts, data: ClientData) -> Reply:
        """Train for a round. The reported loss is minus the mean reward, since the objective stays near zero."""
        weights, totals = map_tensors(own, self.begin(instruction, state)), Totals()
        plan, budget = plan_batches(np.arange(len(data.train)), data, self.train), self.budgets.get(data.client)
        writing, cutting = data.rng("rollouts"), data.rng("cutoffs")
        with optimizing(weights, self.train, state, self.train.lr_in(data.round)) as optimizer:
            for first in range(0, len(plan), self.refresh):
                steps = plan[first : first + self.refresh]
                cells = data.train.cells.take(steps[steps != NO_ROW])
                groups = iter(self._groups(weights, cells, budget or self.budget, writing, cutting, totals))
                for prompts in (steps != NO_ROW).sum(axis=1).tolist():
                    optimizer.zero_grad()
                    for group in filter(None, islice(groups, prompts)):
                        self._learn(weights, group, prompts, totals)
                    started = now()
                    optimizer.step()  # it passes over weights with no gradient, so a batch of ties changes nothing
                    totals.update_seconds += now() - started
        state[_TOTALS] = totals.added_to(state.get(_TOTALS, {}))
        return Reply({WEIGHTS: map_tensors(Tensor.detach, weights)}, len(data.train), -totals.reward / totals.prompts)

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        return reward_metrics(self._tester.sample_held_out(weights, rows.cells, self.samples))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        totals = Totals(**state.get(_TOTALS, {}))
        return totals.metrics() if data.floor.admits(totals.groups or totals.prompts, "the cost of its updates") else {}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        totals = Totals(**state.get(_TOTALS, {}))
        if not totals.groups:
            return [Note("In every group all the rewards were equal, so nothing was learnt.")] if state else []
        is_reached = totals.reached > 0
        law = totals.laws[is_reached] / totals.reached[is_reached]
        columns = {"position": range(1, len(law) + 1), "chance to be kept": law}
        chart = Chart("Which tokens trained", columns, "The mean over the groups that reached each position.")
        saving = "An update took {time_share:.0%} of the time and {memory_share:.0%} of the activations of a full one."
        return [Note(saving.format(**totals.metrics())), chart] if totals.full_seconds else [chart]

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        if strangers := sorted(self.budgets.keys() - set(round.clients)):
            logger.warning("client.budgets names %r, which is no client, so it had no effect.", strangers[0])
        return ()

    def _groups(
        self,
        weights: Weights,
        cells: Written,
        budget: float,
        writing: np.random.Generator,
        cutting: np.random.Generator,
        totals: Totals,
    ) -> list[Group | None]:
        """Each prompt's completions and cutoffs, or None if its rewards are all equal and so teach nothing."""
        started, trace = now(), Trace(len(cells) * self.rollouts, self.new_tokens)
        written = self._sampler.sample(weights, cells, self.rollouts, writing, trace if self.law == "optimal" else None)
        totals.writing_seconds += now() - started - trace.seconds
        totals.prompts += len(cells)
        totals.reward += float(written.rewards.sum()) / self.rollouts
        is_success = written.rewards == 1
        if not set(written.rewards.tolist()) <= {0, 1}:
            is_success = torch.from_numpy(cutting.random(len(is_success))) < written.rewards.sigmoid()
        groups: list[Group | None] = []
        for start in range(0, len(is_success), self.rollouts):
            started, part = now(), slice(start, start + self.rollouts)
            rollouts = Rollouts(*(column[part] for column in written))  # type: ignore[arg-type]
            totals.update_seconds += trace.seconds / len(cells)
            if rollouts.rewards.min() == rollouts.rewards.max():
                groups.append(None)
                continue
            length = max(map(len, rollouts.ids))
            if self.law == "optimal":
                law = cutoffs.keep_probabilities(trace.importance(part, is_success[part]).numpy(), budget, self.floor)
            elif self.law == "exponential":
                law = cutoffs.exponential_law(length, budget)
            else:
                law = cutoffs.fixed_prefix(length, budget if self.law == "fixed" else length)
            drawn, seconds = cutoffs.draw_cutoffs(law, self.rollouts, cutting), now() - started
            totals.update_seconds += seconds
            groups.append(Group(rollouts, law, drawn, seconds + trace.seconds / len(cells)))
        return groups

    def _learn(self, weights: Weights, group: Group, prompts: int, totals: Totals) -> None:
        lengths, cost = [len(ids) for ids in group.rollouts.ids], self._backward(weights, group, prompts)
        unreached = 0, self.new_tokens - len(group.law)
        totals.groups += 1
        totals.tokens += sum(lengths)
        totals.kept_tokens += sum(map(min, lengths, group.cutoffs))
        totals.update_seconds += cost.seconds
        totals.bytes += cost.bytes
        totals.laws += np.pad(group.law, unreached)
        totals.reached += np.pad(np.ones_like(group.law), unreached)
        if self.measure_saving and totals.groups == 1:
            spare = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
            full = self._backward(spare, Group(group.rollouts, np.ones_like(group.law), lengths), prompts)
            totals.cut_seconds, totals.cut_bytes = cost.seconds + group.seconds, cost.bytes
            totals.full_seconds, totals.full_bytes = full.seconds, full.bytes

    def _backward(self, weights: Mapping[str, Tensor], group: Group, prompts: int) -> Cost:
        """The model sees each prompt and its prefix, and nothing after the cutoff."""
        rollouts, causal = group.rollouts, self.adapted.under(weights)
        prefixes = [ids[:cutoff] for ids, cutoff in zip(rollouts.ids, group.cutoffs, strict=True)]
        with costing([*causal.network.parameters(), *weights.values()]) as cost, torch.enable_grad():
            new = causal.log_probs(rollouts.prompts, prefixes, self.temperature, self._sampler.banned)
            old = new.detach()
            if self.refresh > 1:
                written = [new.new_tensor(each.log_probs) for each in rollouts.completions]
                old = pad_sequence(written, batch_first=True)[:, : new.shape[1]]
            (prefix_loss(new, old, mask_of(prefixes), rollouts.rewards, group.law, self.clip) / prompts).backward()
        return cost
