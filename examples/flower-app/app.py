"""A fedsim strategy in an ordinary Flower app. The ClientApp knows nothing of fedsim.

`python app.py` runs both apps in this process; `flwr run . --stream` gives them to Flower's own runtime, on Ray.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedsim import Updates, Weights
from fedsim.strategies import FedAvg

server = ServerApp()
client = ClientApp()


class Median(FedAvg):
    def aggregate(self, updates: Updates) -> Weights:
        return {name: stack.median(dim=0).values for name, stack in updates.stacked().items()}


@server.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    start = ArrayRecord(nn.Linear(64, 10).state_dict())
    rounds = int(context.run_config["rounds"])
    result = Median().start(grid, start, num_rounds=rounds, seed=0, min_nodes=2)
    print(f"accuracy {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}")


def receive(message: Message, context: Context) -> tuple[nn.Module, Tensor, Tensor]:
    """The model that was sent, and this node's share of the digits."""
    model = nn.Linear(64, 10)
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    x, y = load_digits(return_X_y=True)
    own = slice(int(context.node_config["partition-id"]), None, int(context.node_config["num-partitions"]))
    return model, torch.tensor(x[own] / 16, dtype=torch.float32), torch.tensor(y[own])


@client.train()
def train(message: Message, context: Context) -> Message:
    model, x, y = receive(message, context)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for inputs, labels in zip(x[50:].split(10), y[50:].split(10), strict=True):
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y) - 50})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, x, y = receive(message, context)
    accuracy = (model(x[:50]).argmax(dim=1) == y[:50]).float().mean().item()
    return Message(RecordDict({"metrics": MetricRecord({"num-examples": 50, "accuracy": accuracy})}), reply_to=message)


if __name__ == "__main__":
    from fedsim.testing import run_apps

    run_apps(server, client, nodes=5, run_config={"rounds": 10})
