"""A cluster in this process, for testing all of the `ray` runtime but Ray. Every value is pickled on its way."""

import io
import pickle
import sys
from collections import ChainMap
from contextlib import nullcontext
from dataclasses import dataclass, field

import cloudpickle
import pytest

from fedsim.runtimes import arrays
from fedsim.runtimes.ray import user_modules
from fedsim.runtimes.ray.cluster import Actor, WorkerLost

_REDUCERS = ChainMap(
    dict.fromkeys(arrays.KINDS, lambda value: (arrays.put_together, (arrays.take_apart(value),))),
    cloudpickle.Pickler.dispatch_table,
)


class _Pickler(cloudpickle.Pickler):
    dispatch_table = _REDUCERS


@dataclass(eq=False)
class Stored:
    content: bytes = b""
    buffers: list = field(default_factory=list)

    @classmethod
    def of(cls, value):
        file, buffers = io.BytesIO(), []
        _Pickler(file, buffer_callback=buffers.append).dump(value)
        return cls(file.getvalue(), [bytes(buffer) for buffer in buffers])  # read-only, as Ray's are

    def get(self):
        return pickle.loads(self.content, buffers=self.buffers)

    def __len__(self):
        return len(self.content) + sum(map(len, self.buffers))


@dataclass(eq=False)
class Call:
    actor: Actor
    method: str
    arguments: list
    result: Stored | None = None

    def get(self):
        if self.result is None:
            raise WorkerLost("its process or its node ended")
        return self.result.get()


class PretendCluster:
    """The newest worker always answers first, so results arrive out of order. `kills(call)` ends a worker."""

    address = "nowhere"

    def __init__(self):
        self.resources = [{"CPU": 2}, {"CPU": 1}]
        self.kills = lambda call: False
        self.started, self.dead, self.calls, self.puts, self.demands = [], [], [], [], []

    def nodes(self):
        return self.resources

    def put(self, value):
        self.puts.append(Stored.of(value))
        return self.puts[-1]

    def start(self, demand, is_stoppable):
        self.demands.append(demand)
        self.started.append(Actor())
        return self.started[-1]

    def dismiss(self, actor):
        self.dead.append(actor)

    def call(self, actor, method, *arguments):
        if method == "stop":
            return actor.stop()
        self.calls.append(
            Call(actor, method, [each if type(each) is Stored else Stored.of(each) for each in arguments])
        )
        return self.calls[-1]

    def first_of(self, calls, seconds):
        call = max(calls, key=lambda call: (call.method != "work", self.started.index(call.actor)))
        if call.actor not in self.dead:
            result = getattr(call.actor, call.method)(*(argument.get() for argument in call.arguments))
            if self.kills(call):
                self.dead.append(call.actor)
            else:
                call.result = Stored.of(result)
        return call

    @staticmethod
    def fetch(ref):
        return ref.get()

    def work(self):
        return [call for call in self.calls if call.method == "work"]


def pretend(monkeypatch):
    pretended = PretendCluster()
    for module in ("fedsim.runtimes.ray.runtime", "fedsim.comparison.on_ray"):
        monkeypatch.setattr(f"{module}.connected", lambda runtime, workers: nullcontext(pretended))
    monkeypatch.setattr("fedsim.runtimes.ray.cluster.find_spec", lambda name: True)
    monkeypatch.setattr(user_modules, "gather", dict)  # this process has them
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    return pretended


@pytest.fixture
def cluster(monkeypatch):
    return pretend(monkeypatch)
