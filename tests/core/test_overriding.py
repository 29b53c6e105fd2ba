"""What a user's class defines is called, or refused. It is never ignored, nor taken for something else."""

from collections import deque
from dataclasses import dataclass

import flwr.serverapp.strategy as stock
import pytest
import torch

import fedsim
from fedsim import Client, Wrapper
from fedsim.strategies import FedAvg, FedBuff

from support import build, refusal, run


def with_member(base, name, member=lambda self, *given: None):
    return type("Mine", (base,), {name: member, "__module__": __name__})


@pytest.mark.parametrize(
    ("key", "base", "name", "hook"),
    [
        ("strategy", FedAvg, "aggregate_train", "Use `aggregate`"),
        ("strategy", FedAvg, "configure_train", "Use `select` and `instruct`"),
        ("strategy", FedAvg, "configure_evaluate", "Use `instruct_evaluation`"),
        ("strategy", FedAvg, "aggregate_evaluate", "`measure` and `combine`"),
        ("strategy", FedAvg, "start", "Use `setup`"),
        ("strategy", FedAvg, "aggregate_fit", "Use `aggregate`"),
        ("strategy", FedAvg, "agregate", "Use `aggregate`"),
        ("strategy", FedAvg, "select_clients", "Use `select`"),
        ("strategy", FedAvg, "set_up", "Use `setup`"),
        ("strategy", Wrapper, "followup", "Use `follow_up`"),
        ("strategy", stock.FedAvg, "aggregate_fit", "Use `aggregate_train`"),
        ("client", Client, "train", "Override `work`"),
        ("client", Client, "fit", "Use fedsim.ModuleClient as its base"),
        ("client", Client, "training_step", "Use `loss`"),
        ("client", Client, "penalties", "Use `penalty`"),
    ],
)
def test_a_method_that_nothing_would_call_is_refused_with_the_hook_to_use(key, base, name, hook):
    message = refusal(**{key: with_member(base, name)})
    assert f"`{name}`" in message and hook in message


@pytest.mark.parametrize(("key", "base"), [("strategy", FedAvg), ("client", Client)])
def test_a_flag_in_the_other_spelling_is_refused(key, base):
    assert "Use `personalised`" in refusal(**{key: with_member(base, "personalized", True)})


def test_an_override_that_only_calls_its_base_is_refused():
    assert "Use `aggregate`" in refusal(strategy=Logging)


class Logging(FedAvg):
    def aggregate_train(self, server_round, replies):
        return super().aggregate_train(server_round, replies)


def test_a_helper_that_resembles_a_hook_is_accepted():
    class Halving(FedAvg):
        def aggregate(self, updates):
            return {name: self.aggregate_one(step) for name, step in updates.mean().items()}

        def aggregate_one(self, step):
            return step / 2

    assert isinstance(build(strategy=Halving).strategy, Halving)


def test_a_flag_that_a_wrapper_would_overwrite_is_refused():
    assert "takes that from its base" in refusal(strategy=with_member(Wrapper, "personalised", True))


class Remembering(FedAvg):
    def __init__(self, buffer: int = 2):
        self.buffer = buffer


class Renaming(FedAvg):
    def __init__(self, history: int = 2):
        self.buffer = history


@dataclass(frozen=True)
class Frozen(FedAvg):
    buffer: int = 2


class Sharing(Client):
    def __init__(self, shares_rows: bool = True):
        self.shares_rows = shares_rows


@pytest.mark.parametrize(
    "block", [{"strategy": Remembering}, {"strategy": Renaming}, {"strategy": Frozen}, {"client": Sharing}], ids=str
)
def test_an_option_is_not_taken_for_a_flag(block):
    assert "which fedsim reads as a flag. Store it under another name" in refusal(**block)


@pytest.mark.parametrize(
    ("key", "base", "name", "value"),
    [
        ("strategy", FedAvg, "buffer", deque([1])),
        ("strategy", FedAvg, "queries", 100),
        ("strategy", FedAvg, "select", 3),
        ("client", Client, "outputs", 10),
        ("client", Client, "penalty", 0.1),
        ("client", Client, "loss", torch.nn.CrossEntropyLoss()),
        ("client", Client, "train", True),
    ],
)
def test_an_attribute_under_one_of_fedsims_names_is_refused(key, base, name, value):
    own = with_member(base, "__init__", lambda self: setattr(self, name, value))
    assert f"{name}`" in refusal(**{key: own})


def test_state_that_a_round_stores_as_a_flag_fails_the_run():
    class Momentum(FedAvg):
        def aggregate(self, updates):
            self.buffer = updates.mean()
            return self.buffer

    with pytest.raises(fedsim.RunError, match=r"`self.buffer` is a flag .* cannot be this dict.*line \d+"):
        run(strategy=Momentum)


class Declaring(Remembering):
    buffer = None

    def __init__(self, buffer: int = 2):
        super().__init__(buffer)


class Extending(FedBuff):
    def __init__(self, buffer: int = 2):
        super().__init__(buffer)


@pytest.mark.parametrize(
    "strategy",
    [
        with_member(FedAvg, "buffer", 2),
        with_member(FedAvg, "__init__", lambda self: setattr(self, "buffer", 2)),
        Declaring,
        Extending,
        {"name": Wrapper, "base": {"name": "fedbuff", "buffer": 2}},
    ],
    ids=["class", "constant", "declared", "inherited", "wrapped"],
)
def test_a_flag_that_is_meant_is_obeyed(strategy):
    assert build(strategy=strategy).strategy.buffer == 2
