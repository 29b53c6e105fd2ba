"""Learn a weight decay for each input, so that a model pre-trained with it fine-tunes well."""

import torch
from torch.nn.functional import cross_entropy

from fedsim.clients.klevel import Level, Problem


class Pipeline(Problem):
    def __init__(self, pull: float = 1.0):
        self.pull = pull

    def levels(self):
        network = self.model.module  # the scenario's; any tensor or torch.nn.Module can be a variable
        return [
            Level("log_decay", torch.full((network.head.in_features,), -2.0), self.validate, rows="validation"),
            Level("pretrained", network, self.pretrain, rows=(0, 0.8)),
            Level("tuned", network, self.fine_tune, rows=(0.8, 1)),
        ]

    def validate(self, v, batch):
        return cross_entropy(v.tuned(batch.x), batch.y)

    def pretrain(self, v, batch):
        head = v.pretrained.head
        decay = (v.log_decay.exp() * head.weight.square()).sum() + 0.01 * head.bias.square().sum()
        return cross_entropy(v.pretrained(batch.x), batch.y) + decay / 2

    def fine_tune(self, v, batch):
        pairs = zip(v.tuned.parameters(), v.pretrained.parameters(), strict=True)
        distance = sum((tuned - pretrained).square().sum() for tuned, pretrained in pairs)
        return cross_entropy(v.tuned(batch.x), batch.y) + self.pull * distance / 2
