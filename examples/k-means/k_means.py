# Lloyd's algorithm. The server needs only sums, so it runs under secure aggregation.
import torch

import fedsim


class Centres(fedsim.Model):
    def __init__(self, inputs: int, clusters: int = 3) -> None:
        self.shape = clusters, inputs

    def init(self):
        return {"centres": 0.01 * torch.randn(self.shape)}

    def apply(self, weights, x):
        return (x.flatten(1)[:, None] - weights["centres"]).square().sum(dim=2)

    def predictions(self, outputs):
        return {"cluster": outputs.argmin(dim=1).numpy()}


class Assign(fedsim.Client):
    def work(self, instruction, state, data):
        distances = self.model(instruction["weights"], data.train.x)
        members = torch.eye(distances.shape[1])[distances.argmin(dim=1)].to(distances)
        parts = {"sums": members.T @ data.train.x.flatten(1), "counts": members.sum(dim=0)[:, None]}
        return fedsim.Reply(parts, len(data.train), float(distances.amin(dim=1).mean()))


class KMeans(fedsim.Strategy):
    client = Assign

    def expects(self, round):
        like = {"sums": round.weights["centres"], "counts": round.weights["centres"][:, :1]}
        return {name: fedsim.Part(tensor, "sum", weighted=False) for name, tensor in like.items()}

    def aggregate(self, updates):
        sums, counts = updates.part("sums").sum(), updates.part("counts").sum()
        spare = 1.01 * sums[counts.argmax()] / counts.max()  # an empty cluster splits the largest
        return {"centres": torch.where(counts > 0, sums / counts, spare) - updates.round.weights["centres"]}
