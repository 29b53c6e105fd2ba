"""Steps, learning-rate schedules, augmentation and early stopping."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import fedsim
from fedsim import Client, Rows
from fedsim.scenario.train import Schedule
from fedsim.training.minibatches import vary

from support import TINY, build, clients_csv, federation_of, refusal, run, sites


@pytest.mark.parametrize(
    ("options", "factors"),
    [
        ({"name": "linear"}, [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ({"name": "cosine"}, [1, 0.6 + 0.4 * 0.5**0.5, 0.6, 0.6 - 0.4 * 0.5**0.5, 0.2, 0.2]),
        ({"name": "step"}, [1, 1, 0.2**0.5, 0.2, 0.2, 0.2]),
        ({"name": "linear", "warmup": 2}, [1 / 3, 2 / 3, 1, 0.6, 0.2, 0.2]),
    ],
    ids=str,
)
def test_schedules(options, factors):
    assert [Schedule(horizon=5, floor=0.2, **options).factor(number) for number in range(1, 7)] == pytest.approx(
        factors
    )


@pytest.mark.parametrize(
    ("schedule", "in_torch"),
    [
        ({"name": "exponential", "gamma": 0.9}, partial(lr_scheduler.ExponentialLR, gamma=0.9)),
        ({"name": "milestones", "milestones": [2, 5]}, partial(lr_scheduler.MultiStepLR, milestones=[2, 5])),
    ],
    ids=["exponential", "milestones"],
)
def test_a_schedule_gives_torchs_rates(schedule, in_torch):
    train, optimizer = build(train={"schedule": schedule}).settings.train, torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = in_torch(optimizer)
    for number in range(1, 8):
        assert train.lr_in(number) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step(), scheduler.step()


@pytest.mark.parametrize(
    ("schedule", "problem"),
    [
        ("exponential", "train.schedule.gamma: missing"),
        ("milestones", "train.schedule.milestones: missing"),
        ({"name": "cosine", "gamma": 0.1}, "train.schedule.gamma: the schedule cosine does not take it"),
        ({"name": "exponential", "gamma": 0.9, "floor": 0.5}, "train.schedule.floor: the schedule exponential does"),
    ],
)
def test_a_schedule_refuses_options_that_do_not_fit(schedule, problem):
    assert problem in refusal(train={"schedule": schedule})


def test_a_schedules_options_lapse_when_an_override_replaces_it():
    scenario = TINY | {"train": {"schedule": {"name": "exponential", "gamma": 0.5}}}
    assert federation_of(scenario, train={"schedule": "linear"}).settings.train.lr_in(3) == pytest.approx(0.001)


def test_an_extended_run_keeps_its_horizon():
    run("out", train={"schedule": "cosine"}, rounds=4)
    extended = run("out", resume=True, train={"schedule": "cosine"}, rounds=7)
    assert extended.model_sha256 == run(train={"schedule": {"name": "cosine", "horizon": 4}}, rounds=7).model_sha256
    assert extended.model_sha256 != run(train={"schedule": "cosine"}, rounds=7).model_sha256


def test_every_client_takes_the_same_steps_at_the_rounds_rate():
    class Noting(Client):
        def reply(self, trained, instruction, state):
            state.update(steps=trained.steps, lr=trained.lr)
            return super().reply(trained, instruction, state)

        def evaluate(self, instruction, state, data):
            return state

    train = {"steps": 7, "batch_size": 4, "lr": 0.5, "schedule": {"name": "linear", "floor": 0.5}}
    assert {(row["steps"], row["lr"]) for row in clients_csv(run(**sites(1, 9, 50), client=Noting, train=train))} == {
        ("7.0", "0.25")
    }


def test_crops_and_flips():
    image = torch.arange(1.0, 65).view(1, 1, 8, 8)
    batch, numbers = Rows(image.repeat(18, 1, 1, 1), torch.zeros(18)), np.arange(18)
    padded = torch.nn.functional.pad(image[0], (1, 1, 1, 1))
    crops = [padded[:, top : top + 8, left : left + 8] for left in range(3) for top in range(3)]
    expected = torch.stack([view for crop in crops for view in (crop, crop.flip(2))])
    assert torch.equal(vary(batch, numbers, ("crop", "flip")).x, expected)
    assert torch.equal(vary(batch, numbers, ("flip",)).x[:2], torch.cat([image, image.flip(3)]))


def test_augmentation_is_seeded_and_for_training_only():
    first, second = run(data={"augment": True}), run(data={"augment": True})
    assert first.model_sha256 == second.model_sha256 != run().model_sha256
    test = build().partition.dataset.test
    assert (first.model(test.x).argmax(1) == test.y).double().mean() == first.metrics["accuracy"]


def test_early_stopping_returns_the_best_model_and_resumes():
    scenario = {
        "data": {"source": "diabetes", "validation": 0.3},
        "partition": {"clients": 2},
        "model": {"hidden": [256]},
        "train": {"lr": 0.05},
        "evaluate": {"every": 2, "patience": 3},
        "rounds": 500,
    }
    stopped = fedsim.run(scenario)
    losses = stopped.history.set_index("round")["validation_loss"].dropna()
    assert stopped.metrics["best_round"] == losses.idxmin() == stopped.rounds - 6
    assert stopped.metrics["validation_loss"] == losses.min()
    assert stopped.model_sha256 == fedsim.run(scenario | {"rounds": int(losses.idxmin())}).model_sha256
    fedsim.run(scenario | {"rounds": stopped.rounds - 3}, "out")
    resumed = fedsim.run(scenario, "out", resume=True)
    assert (resumed.rounds, resumed.model_sha256) == (stopped.rounds, stopped.model_sha256)
