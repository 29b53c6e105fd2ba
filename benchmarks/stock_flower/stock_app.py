"""The workload of deployment.py as an ordinary Flower app, with nothing of fedsim."""

import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

server = ServerApp()
client = ClientApp()


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10))


def received(message: Message, context: Context) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    model, rows = network(), np.load(str(context.node_config["rows"]))
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return model, torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])


@client.train()
def train(message: Message, context: Context) -> Message:
    model, x, y = received(message, context)
    optimizer, count = torch.optim.SGD(model.parameters(), lr=0.1), len(y) * 4 // 5
    for batch in torch.randperm(count).split(32):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, x, y = received(message, context)
    x, y = x[len(y) * 4 // 5 :], y[len(y) * 4 // 5 :]
    figures = {"accuracy": float((model(x).argmax(1) == y).float().mean()), "num-examples": len(y)}
    return Message(RecordDict({"metrics": MetricRecord(figures)}), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    def note_time(number: int, arrays: ArrayRecord) -> None:
        with Path(str(context.run_config["folder"]), "times").open("a") as file:
            print(time.time(), file=file)

    strategy = FedAvg(min_train_nodes=3, min_evaluate_nodes=3, min_available_nodes=3)
    strategy.start(grid, ArrayRecord(network().state_dict()), int(context.run_config["rounds"]), evaluate_fn=note_time)
