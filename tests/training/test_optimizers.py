"""The scenario's optimiser takes the steps of torch's plainest one, whichever kernels it chooses."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from fedsim.scenario.train import TrainSettings
from fedsim.training.fused_steps import fusing_steps
from fedsim.training.optimizers import KEPT_OPTIMIZER, Unwrapped, optimizing

LR, SHAPE = 0.1, (4, 3, 5, 2)
MOMENTUM = {"momentum": 0.9, "weight_decay": 0.1}
KINDS = {
    "momentum": (MOMENTUM, partial(torch.optim.SGD, **MOMENTUM)),
    "nesterov": (MOMENTUM | {"nesterov": True}, partial(torch.optim.SGD, nesterov=True, **MOMENTUM)),
    "adam": ({"optimizer": "adam"}, torch.optim.Adam),
    "adamw": ({"optimizer": "adamw"}, torch.optim.AdamW),
}
LAYOUTS = {
    "usual": lambda tensor: tensor,
    "channels last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "with gaps": lambda tensor: tensor.repeat_interleave(2, -1)[..., ::2],
}


def drawn(seed):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))


def take_steps(optimizer, tensors, gradients):
    for step in gradients:
        optimizer.zero_grad()
        for tensor, gradient in zip(tensors, step, strict=True):
            tensor.grad = gradient
        optimizer.step()


def assert_steps_as_torch(train, make, start, gradients):
    """It gives whether the last step was fused."""
    ours, plain = start(), start()
    with optimizing({str(n): one for n, one in enumerate(ours)}, TrainSettings(**train), {}, LR) as optimizer:
        take_steps(optimizer, ours, gradients)
    take_steps(make(plain, LR), plain, gradients)
    torch.testing.assert_close(ours, plain)
    return bool(optimizer.param_groups[0]["fused"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_tensor", LAYOUTS)
def test_only_tensors_of_one_dense_layout_are_fused(kind, of_tensor, of_gradient):
    gradients = [[LAYOUTS[of_gradient](drawn(step))] for step in (1, 2, 3)]
    is_fused = assert_steps_as_torch(*KINDS[kind], lambda: [LAYOUTS[of_tensor](drawn(0))], gradients)
    assert is_fused == (of_tensor == of_gradient and of_tensor in ("usual", "channels last"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tensor_may_get_its_first_gradient_late(kind):
    gradients = [[None, None], [drawn(1), None], [drawn(2), drawn(3)], [None, drawn(4)], [drawn(5), drawn(6)]]
    assert assert_steps_as_torch(*KINDS[kind], lambda: [drawn(0), drawn(7)], gradients)


OWN_OPTIMIZERS = {
    "dampened": partial(torch.optim.SGD, momentum=0.8, dampening=0.3, maximize=True),
    "nesterov": partial(torch.optim.SGD, nesterov=True, **MOMENTUM),
    "amsgrad": partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "tensor betas": partial(torch.optim.Adam, betas=(torch.tensor(0.5), torch.tensor(0.9))),
    "adamw": partial(torch.optim.AdamW, eps=0.1),
}


def fused_in_each_step(make, gradients, before=lambda optimizer: None):
    """Steps an optimiser as a user's own loop would, and holds it to what the same loop gives outside fedsim."""
    tensors, optimizers, fused = [[drawn(0)], [drawn(0)]], [], []
    for own, block in zip(tensors, (fusing_steps, nullcontext), strict=True):
        optimizers.append(optimizer := make(own, lr=LR))
        optimizer.register_step_post_hook(lambda one, *_: fused.append(bool(one.param_groups[0].get("fused"))))
        before(optimizer)
        with block():
            take_steps(optimizer, own, [[one.clone() for one in step] for step in gradients])
    ours, plain = (optimizer.state_dict() for optimizer in optimizers)
    torch.testing.assert_close((tensors[0], ours["state"]), (tensors[1], plain["state"]))
    assert ours["param_groups"] == plain["param_groups"] and not any(fused[len(gradients) :])
    return fused[: len(gradients)]


@pytest.mark.parametrize("kind", OWN_OPTIMIZERS)
def test_an_own_loops_optimiser_is_fused_where_its_gradients_allow(kind):
    gradients = [[drawn(1)], [LAYOUTS["transposed"](drawn(2))], [drawn(3)]]
    assert fused_in_each_step(OWN_OPTIMIZERS[kind], gradients) == [True, False, True]


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.Adam, foreach=False),
        partial(torch.optim.Adam, fused=False),
        type("Mine", (torch.optim.Adam,), {}),
        torch.optim.RMSprop,
    ],
    ids=range(4),
)
def test_an_own_choice_of_kernel_or_optimiser_is_left_alone(make):
    assert fused_in_each_step(make, [[drawn(1)]]) == [False]


def test_an_optimiser_whose_hook_replaces_the_gradients_is_left_alone():
    def transpose(optimizer, *_):
        (tensor,) = optimizer.param_groups[0]["params"]
        tensor.grad = LAYOUTS["transposed"](tensor.grad)

    fused = fused_in_each_step(torch.optim.Adam, [[drawn(1)]], lambda one: one.register_step_pre_hook(transpose))
    assert fused == [False]


def test_weight_decay_alone_is_fused():
    decay, gradients = {"weight_decay": 0.1}, [[drawn(1)], [drawn(2)]]
    assert assert_steps_as_torch(decay, partial(torch.optim.SGD, **decay), lambda: [drawn(0)], gradients)


def test_sparse_gradients_have_momentum():
    gradients, momentum = [[drawn(1).to_sparse()], [drawn(2).to_sparse()]], {"momentum": 0.9}
    assert not assert_steps_as_torch(momentum, partial(torch.optim.SGD, **momentum), lambda: [drawn(0)], gradients)


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_is_not_fused(kind):
    assert not assert_steps_as_torch(*KINDS[kind], lambda: [drawn(0).bfloat16()], [[drawn(1).bfloat16()]] * 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["usual", "transposed"])
def test_it_goes_on_from_the_state_of_an_unfused_optimizer(kind, layout):
    (train, make), plain = KINDS[kind], drawn(0)
    take_steps(usual := make([plain], LR), [plain], [[drawn(1)]])
    kept = {key: LAYOUTS[layout](one.clone()) if one.ndim else one.clone() for key, one in usual.state[plain].items()}
    ours, state = plain.clone(), {KEPT_OPTIMIZER: {"": {"w": (SHAPE, kept)}}}
    with optimizing({"w": ours}, TrainSettings(keep_optimizer=True, **train), state, LR) as optimizer:
        take_steps(optimizer, [ours], [[drawn(2)]])
    take_steps(usual, [plain], [[drawn(2)]])
    torch.testing.assert_close(ours, plain)


def test_without_its_wrappers_a_step_still_clips():
    tensor = torch.zeros(2)
    with optimizing({"w": tensor}, TrainSettings(momentum=0.5, clip_norm=1.0), {}, 1.0) as optimizer:
        take_steps(Unwrapped(optimizer), [tensor], [[torch.tensor([3.0, 4.0])], [torch.tensor([0.0, 2.0])]])
    # The velocity is (0.6, 0.8), and then half of that + (0, 1).
    assert tensor.tolist() == pytest.approx([-0.6 - 0.3, -0.8 - 1.4], abs=1e-5)
