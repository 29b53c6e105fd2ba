"""A user's own code for tests/crossing.py. Scenarios name this file, so that it also travels in a deployment's kits."""

from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedsim


class Squares(fedsim.Task):
    def loss(self, model, batch):
        return (model(batch.x).flatten(1) - batch.y[:, None]).square().mean(1) / 10

    def metrics(self, model, batch):
        return {"largest": model(batch.x).flatten(1).amax(1)}


class Loop(fedsim.ModuleClient):
    def fit(self, module, loader, lr):
        optimizer = torch.optim.SGD(module.parameters(), lr=lr / 2)
        for x, y in loader:
            optimizer.zero_grad()
            loss = (module(x).flatten(1)[:, 0] - y.reshape(len(y), -1)[:, 0].clamp(max=3)).square().mean() / 10
            loss.backward()
            optimizer.step()
        return loss


app = ClientApp()


@app.train()
def train(message, context):
    share = 1 - context.run_config["lr"] * (context.node_config["partition-id"] + 1)
    received = message.content["arrays"].to_torch_state_dict()
    arrays = ArrayRecord({name: (share * tensor).to(tensor.dtype) for name, tensor in received.items()})
    metrics = MetricRecord({"num-examples": 10, "train_loss": share})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def bent(example):
    x, y = example
    return x.cos() if x.is_floating_point() else x.flip(-1), y


MARK = Path("a transform ran")
"""A file, because every kit loads a copy of this module."""


class Shrink(fedsim.Transform):
    def on_client(self, reply, context, state):
        MARK.touch()
        update = context.update(reply)
        return context.with_update(reply, {name: (step / 2).to(step.dtype) for name, step in update.items()})
