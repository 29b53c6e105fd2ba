"""An ordinary PyTorch project: an LSTM that reads made-up reviews. Run it with `python reviews.py`."""

import random

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset

VERDICTS = ["dull", "slow", "poor"], ["fine", "great", "moving"]
FILLERS = ["the", "film", "plot", "was", "rather", "and", "cast", "quite"]
WORDS = ["<pad>", "not", *VERDICTS[0], *VERDICTS[1], *FILLERS]


class Reviews(Dataset):
    def __init__(self, size=600, seed=0):
        draws, self.reviews = random.Random(seed), []
        for _ in range(size):
            is_praise, is_negated = draws.random() < 0.5, draws.random() < 0.3
            words = [*draws.choices(FILLERS, k=draws.randint(1, 6)), *["not"] * is_negated]
            words += [draws.choice(VERDICTS[is_praise]), *draws.choices(FILLERS, k=draws.randint(0, 3))]
            self.reviews.append(("good" if is_praise != is_negated else "bad", " ".join(words)))

    def __len__(self):
        return len(self.reviews)

    def __getitem__(self, index):
        return self.reviews[index]


def collate(reviews):
    reviews = sorted(reviews, key=lambda review: -len(review[1].split()))
    ids = [torch.tensor([WORDS.index(word) for word in text.split()]) for _, text in reviews]
    labels = torch.tensor([int(verdict == "good") for verdict, _ in reviews])
    return pad_sequence(ids, batch_first=True), torch.tensor([len(each) for each in ids]), labels


class Reader(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), width, padding_idx=0)
        self.lstm, self.dropout, self.head = (
            nn.LSTM(width, width, batch_first=True),
            nn.Dropout(0.1),
            nn.Linear(width, 2),
        )

    def forward(self, ids, lengths):
        _, (last, _) = self.lstm(pack_padded_sequence(self.words(ids), lengths.cpu(), batch_first=True))
        return self.head(self.dropout(last[-1]))


def train(model, loader, epochs):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    model.train()
    for _ in range(epochs):
        for ids, lengths, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids, lengths), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item() * len(labels))
    return sum(losses) / (epochs * len(loader.dataset))


if __name__ == "__main__":
    model = Reader()
    train(model, DataLoader(Reviews(), batch_size=16, shuffle=True, collate_fn=collate), epochs=3)
    ids, lengths, labels = collate(list(Reviews(200, seed=1)))
    print(f"accuracy {(model.eval()(ids, lengths).argmax(dim=1) == labels).float().mean():.3f}")
