"""The network, the data and the loops."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.hidden, self.head = nn.Conv2d(1, 8, 3), nn.Linear(72, 32), nn.Linear(32, 10)

    def forward(self, images):
        features = nn.functional.max_pool2d(self.conv(images).relu(), 2).flatten(1)
        return self.head(self.hidden(features).relu())


def load_data(partition_id, num_partitions, batch_size):
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
    rows = [{"img": image, "label": int(label)} for image, label in zip(images, digits.target, strict=True)]
    own = rows[partition_id::num_partitions]
    cut = len(own) * 4 // 5
    return DataLoader(own[:cut], batch_size, shuffle=True), DataLoader(own[cut:], batch_size)


def train(net, loader, epochs, lr, device):
    optimizer, total = torch.optim.SGD(net.to(device).train().parameters(), lr=lr, momentum=0.9), 0.0
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(net(batch["img"].to(device)), batch["label"].to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def test(net, loader, device):
    net.to(device).eval()
    loss = correct = 0
    for batch in loader:
        scores, labels = net(batch["img"].to(device)), batch["label"].to(device)
        loss += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        correct += (scores.argmax(dim=1) == labels).sum().item()
    return loss / len(loader.dataset), correct / len(loader.dataset)
