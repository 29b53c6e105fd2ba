"""FedProto: Tan et al. 2022 (arXiv:2105.00243). Clients keep their models, and share each class's mean features."""

import fedsim
from fedsim.clients import LocalClient


class PrototypeClient(LocalClient):
    def __init__(self, pull: float = 1.0):  # the paper's lambda
        self.pull = pull

    def loss(self, weights, batch, instruction, state):
        outputs, features = self.model.features(weights, batch.x)
        sums, counts = instruction["sums"][batch.y], instruction["counts"][batch.y]
        distances = (features - sums / counts.clamp(min=1)[:, None]).square().mean(dim=1)
        return self.model.criterion(outputs, batch.y) + self.pull * distances * (counts > 0)

    def reply(self, trained, instruction, state):
        super().reply(trained, instruction, state)
        return {"classes": fedsim.class_sums(self, trained.weights, trained.data)}


class FedProto(fedsim.SteppedStrategy):
    client, personalised, has_global_model = PrototypeClient, True, False

    def setup(self, round):
        self.classes = fedsim.no_class_sums(round.model)

    def steps(self, round):
        updates = yield fedsim.Step(self.classes, {"classes": fedsim.Part(self.classes, "sum", weighted=False)})
        self.classes = updates.part("classes").sum()
