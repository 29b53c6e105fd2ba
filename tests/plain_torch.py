"""FedAvg as one would write it without fedsim, and a scenario that should give the same weights."""

import copy

import torch

import fedsim

LR, ROUNDS, EPOCHS = 0.1, 2, 2
FULL_BATCHES = {
    "seed": 0,
    "rounds": ROUNDS,
    "partition": "site",
    "train": {"lr": LR, "epochs": EPOCHS, "batch_size": "full"},
}


def seeded(build):
    """A function that gives the same network each time."""

    def network():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return build()

    return network


def fedavg(network, batches, sizes, loss, step=torch.optim.SGD):
    """`batches` has each client's one batch. Gives the final state_dict."""
    shared = {name: value.clone() for name, value in network().state_dict().items() if torch.is_tensor(value)}
    for _ in range(ROUNDS):
        states = []
        for batch in batches:
            module = network()
            module.load_state_dict(shared, strict=False)
            optimizer = step([each for each in module.parameters() if each.requires_grad], lr=LR)
            for _ in range(EPOCHS):
                optimizer.zero_grad()
                loss(module, copy.deepcopy(batch)).backward()
                optimizer.step()
            states.append(module.state_dict())
        shared = {name: _mean([state[name] for state in states], sizes) for name in shared}
    return shared


def _mean(tensors, sizes):
    wide = torch.complex128 if tensors[0].is_complex() else torch.float64
    mean = sum(size * tensor.to(wide) for size, tensor in zip(sizes, tensors, strict=True)) / sum(sizes)
    return (mean if tensors[0].is_floating_point() or tensors[0].is_complex() else mean.round()).to(tensors[0].dtype)


def assert_equals_plain(finished, expected):
    assert finished.weights
    real = {name: torch.view_as_real(each) if each.is_complex() else each for name, each in expected.items()}
    torch.testing.assert_close(finished.weights, {name: real[name] for name in finished.weights}, rtol=0, atol=1e-6)


def run_sites(sites, network, data=(), out=None, resume=False, **overrides):
    """`sites` are the sources of the clients a, b, ... None has test rows."""
    block = {"source": dict(zip("abcdefgh", sites, strict=False)), "test": 0} | dict(data)
    return fedsim.run(FULL_BATCHES | {"data": block, "model": network}, out, resume=resume, overrides=overrides)


class Listed(torch.utils.data.Dataset):
    """A Dataset that counts its reads."""

    def __init__(self, examples, change=lambda example: example):
        self.examples, self.change, self.reads = examples, change, 0

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.reads += 1
        return self.change(self.examples[index])
