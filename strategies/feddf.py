"""FedDF: Lin et al. 2020 (arXiv:2006.07242), for clients of one architecture."""

from typing import Annotated

import torch
from pydantic import Field
from torch.nn.functional import kl_div

from fedsim import WEIGHTS, Round, SettingError, Updates, Weights
from fedsim.strategies.server_rows import WithServerRows
from fedsim.toolkit.options import Count
from fedsim.toolkit.tensors import apply_change

_CLIP_NORM = 5.0
"""As in the authors' code."""


class FedDF(WithServerRows):
    """FedDF (Lin et al. 2020): the server distils the clients' models into their average, on the rows of `data.server`.

    The average minimises KL(softmax(mean_k logits_k) || softmax(logits)) with Adam and a cosine schedule, and reads no
    labels. It takes a fixed number of batches, where the authors stop early on a validation set.
    """

    takes_newcomers = True

    def __init__(
        self,
        batches: Annotated[int, Field(ge=0, le=10**6, description="Steps of distillation a round; 0 is FedAvg.")] = 100,
        batch_size: Annotated[Count, Field(description="The batch size of distillation.")] = 128,
        lr: Annotated[float, Field(gt=0, allow_inf_nan=False, description="Adam's initial learning rate.")] = 1e-3,
    ) -> None:
        self.batches, self.batch_size, self.lr = batches, batch_size, lr

    def setup(self, round: Round) -> None:
        if self.network_and_rows(round)[0].preparation.task != "classification":
            raise SettingError("data.task", "FedDF distils the probabilities of classes. Use it for a classification.")

    def aggregate(self, updates: Updates) -> Weights:
        round = updates.round
        model, _ = self.network_and_rows(round)
        logits = model.task.scores_in
        teachers = [apply_change(round.weights, update) for update in updates.part(WEIGHTS).each().values()]
        student = apply_change(round.weights, updates.mean())
        parameters = [student[name].requires_grad_() for name in model.parameters]
        optimizer = torch.optim.Adam(parameters, self.lr)
        annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.batches)
        for batch in round.batches(self.batch_size, self.batches):
            ensemble = torch.stack([logits(model(teacher, batch.x)) for teacher in teachers]).mean(dim=0).detach()
            optimizer.zero_grad()
            with model.training() if len(batch) > 1 else model.evaluating():  # BatchNorm cannot train on one row
                own = logits(model(student, batch.x))
                kl_div(own.log_softmax(1), ensemble.softmax(1), reduction="batchmean").backward()
            torch.nn.utils.clip_grad_norm_(parameters, _CLIP_NORM)
            optimizer.step()
            annealing.step()
        return {name: student[name].detach() - old for name, old in round.weights.items()}
