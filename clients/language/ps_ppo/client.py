"""The client `ps-ppo`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.clients.language.causal import mask_of
from fedsim.clients.language.prompts import PROMPT
from fedsim.clients.language.ps_ppo import cutoffs
from fedsim.clients.language.ps_ppo.costs import Cost, costing, now
from fedsim.clients.language.ps_ppo.objective import prefix_loss
from fedsim.clients.language.ps_ppo.trace import Trace
from fedsim.clients.language.rewards import Rollouts, Sampler, reward_figures
from fedsim.clients.language.tuning import TuningClient, logger
from fedsim.data.rows import ClientData, Rows
from fedsim.data.written import AsWritten
from fedsim.errors import SettingError
from fedsim.exchange.messages import Reply
from fedsim.exchange.round import Round
from fedsim.exhibits import Chart, Exhibit, Note
from fedsim.parts import WEIGHTS, Parts, Weights, map_tensors, own
from fedsim.scenario.options import Function
from fedsim.scenario.schema import Count, Share
from fedsim.training.optimizing import optimizing
from fedsim.training.plain import batches

Budget = Annotated[float, Field(ge=1)]
_TOTALS, _LAWS = "totals", "laws"


class Group(NamedTuple):
    rollouts: Rollouts
    law: cutoffs.Law
    cutoffs: list[int]


class PsPpoClient(TuningClient):
    """PS-PPO (Hwang and Kim 2026, arXiv:2606.29758). A row is a prompt, and a reply counts by its prompts."""

    reads = AsWritten(columns=(PROMPT,))

    def __init__(
        self,
        reward: Annotated[Function, Field(description="It takes `completions`, and gives a number for each.")],
        rollouts: Annotated[int, Field(ge=2, le=1024, description="Completions of each prompt.")] = 8,
        new_tokens: Annotated[Count, Field(description="The most tokens in a completion.")] = 256,
        budget: Annotated[Budget, Field(description="Tokens of a completion that train, on average.")] = 128,
        budgets: Annotated[dict[str, Budget] | None, Field(description="By name, clients with another budget.")] = None,
        law: Annotated[
            Literal["optimal", "exponential", "fixed", "full"],
            Field(description="How cutoffs are drawn. `fixed` is biased, and `full` cuts nothing."),
        ] = "optimal",
        floor: Annotated[Share, Field(gt=0, description="The least chance that `optimal` gives a position.")] = 0.02,
        clip: Annotated[PositiveFloat, Field(description="PPO's limit on the change in a token's probability.")] = 0.1,
        refresh: Annotated[Count, Field(description="Steps for which the old policy writes, within a round.")] = 1,
        temperature: Annotated[PositiveFloat, Field(description="Of the sampling.")] = 1.0,
        may_end: Annotated[bool, Field(description="`false` bans the end token, so all completions are full.")] = True,
        chat: Annotated[bool, Field(description="Put plain text in the chat template, as messages are.")] = False,
        samples: Annotated[Count, Field(description="Completions of the test prompts in an evaluation.")] = 256,
        sample_tokens: Annotated[Count | None, Field(description="Their length. Default: `new_tokens`.")] = None,
        measure_saving: Annotated[
            bool, Field(description="Also time a full-length gradient, unused, for the first group of each round.")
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
        """Its loss is minus the mean reward, since the objective itself stays near zero."""
        weights, totals = map_tensors(own, self.begin(instruction, state)), Counter[str]()
        writing, cutting = data.rng("rollouts"), data.rng("cutoffs")
        with optimizing(weights, self.train, state, self.train.lr_in(data.round)) as optimizer:
            for number, batch in enumerate(batches(data, self.train)):
                if number % self.refresh == 0:
                    old = weights if self.refresh == 1 else map_tensors(own, weights)
                groups = self._groups(old, batch, self.budgets.get(data.client, self.budget), writing, cutting, totals)
                optimizer.zero_grad()
                for group in groups:
                    self._learn(weights, group, len(batch), state, totals)
                started = now()
                optimizer.step()  # which passes over weights with no gradient, so a batch of ties changes nothing
                totals.update({"update_seconds": now() - started})  # type: ignore[arg-type]
        state[_TOTALS] = dict(totals + Counter(state.get(_TOTALS)))
        return Reply(
            {WEIGHTS: map_tensors(Tensor.detach, weights)}, len(data.train), -totals["reward"] / totals["prompts"]
        )

    def figures(self, weights: Weights, rows: Rows) -> dict[str, float]:
        return reward_figures(self._tester.sample_held_out(weights, rows.cells, self.samples))

    def measure(self, instruction: Parts, state: Parts, data: ClientData) -> dict[str, float]:
        totals = Counter[str](state.get(_TOTALS))
        shares = {
            "token_share": ("kept tokens", "tokens", 1),
            "time_share": ("cut seconds", "full seconds", 1),
            "memory_share": ("cut bytes", "full bytes", 1),
            "activation_mb": ("bytes", "groups", 1e-6),
            "used_groups": ("groups", "prompts", 1),
        }
        figures = {name: unit * totals[a] / totals[b] for name, (a, b, unit) in shares.items() if totals[b]}
        return figures | {name: totals[name] for name in ("update_seconds", "writing_seconds")}

    def exhibits(self, instruction: Parts, state: Parts, data: ClientData) -> Sequence[Exhibit]:
        if _LAWS not in state:
            return [Note("In every group all the rewards were equal, so nothing was learnt.")] if state else []
        sums, counts = state[_LAWS][:, state[_LAWS][1] > 0]
        columns = {"position": range(1, len(sums) + 1), "chance to be kept": sums / counts}
        return [Chart("Which tokens trained", columns, "The mean over the groups that reached each position.")]

    def exhibits_of_all(self, round: Round) -> Sequence[Exhibit]:
        if strangers := sorted(self.budgets.keys() - set(round.clients)):
            logger.warning("client.budgets names %r, which is no client, so it had no effect.", strangers[0])
        return ()

    def _groups(
        self,
        old: Weights,
        batch: Rows,
        budget: float,
        writing: np.random.Generator,
        cutting: np.random.Generator,
        totals: Any,
    ) -> list[Group]:
        """Those whose rewards differ."""
        started, trace, groups = now(), Trace(len(batch) * self.rollouts, self.new_tokens), []
        written = self._sampler.sample(
            old, batch.cells, self.rollouts, writing, trace if self.law == "optimal" else None
        )
        halfway, is_binary = now(), set(written.rewards.tolist()) <= {0, 1}
        for start in range(0, len(written.rewards), self.rollouts):
            part = slice(start, start + self.rollouts)
            rollouts = Rollouts(*(column[part] for column in written))  # type: ignore[arg-type]
            if (rewards := rollouts.rewards).min() == rewards.max():
                continue
            length = max(map(len, rollouts.ids))
            if self.law == "optimal":
                is_success = (
                    rewards == 1 if is_binary else torch.from_numpy(cutting.random(len(rewards))) < rewards.sigmoid()
                )
                law = cutoffs.keep_probabilities(trace.importance(part, is_success).numpy(), budget, self.floor)
            elif self.law == "exponential":
                law = cutoffs.exponential_law(length, budget)
            else:
                law = cutoffs.fixed_prefix(length, budget if self.law == "fixed" else length)
            groups.append(Group(rollouts, law, cutoffs.draw_cutoffs(law, self.rollouts, cutting)))
        choosing = now() - halfway + trace.seconds
        totals.update(writing_seconds=halfway - started - trace.seconds, update_seconds=choosing, prompts=len(batch))
        totals.update(reward=float(written.rewards.sum()) / self.rollouts)
        totals["choosing a group"] = choosing / len(batch)
        return groups

    def _learn(self, weights: Weights, group: Group, prompts: int, state: Parts, totals: Any) -> None:
        lengths = [len(ids) for ids in group.rollouts.ids]
        cost = self._backward(weights, group, prompts)
        totals.update({"tokens": sum(lengths), "kept tokens": sum(map(min, lengths, group.cutoffs)), "groups": 1})
        totals.update(update_seconds=cost.seconds, bytes=cost.bytes)
        laws = state.setdefault(_LAWS, torch.zeros(2, self.new_tokens, dtype=torch.float64))
        laws[:, : len(group.law)] += torch.from_numpy(np.stack([group.law, np.ones_like(group.law)]))
        if self.measure_saving and totals["groups"] == 1:
            spare = {name: tensor.detach().requires_grad_() for name, tensor in weights.items()}
            full = self._backward(spare, Group(group.rollouts, np.ones_like(group.law), lengths), prompts)
            totals.update({"cut seconds": cost.seconds + totals["choosing a group"], "cut bytes": cost.bytes})
            totals.update({"full seconds": full.seconds, "full bytes": full.bytes})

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
