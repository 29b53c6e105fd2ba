"""The conformance suite must catch the faults that it is there for."""

import itertools
import os

import pytest
import torch

from fedsim import Client
from fedsim.strategies import FedAvg
from fedsim.testing import check_strategy


def scaled(updates, factor):
    return {name: step * factor for name, step in updates.mean().items()}


class Unseeded(FedAvg):
    def aggregate(self, updates):
        return scaled(updates, int.from_bytes(os.urandom(4)) / 2**32)


class Forgetful(FedAvg):
    def setup(self, round):
        self.rounds = itertools.count(1)

    def aggregate(self, updates):
        return scaled(updates, 1 / next(self.rounds))


class InPlace(FedAvg):
    def aggregate(self, updates):
        for name, step in updates.mean().items():
            updates.round.weights[name] += step
        return updates.mean()


class CountsInstructions(FedAvg):
    personalised = True
    sent = 0

    def instruct(self, round, client):
        self.sent += 1
        return super().instruct(round, client)

    def aggregate(self, updates):
        return scaled(updates, 1 / self.sent)


class RandomPenalty(Client):
    def penalty(self, weights, instruction, state):
        return (weights["head.bias"] * torch.randn(3, dtype=weights["head.bias"].dtype)).sum()


class InFloat32(FedAvg):
    def aggregate(self, updates):
        shares = torch.ones(len(updates)) / len(updates)
        return {name: torch.tensordot(shares, stack, 1) for name, stack in updates.stacked().items()}


class Noisy(FedAvg):
    client = RandomPenalty


@pytest.mark.parametrize(
    ("strategy", "check"),
    [
        (Unseeded, "repeats"),
        (Unseeded, "any_workers"),
        (Unseeded, "flower_equals_local"),
        (Forgetful, "resumes"),
        (InPlace, "keeps_inputs_and_types"),
        (CountsInstructions, "evaluation_changes_nothing"),
        (Noisy, "batched_equals_plain"),
        (InFloat32, "batched_equals_plain"),
    ],
)
def test_a_fault_is_caught(strategy, check):
    with pytest.raises(AssertionError, match=f"^{check}: "):
        check_strategy(strategy, check)


def test_an_unknown_check():
    with pytest.raises(ValueError, match="Did you mean 'resumes'"):
        check_strategy("fedavg", "resume")
