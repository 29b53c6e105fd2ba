"""FedTreeLoRA: Bian et al. 2026 (arXiv:2603.13282). docs/fedtreelora.md says what is the paper's and what is ours."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from fedsim import Answer, Cell, Exhibit, Parts, Round, SettingError, Weights
from fedsim.strategies.lora import showing, tree
from fedsim.strategies.lora.gradients import GRADIENTS, Gradients, ask_for_gradients, fold_gradients
from fedsim.strategies.lora.uploads import instruction
from fedsim.strategies.lora.warmup import EqualSteps, Joins, WarmUp, WarmUpStrategy
from fedsim.toolkit.pretrained import A, B, as_frozen


class FedTreeLoRA(WarmUpStrategy):
    """FedTreeLoRA (Bian et al. 2026): clients share LoRA adapters widely in early blocks and narrowly in late ones.

    The groups of every block are cuts of one tree of the clients. In each block, a client trains its group's mean
    adapter, mixed with the frozen mean of all other clients' adapters: h = W0 x + s (lam B_cluster A_cluster x + (1 -
    lam) B_external A_external x).
    """

    earlier_defaults: ClassVar[Mapping[str, Any]] = {"distance": "centred"}
    outputs = ("sharing.csv", "splits.csv")
    queries: Mapping[str, Answer] = {GRADIENTS: fold_gradients}

    def __init__(
        self,
        warmup: WarmUp = 5,
        tau: Annotated[
            NonNegativeFloat, Field(description="The silhouette score that a first split must exceed.")
        ] = 0.05,
        window: Annotated[
            PositiveInt, Field(description="K: a block has at most K - 1 more groups than the block before.")
        ] = 4,
        distance: Annotated[
            tree.Distance,
            Field(
                description="How clients are compared: by their gradients, or by their B matrices. The paper uses "
                "`frobenius`."
            ),
        ] = "gradient",
        lam: Annotated[float, Field(gt=0, le=1, description="The initial weight of the group's adapter.")] = 0.8,
        lam_lr: Annotated[NonNegativeFloat, Field(description="The learning rate of that weight's logit.")] = 0.05,
        gate: Annotated[
            float | None, Field(description="Make no split if `likeness` reaches this value, such as 0.65.")
        ] = None,
        fixed_c: Annotated[PositiveInt | None, Field(description="Ablation: this many groups in every block.")] = None,
        independent: Annotated[bool, Field(description="Ablation: cluster each block without the tree.")] = False,
        cluster_only: Annotated[bool, Field(description="Ablation: no external expert.")] = False,
        equal_steps: EqualSteps = True,
        joins: Joins = None,
        alpha: Annotated[
            float, Field(ge=0.001, le=1, description="The significance level for splitting clients; 1 skips the test.")
        ] = 0.05,
    ) -> None:
        super().__init__(warmup, equal_steps, joins or {})
        if fixed_c and independent:
            raise SettingError(
                "strategy.fixed_c", "it cuts the shared tree, which `independent` does not use. Keep one."
            )
        self.tau, self.window, self.distance, self.gate, self.alpha = tau, window, distance, gate, alpha
        self.lam, self.lam_lr = lam, lam_lr
        self.fixed_c, self.independent, self.cluster_only = fixed_c, independent, cluster_only or lam == 1

    def setup(self, round: Round) -> None:
        if (self.fixed_c or 0) > len(round.clients):
            raise SettingError("strategy.fixed_c", f"there are only {len(round.clients)} clients. Lower it.")
        self.merges: list[list[float]] = []
        self.halves: tree.Partition = []
        self.partitions: list[tree.Partition] = []
        self.scores: list[dict[int, float]] = []
        self.likeness: float | None = None
        self.p_value: float | None = None
        self.gradients: dict[str, Tensor] = {}
        self.unmeasured: list[str] = []
        """The members that were asked for gradients and gave none."""
        super().setup(round)

    def form_groups(self, round: Round) -> None:
        gradients, count = self._gradients_with(round, self.members), len(self.members)
        layers = self._by_block(tree.distances, gradients)
        self.merges = tree.build_tree(np.mean(layers, axis=0))
        self.halves = tree.cut_tree(self.merges, min(2, count))
        self.likeness = tree.likeness(self.features(), self.halves)
        if self.fixed_c:
            cuts = [tree.Cut(tree.cut_tree(self.merges, min(self.fixed_c, count)), {})] * len(layers)
        else:
            most = self._prune(round, gradients) if self.alpha < 1 else count
            if self.independent and most > 1:
                cuts = tree.independent_cuts(layers, self.tau, self.window)
            else:
                cuts = tree.nested_cuts(self.merges, layers, self.tau, self.window, most)
        self.partitions = [[0] * count if self.is_gated() else list(cut.groups) for cut in cuts]
        self.scores = [cut.scores for cut in cuts]
        found = {"groups": max(self.finest()) + 1, "likeness": self.likeness, "alike_p_value": self.p_value}
        round.record(**{name: value for name, value in found.items() if value is not None})

    def _gradients_with(self, round: Round, arrivals: Sequence[str]) -> Gradients:
        """Ask the new members for their gradients, and return every member's. The paper's method asks for none."""
        if round.number and (self.distance == "gradient" or (self.alpha < 1 and not self.fixed_c)):
            self.gradients |= ask_for_gradients(round, arrivals, self._matrices)
            self.unmeasured += [client for client in arrivals if client not in self.gradients]
        gradients = Gradients([self.gradients.get(client) for client in self.members], len(self._blocks))
        if len(self.members) == len(round.clients):  # nobody is left to place
            self.gradients = {}
        return gradients

    def _by_block(
        self, measure: Callable[[tree.Matrix, tree.Distance], tree.Matrix], gradients: Gradients
    ) -> list[tree.Matrix]:
        features = gradients.means() if self.distance == "gradient" else self.features()
        return [measure(rows, self.distance) for rows in features]

    def _prune(self, round: Round, gradients: Gradients) -> int:
        """Ours: joins the clients that a test cannot tell apart, and gives the number of groups that remain."""

        @cache  # the root's is both reported and used
        def p_value(members: frozenset[int]) -> float:
            return gradients.p_value(list(members), round.rng("alike"))

        self.p_value = p_value(frozenset(range(len(self.members))))
        self.merges, groups = tree.pruned(self.merges, lambda members: p_value(frozenset(members)) <= self.alpha)
        return groups

    def is_gated(self) -> bool:
        return self.gate is not None and self.likeness is not None and self.likeness >= self.gate

    def place(self, round: Round) -> None:
        """Ours: place a late client block by block, in the nearest of the groups that its last group splits into."""
        layers = self._by_block(tree.distances_to_last, self._gradients_with(round, self.members[-1:]))
        overall, everyone = np.mean(layers, axis=0), range(len(self.halves))
        among: Sequence[int] = everyone
        for groups, own in zip(self.partitions, layers, strict=True):
            group = tree.nearest_group(groups, *((own, everyone) if self.independent else (overall, among)))
            among = [member for member in everyone if groups[member] == group]
            groups.append(group)
        self.halves.append(tree.nearest_group(self.halves, overall, among))

    def instruct_member(self, round: Round, member: int) -> Parts:
        cluster, external = dict(self.shared_head()), Weights()
        for layer, groups in enumerate(self.partitions):
            experts = self.once((layer, groups[member]), partial(self.experts, layer, groups[member]))
            cluster |= {name: tensor for name, tensor in experts.items() if name in self._start}
            external |= {name: tensor for name, tensor in experts.items() if name not in self._start}
        return instruction(cluster, external, send=self.send(), share=self.lam, share_lr=self.lam_lr)

    def experts(self, layer: int, group: int) -> Weights:
        """One block's cluster expert and, unless the group is everyone, its external expert."""
        names = [name + factor for name in self._matrices[layer] for factor in (A, B)]
        inside = {client for client, own in zip(self.members, self.partitions[layer], strict=True) if own == group}
        outside = set() if self.cluster_only else set(self.members) - inside
        return self.mean(inside, names) | as_frozen([self.mean(outside, names)] if outside else [])

    def finest(self) -> tree.Partition:
        return tree.numbered(list(zip(*self.partitions, strict=True)))

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        if client not in self.members:
            return {"group": None, "half": None}
        member = self.members.index(client)
        return {"group": self.finest()[member], "half": self.halves[member]}

    def report(self, round: Round) -> Sequence[Exhibit]:
        return showing.exhibits(self, self._blocks, round)

    def export(self, round: Round, folder: Path) -> None:
        if self.members:
            showing.sharing(self, self._blocks).write_csv(folder / "sharing.csv")
            showing.splits(self, self._blocks).write_csv(folder / "splits.csv")
