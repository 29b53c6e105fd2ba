"""What the choice of cutoffs needs, noted while the rollouts are written."""

import torch
from torch import Tensor

from fedsim.clients.language.causal import Step
from fedsim.clients.language.ps_ppo.costs import now
from fedsim.clients.language.ps_ppo.importance import gradient_size, reward_uncertainty

_LIKELIEST = 16


class Trace:
    """The `watch` of `generate`. It records each step's 16 likeliest tokens, so that no pass must be repeated."""

    def __init__(self, rollouts: int, length: int) -> None:
        self.seconds = 0.0
        self._sizes = torch.zeros(rollouts, length, dtype=torch.float64)
        self._is_running = torch.zeros(rollouts, length, dtype=torch.bool)
        self._tokens = torch.zeros(rollouts, length, _LIKELIEST, dtype=torch.int64)
        self._probabilities = torch.zeros(rollouts, length, _LIKELIEST, dtype=torch.float64)

    def __call__(self, step: Step) -> None:
        started, place = now(), (step.rows, step.number)
        best = step.probabilities.topk(count := min(_LIKELIEST, step.probabilities.shape[1]))
        self._sizes[place] = gradient_size(step.hidden, step.probabilities, step.tokens).to(self._sizes)
        self._is_running[place] = True
        self._tokens[*place, :count] = best.indices.cpu()
        self._probabilities[*place, :count] = best.values.to(self._sizes)
        self.seconds += now() - started

    def importance(self, group: slice, is_success: Tensor) -> Tensor:
        """The paper's w, for each position of the group's longest rollout."""
        part = group, slice(int(self._is_running[group].sum(dim=1).max()))
        is_running = self._is_running[part]
        uncertainty = reward_uncertainty(self._tokens[part], self._probabilities[part], is_running, is_success)
        return self._sizes[part].sum(dim=0) / is_running.sum(dim=0) * uncertainty
