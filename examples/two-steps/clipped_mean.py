"""Sigma clipping: a mean that ignores outliers. A round finds the mean, and then the spread around that mean."""

import torch

import fedsim

TOTALS = {"totals": fedsim.Part(torch.zeros(2, dtype=torch.float64), "sum", weighted=False)}


class Totals(fedsim.Client):
    default_model = "none"

    def work(self, instruction, state, data):
        values = data.train.x[:, 0].double()
        values = values[(values >= instruction["low"]) & (values <= instruction["high"])]
        terms = (values - instruction["mean"]).square() if "mean" in instruction else values
        return fedsim.Reply({"totals": torch.tensor([len(terms), terms.sum()], dtype=torch.float64)}, len(data.train))


class ClippedMean(fedsim.SteppedStrategy):
    client = Totals

    def __init__(self, sigmas: float = 2.0) -> None:
        self.sigmas, self.bounds = sigmas, {"low": -1e30, "high": 1e30}

    def steps(self, round):
        first = yield fedsim.Step(self.bounds, TOTALS)
        rows, total = first.part("totals").sum().tolist()
        mean = total / rows

        second = yield fedsim.Step(self.bounds | {"mean": mean}, TOTALS)
        rows, squares = second.part("totals").sum().tolist()
        spread = (squares / rows) ** 0.5

        self.bounds = {"low": mean - self.sigmas * spread, "high": mean + self.sigmas * spread}
        round.record(mean=mean, spread=spread, rows=rows)
