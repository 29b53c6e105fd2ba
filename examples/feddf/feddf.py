"""FedDF: Lin et al. 2020 (arXiv:2006.07242). The mean model learns the clients' mean logits on the server's rows."""

import torch
from torch.nn.functional import kl_div

import fedsim
from fedsim.toolkit.tensors import apply_change


class FedDF(fedsim.Strategy):
    def __init__(self, batches: int = 100, batch_size: int = 128, lr: float = 1e-3):
        self.batches, self.batch_size, self.lr = batches, batch_size, lr

    def aggregate(self, updates):
        round, model = updates.round, updates.round.model
        teachers = [apply_change(round.weights, update) for update in updates.part("weights").each().values()]
        student = apply_change(round.weights, updates.mean())
        optimizer = torch.optim.Adam([student[name].requires_grad_() for name in model.parameters], self.lr)
        annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.batches)
        for batch in round.batches(self.batch_size, self.batches):
            ensemble = torch.stack([model(teacher, batch.x) for teacher in teachers]).mean(dim=0)
            optimizer.zero_grad()
            with model.training():
                kl_div(model(student, batch.x).log_softmax(1), ensemble.softmax(1), reduction="batchmean").backward()
            optimizer.step()
            annealing.step()
        return {name: student[name].detach() - old for name, old in round.weights.items()}
