"""FLoRA: Wang et al. 2024 (arXiv:2409.05976), after its authors' code."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field

from fedsim import WEIGHTS, Part, Parts, Round, SettingError, Updates, Weights
from fedsim.clients.adapters import adapters_of
from fedsim.clients.flora import RANKS, STACK, WHOLE, last_ranks, merged_in, products
from fedsim.strategies.lora.ranks import Ranked, Ranks
from fedsim.toolkit.options import Depending
from fedsim.toolkit.pretrained import MERGED, A, B
from fedsim.toolkit.randomness import stream


class FLoRA(Ranked):
    """FLoRA (Wang et al. 2024): the clients' LoRA adapters are stacked and merged into the model in every round.

    Client k trains a fresh adapter of its own rank, at the model's scale. With p_k = n_k / n, the server stacks them:

        A = [p_1 A_1; ...; p_K A_K],  B = [B_1, ..., B_K],  W <- W + B A = W + sum_k p_k B_k A_k.

    Every client receives the stack, and merges it too. The merged sum is kept apart from the backbone, which does not
    change. Three choices are ours: the server draws the fresh adapters; a client that has missed rounds gets their
    stacks, or their sum if that is smaller; and a classifier's head is averaged.
    """

    client = "merging-adapter"
    has_server_step = True  # another step at the server would leave it with other weights than the clients merge

    def __init__(
        self,
        ranks: Annotated[
            Ranks | None,
            Field(
                description="A list, whose highest rank goes to the fastest clients, or a rank for each client by "
                "name. Default: the model's rank."
            ),
        ] = None,
    ) -> None:
        self.ranks = ranks

    def defaults(self) -> dict[str, Any]:
        return {"model.lora.merged": Depending(_for_lora)}

    def setup(self, round: Round) -> None:
        adapters = adapters_of(round.model)
        if not merged_in(round.weights):
            raise SettingError("model.lora.merged", "this method merges adapters into the model. Set it to true.")
        self.deal_ranks(self.ranks or [adapters.rank], round, _travelling(round.weights))
        sides = [(matrix.inputs, matrix.outputs) for matrix in adapters.matrices]
        self._most_ranks = sum(m * n for m, n in sides) // sum(m + n for m, n in sides)  # more outweigh their product
        self.recent = last_ranks(round.weights, 0)  # the end of all the rounds' stacks
        self.stacked_ranks = 0
        self.merged_by: dict[str, int] = {}  # how many of those each client has merged

    def instruct(self, round: Round, client: str) -> Parts:
        start = super().instruct(round, client)[WEIGHTS]
        sent = {WEIGHTS: start | _fresh(start, round, client), RANKS: self.stacked_ranks}
        missing = self.stacked_ranks - self.merged_by.get(client, 0)
        if missing > self._most_ranks:
            return sent | {WHOLE: merged_in(round.weights)}
        return sent | {STACK: last_ranks(self.recent, missing)} if missing else sent

    def expects(self, round: Round) -> dict[str, Part]:
        return {WEIGHTS: Part(_travelling(round.weights))}

    def aggregate(self, updates: Updates) -> Weights:
        trained, stack = self.trained(updates), {}
        ranks = [int(self.size_of[client]) for client in updates.clients]
        shares = [examples / sum(updates.examples) for examples in updates.examples]
        for name, each in trained.items():
            if name.endswith(A):
                stack[name] = torch.cat([p * a[:r] for a, r, p in zip(each, ranks, shares, strict=True)])
            elif name.endswith(B):
                stack[name] = torch.cat([b[:, :r] for b, r in zip(each, ranks, strict=True)], dim=1)
        self.merged_by |= dict.fromkeys(updates.clients, self.stacked_ranks)
        self.stacked_ranks += sum(ranks)
        longer = {name: torch.cat([self.recent[name], new], dim=int(name.endswith(B))) for name, new in stack.items()}
        self.recent = last_ranks(longer, self._most_ranks)
        head = {name: change for name, change in updates.mean().items() if name not in stack}
        return products(stack) | head


def _fresh(start: Weights, round: Round, client: str) -> Weights:
    """Each A as LoRA starts it, uniform within 1 / sqrt(inputs). The model's own B never leaves zero."""
    rng = stream(round.seed, "fresh adapter", client, round.number)
    return {
        name: torch.from_numpy(rng.uniform(-1, 1, start[name].shape) / start[name].shape[1] ** 0.5).to(start[name])
        for name in sorted(start)
        if name.endswith(A)
    }


def _travelling(weights: Weights) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not name.endswith(MERGED)}


def _for_lora(stated: Mapping[str, Any]) -> bool | None:
    """Default to merging only for a LoRA model, so that no other model is refused for an option nobody wrote."""
    return (stated.get("model.name") == "pretrained" and stated.get("model.tune") in (None, "lora")) or None
