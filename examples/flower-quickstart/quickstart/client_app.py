"""The ClientApp."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from quickstart import task

app = ClientApp()


def prepare(message: Message, context: Context):
    net = task.Net()
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    node, device = context.node_config, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return net, device, *task.load_data(node["partition-id"], node["num-partitions"], context.run_config["batch-size"])


@app.train()
def train(message: Message, context: Context) -> Message:
    net, device, loader, _ = prepare(message, context)
    loss = task.train(net, loader, context.run_config["local-epochs"], message.content["config"]["lr"], device)
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    net, device, _, loader = prepare(message, context)
    loss, accuracy = task.test(net, loader, device)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
