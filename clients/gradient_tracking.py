"""A node of gradient tracking with local steps."""

import torch
from torch import Tensor

from fedsim import Parts, Rows, Trained, Weights
from fedsim.clients.dsgd import MODEL, DsgdClient
from fedsim.clients.inbox import Inbox
from fedsim.toolkit.tensors import apply_change, map_tensors, own

TRACKER, CORRECTION = "tracker", "correction"
_ROWS_AT_ONCE = 256


class TrackingClient(DsgdClient):
    """Steps along g + c, and sends p, the mean of that direction. Then c <- c + sum_j W_ij p_j - p.

    The corrections sum to zero. With one step a round, p' = W p + g' - g, which is the classic form.
    """

    is_portable = True

    def mix(self, inbox: Inbox, state: Parts) -> None:
        if not state:
            start = self.model.initial_weights()
            state[TRACKER] = state[CORRECTION] = {name: torch.zeros_like(start[name]) for name in self.model.parameters}
        state[CORRECTION] = apply_change(state[CORRECTION], inbox.pull_each(TRACKER, state[TRACKER]))
        super().mix(inbox, state)

    def penalty(self, weights: Weights, instruction: Parts, state: Parts) -> Tensor:
        # The gradient of <c, w> is the correction.
        return torch.stack([(values * weights[name]).sum() for name, values in state[CORRECTION].items()]).sum()

    def reply(self, trained: Trained, instruction: Parts, state: Parts) -> Parts:
        start = state[MODEL]
        if self.train.optimizer == "sgd" and not self.train.momentum and trained.lr:
            span = trained.steps * trained.lr
            tracker = {name: (start[name] - trained.weights[name]) / span for name in state[CORRECTION]}
        else:  # the distance moved does not tell the gradient, so it takes one more pass
            tracker = apply_change(state[CORRECTION], self._gradient(start, trained.data.train, instruction, state))
        state[TRACKER] = tracker
        return super().reply(trained, instruction, state) | {TRACKER: tracker}

    def _gradient(self, start: Weights, rows: Rows, instruction: Parts, state: Parts) -> Weights:
        weights = map_tensors(own, start)
        leaves = {name: weights[name].requires_grad_() for name in self.model.parameters}
        size = self.train.micro_batch or (self.train.batch_rows(len(rows)) if self.model.pretrained else _ROWS_AT_ONCE)
        with torch.enable_grad():
            for part in map(rows.take, torch.arange(len(rows)).split(size)):
                (self.loss(weights, part, instruction, state).mean() * (len(part) / len(rows))).backward()
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
