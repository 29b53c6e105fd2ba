"""Close neighbours of the recipes in recipes.py, to show that fedsim's speed is not peculiar to those.

    python benchmarks/neighbours.py [NAME ...] [--repeats 3]
    python benchmarks/neighbours.py --tool {loop,fedsim} [NAME ...]

Prints the seconds per round of fedsim and of a hand-written loop, measured as in speed_table.py. With --tool it runs
that one here, once, and prints JSON. The neighbours named `unbatched-*` and `own-loop-*` train one client at a time,
the latter in the loop's own `local_epoch` on fedsim's loader. `pure-loop-*` is that with `has_pure_hooks`. ROUNDS in
the environment sets the number of rounds.
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import recipes
import torch
from numpy.typing import NDArray
from recipes import LR, MOMENTUM, RECIPES, ROUNDS
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from turns import medians_in_turns, run_afresh

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


@dataclass(frozen=True)
class Neighbour:
    """The first seven fields are those of a recipe."""

    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    clients: int
    size: int
    batch: int
    train: dict[str, Any]
    extra: dict[str, Any]
    size_skew: float = 0.0
    """The standard deviation of the logarithm of the clients' sizes, whose mean stays `size`."""
    own_code: Callable[["Neighbour"], dict[str, Any]] | None = None
    """Gives overrides that name a user's classes. It is a function so that the loop's process never imports fedsim."""

    def rows(self) -> tuple[NDArray[Any], NDArray[Any]]:
        return recipes.rows(astuple(self))

    def sizes(self) -> list[int]:
        shares = np.random.default_rng(0).lognormal(0, self.size_skew, self.clients)
        edges = np.rint(shares.cumsum() / shares.sum() * self.clients * self.size)
        return np.diff(edges, prepend=0).astype(int).tolist()


def dense(*widths: int, norm: bool = False) -> Callable[[], nn.Module]:
    def network() -> nn.Module:
        layers: list[nn.Module] = [nn.Flatten()]
        for inner, outer in zip((784, *widths), widths, strict=False):
            layers.append(nn.Linear(inner, outer))
            if norm:
                layers.append(nn.BatchNorm1d(outer))
            layers.append(nn.ReLU())
        return nn.Sequential(*layers, nn.Linear(widths[-1], 10))

    return network


class Gated(nn.Module):
    """The `lstm` recipe's network with a GRU."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x.reshape(len(x), 40, 8))[0][:, -1])


class WideRecurrent(recipes.Recurrent):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 256, batch_first=True), nn.Linear(256, 10)


def local_epoch(neighbour: Neighbour, model: nn.Module, batches: Iterable[Any]) -> None:
    options, weights = dict(neighbour.train), list(model.parameters())
    kind, clip_norm = OPTIMIZERS[options.pop("optimizer", "sgd")], options.pop("clip_norm", None)
    optimizer = kind(weights, lr=LR, **options)
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(weights, clip_norm)
        optimizer.step()


def own_task(neighbour: Neighbour) -> dict[str, Any]:
    import fedsim

    class BatchMean(fedsim.Task):
        def loss(self, model: Any, batch: Any) -> Tensor:
            inputs, labels = batch
            return cross_entropy(model(inputs), labels)

    return {"data.task": BatchMean}


def own_loss(neighbour: Neighbour) -> dict[str, Any]:
    import fedsim

    class EachRow(fedsim.Client):
        def loss(self, weights: Any, batch: Any, instruction: Any, state: Any) -> Tensor:
            return cross_entropy(self.predict(weights, batch.x), batch.y, reduction="none")

    return {"client": EachRow}


def own_step(neighbour: Neighbour) -> dict[str, Any]:
    import fedsim

    class Watching(fedsim.Client):
        def after_each_step(self, weights: Any, instruction: Any, state: Any) -> None:
            """Having this hook keeps the client off the batched paths."""

    return {"client": Watching}


def own_loop(neighbour: Neighbour) -> dict[str, Any]:
    import fedsim

    class Looping(fedsim.ModuleClient):
        def fit(self, module: nn.Module, loader: Any) -> None:
            local_epoch(neighbour, module, loader)

    return {"client": Looping}


def own_pure_loop(neighbour: Neighbour) -> dict[str, Any]:
    return {"client": type("Pure", (own_loop(neighbour)["client"],), {"has_pure_hooks": True})}


def near(recipe: str, **changes: Any) -> Neighbour:
    return replace(Neighbour(*RECIPES[recipe]), **changes)


ONE_AT_A_TIME = ("momentum", "adam", "four-sites", "batchnorm", "lstm")
NEIGHBOURS = {
    "nesterov": near("momentum", train=MOMENTUM | {"nesterov": True}),
    "adamw": near("adam", train={"optimizer": "adamw", "weight_decay": 0.01}),
    "clip-momentum": near("momentum", train=MOMENTUM | {"clip_norm": 1.0}),
    "clip-adam": near("adam", train={"optimizer": "adam", "clip_norm": 1.0}),
    "narrow": near("momentum", build=dense(64)),
    "wide": near("momentum", build=dense(512, 512)),
    "batchnorm1d": near("momentum", build=dense(200, 200, norm=True)),
    "gru": near("lstm", build=Gated),
    "dp-sgd-cnn": near("dp-sgd", build=recipes.convolutions),
    "unequal-momentum": near("momentum", size_skew=0.7),
    "unequal-batchnorm": near("batchnorm", size_skew=0.7),
    "wide-lstm": near("lstm", build=WideRecurrent, clients=10),
    "own-task": near("momentum", own_code=own_task),
    "own-loss": near("momentum", own_code=own_loss),
    **{f"unbatched-{name}": near(name, own_code=own_step) for name in ONE_AT_A_TIME},
    **{f"own-loop-{name}": near(name, own_code=own_loop) for name in ONE_AT_A_TIME},
    **{f"pure-loop-{name}": near(name, own_code=own_pure_loop) for name in ONE_AT_A_TIME},
}


def run_loop(neighbour: Neighbour) -> list[float]:
    if "privacy" in neighbour.extra:
        return recipes.run_loop(astuple(neighbour)[:7])
    sizes, model = neighbour.sizes(), neighbour.build()
    x, y = (torch.from_numpy(array).split(sizes) for array in neighbour.rows())

    def one_round() -> None:
        start = {key: value.clone() for key, value in model.state_dict().items()}
        total = {key: torch.zeros_like(value) for key, value in start.items()}
        for inputs, labels, size in zip(x, y, sizes, strict=True):
            model.load_state_dict(start)
            order = torch.randperm(size).split(neighbour.batch)
            local_epoch(neighbour, model, ((inputs[chosen], labels[chosen]) for chosen in order))
            for key, value in model.state_dict().items():
                total[key].add_(value, alpha=size)
        model.load_state_dict({key: value / sum(sizes) for key, value in total.items()})

    return recipes.each_round(one_round)


def run_fedsim(neighbour: Neighbour) -> list[float]:
    import fedsim

    def loops_shares(labels: Any, rng: Any) -> NDArray[Any]:
        return np.repeat(np.arange(neighbour.clients), neighbour.sizes())

    x, y = neighbour.rows()
    # fedsim refuses settings that a user's own loop would not read.
    train = {} if neighbour.own_code in (own_loop, own_pure_loop) else {"optimizer": "sgd", "lr": LR, **neighbour.train}
    overrides = neighbour.own_code(neighbour) if neighbour.own_code else {}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/train.npz", x=x, y=y)
        np.savez(f"{folder}/test.npz", x=x[:100], y=y[:100])
        scenario = {
            "rounds": ROUNDS,
            "model": neighbour.build,
            "evaluate": {"every": 0},
            "data": {"source": f"{folder}/train.npz", "test": f"{folder}/test.npz"},
            "partition": loops_shares if neighbour.size_skew else {"name": "iid", "clients": neighbour.clients},
            "train": {"batch_size": neighbour.batch, **train},
            **neighbour.extra,
        }
        run = fedsim.run(scenario, overrides=overrides, out=f"{folder}/run", report=False)
        return list(run.history["seconds"][1:])


TOOLS = {"loop": run_loop, "fedsim": run_fedsim}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NEIGHBOURS)}")
    parser.add_argument("--tool", choices=TOOLS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    names = options.names or list(NEIGHBOURS)
    if unknown := [name for name in names if name not in NEIGHBOURS]:
        parser.error(f"there is no neighbour {unknown[0]}. Choose from {', '.join(NEIGHBOURS)}")
    if options.repeats < 1 or ROUNDS < 2:
        parser.error("--repeats must be at least 1, and ROUNDS at least 2")
    if options.tool:
        print(json.dumps({name: statistics.median(TOOLS[options.tool](NEIGHBOURS[name])) for name in names}))
        return
    turns = [(tool, partial(run_afresh, tool, [__file__, "--tool", tool, *names], ROUNDS)) for tool in TOOLS]
    print("| Neighbour | fedsim | A plain loop | Times the loop |\n|---|---|---|---|")
    for name, seconds in medians_in_turns(turns, options.repeats).items():
        print(
            f"| {name} | {seconds['fedsim']:.3f} | {seconds['loop']:.3f} | {seconds['loop'] / seconds['fedsim']:.2f} |"
        )


if __name__ == "__main__":
    main()
