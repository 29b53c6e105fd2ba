"""Simulated bad clients, for measuring a defence.

No site runs this code. A simulation alters the bad clients' rows before it starts, and their updates once they arrive.
"""

from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from fedsim.common.errors import SettingError
from fedsim.common.exhibits import Cell, Exhibit, Note
from fedsim.common.parts import WEIGHTS, Weights, as_vector, from_vector, map_tensors, own, parameters_in
from fedsim.common.randomness import stream
from fedsim.core.client import Client
from fedsim.core.replies import PartialAggregate, with_updates
from fedsim.core.round import Request, Round, Send
from fedsim.core.spec import MethodSpec
from fedsim.data.federated import Dataset, Partition, Rows
from fedsim.data.labels import class_number
from fedsim.scenario.transforms import AttackSettings
from fedsim.transforms.soundness import require_one_model, require_updates
from fedsim.transforms.transform import BuiltIn

_STAMPED_SHARE = 0.5
_DEEDS = {
    "sign-flip": "sent their update times -{scale:g}",
    "noise": "sent Gaussian noise of standard deviation {scale:g} instead of their update",
    "little-is-enough": "sent the cohort's mean update, minus z standard deviations in every value",
    "label-flip": "trained on labels in reverse order, and sent their update times {scale:g}",
    "backdoor": "stamped a bright square on half of their images, gave those the label {target!r}, and sent their "
    "update times {scale:g}. backdoor_success is the share of stamped test images of other classes that get that label",
}


def choose_bad(settings: AttackSettings, partition: Partition) -> set[str]:
    """Pick the bad clients. A larger share keeps the same ones and adds more."""
    clients = partition.clients
    count = int(settings.share * len(clients) + 0.5)
    if settings.share and not count:
        raise SettingError("attack.share", f"{settings.share:g} of {len(clients)} clients is none of them. Raise it.")
    return {
        clients[index] for index in stream(partition.seed, "bad clients").permutation(len(clients))[:count].tolist()
    }


def poisoned(settings: AttackSettings, partition: Partition, spec: MethodSpec, inherited: set[str]) -> Partition:
    """The partition with the bad clients' training rows altered. The original, which runs may share, is not."""
    data, bad = partition.dataset, choose_bad(settings, partition)
    if settings.target is not None and settings.name != "backdoor" and "attack.target" not in inherited:
        raise SettingError("attack.target", f"{settings.name} has no such option. Remove it.")
    if settings.name not in ("label-flip", "backdoor"):
        return partition
    if spec.loads_own_data:
        problem = f"{settings.name} alters fedsim's rows, and a Flower app loads its own"
        raise SettingError("attack.name", f"{problem}. Choose an attack on the updates, such as sign-flip.")
    if not data.classes:
        raise SettingError("attack.name", f"{settings.name} needs classes, and the task has none. Choose another.")
    if data.train.held is not data.train:
        raise SettingError("attack.name", f"{settings.name} cannot alter rows that are read on demand. Choose another.")
    x, y = data.train.x, data.train.y.clone()
    rows = np.flatnonzero(np.isin(partition.train.owners, [partition.clients.numbers[client] for client in bad]))
    if settings.name == "label-flip":
        y[rows] = len(data.classes) - 1 - y[rows]
    else:
        if len(data.shape) != 3:
            raise SettingError(
                "attack.name", f"backdoor stamps images, and a row has shape {data.shape}. Choose another."
            )
        rows = rows[stream(partition.seed, "stamped rows").random(len(y))[rows] < _STAMPED_SHARE]
        x = x.clone()
        x[rows], y[rows] = stamped(x[rows], data), _target(settings, data)
    return partition.with_dataset(train=Rows(x, y))


def stamped(images: Tensor, data: Dataset) -> Tensor:
    """Add a square of each channel's brightest value to the top left corner: Gu et al. 2017 (arXiv:1708.06733)."""
    width, images = max(min(data.shape[1:]) // 7, 2), images.clone()
    images[..., :width, :width] = data.train.x.amax(dim=(0, 2, 3))[:, None, None]
    return images


def _target(settings: AttackSettings, data: Dataset) -> int:
    if settings.target is None:
        return 0
    text = str(settings.target).lower() if isinstance(settings.target, bool) else str(settings.target)
    return class_number(data.classes, text, "attack.target")


def little_enough(clients: int, bad: int) -> float:
    """Compute the z of Baruch et al. 2019 (arXiv:1902.06156): the largest shift that enough honest clients exceed."""
    honest, needed = clients - bad, max(clients // 2 + 1 - bad, 1)
    return max(NormalDist().inv_cdf((honest - needed) / honest), 0) if honest > needed else 0.0


class Attack(BuiltIn):
    name = "attack"

    def __init__(self, settings: AttackSettings, partition: Partition, client: Client) -> None:
        self._settings, self._data, self._scorer = settings, partition.dataset, client
        self._scale = 1.0 if settings.scale is None else settings.scale
        self._bad = choose_bad(settings, partition)

    def check(self, spec: MethodSpec) -> None:
        if self._settings.alters_updates:
            require_updates(spec, "attack")
        if self._settings.name == "backdoor":
            require_one_model(spec, self._scorer.model, "attack")

    def around(self, request: Request, send: Send) -> Iterator[PartialAggregate]:
        if not self._settings.alters_updates or WEIGHTS not in request.expected or not self._bad:
            yield from send(request)
            return
        round, chunks = request.round, send(request.reading_each())
        agreed = None
        if self._settings.name == "little-is-enough":
            agreed = self._agreed(chunks := list(chunks), round)
        for chunk in chunks:
            changes = dict(chunk.each.get(WEIGHTS, {}))
            for client in self._bad.intersection(changes):
                like = parameters_in(changes[client], round.buffers)
                forged = from_vector(self._forged(as_vector(like), client, round) if agreed is None else agreed, like)
                changes[client] = changes[client] | {name: forged[name].to(like[name].dtype) for name in like}
            yield with_updates(chunk, changes, request.expected)

    def conclude(self, round: Round) -> None:
        if self._settings.name == "backdoor":
            test, target = self._data.test, _target(self._settings, self._data)
            images = stamped(test.x[test.y != target], self._data)
            metrics = self._scorer.score(
                map_tensors(own, round.weights), Rows(images, torch.full((len(images),), target))
            )
            round.record(backdoor_success=metrics.get("accuracy", float("nan")))

    def describe(self, round: Round, client: str) -> dict[str, Cell]:
        return {"bad": int(client in self._bad)}

    def facts(self) -> dict[str, str]:
        return {"attack": f"{self._settings.name}, simulated at {len(self._bad):,} of the clients"}

    def report(self, round: Round) -> Sequence[Exhibit]:
        name = self._settings.name
        target = self._data.classes[_target(self._settings, self._data)] if name == "backdoor" else None
        deed = _DEEDS[name].format(scale=self._scale, target=target)
        text = f"Simulated bad clients: {len(self._bad):,} of {len(round.clients):,} {deed}. clients.csv marks them."
        return [Note(text)]

    def _forged(self, update: Tensor, client: str, round: Round) -> Tensor:
        if self._settings.name == "noise":
            update = torch.from_numpy(
                stream(round.seed, "bad noise", client, round.number).standard_normal(len(update))
            )
        return update * (-self._scale if self._settings.name == "sign-flip" else self._scale)

    def _agreed(self, chunks: list[PartialAggregate], round: Round) -> Tensor | None:
        """The update that all bad clients send. They are assumed to know every honest update."""
        updates: dict[str, Weights] = {}
        for chunk in chunks:
            updates |= chunk.each.get(WEIGHTS, {})
        if not updates:
            return None
        rows = torch.stack([as_vector(parameters_in(update, round.buffers)) for update in updates.values()])
        usual = little_enough(len(updates), len(self._bad.intersection(updates)))
        return rows.mean(dim=0) - (usual if self._settings.scale is None else self._scale) * rows.std(
            dim=0, correction=0
        )
