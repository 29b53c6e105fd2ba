"""The client of FedRep: Collins et al. 2021 (arXiv:2102.07078), Algorithm 1."""

from fedsim import WEIGHTS, ClientData, Parts, Reply, Stage, StagedClient, Stages
from fedsim.clients.personal_layers import PersonalLayersClient

HEAD_PASSES = "head-passes"


class FedRepClient(StagedClient, PersonalLayersClient):
    """Fits its own head to the body that it received, and then moves the body under that head."""

    def stages(self, instruction: Parts, state: Parts, data: ClientData) -> Stages:
        weights, shared = self.begin(instruction, state), instruction.get(WEIGHTS, {})
        body = [name for name in self.model.parameters if name in shared]
        head = [name for name in self.model.parameters if name not in shared]
        if head:
            steps = instruction[HEAD_PASSES] * self.steps(instruction, data)
            trained = yield Stage({WEIGHTS: weights}, steps, frozen=body)
            weights = trained.weights
        if body:
            trained = yield Stage({WEIGHTS: weights}, frozen=head)
        return Reply(self.reply(trained, instruction, state), len(data.train), trained.loss)
