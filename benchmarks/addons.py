"""What each privacy option costs: the processor's seconds for a round of `scenarios/noniid.yaml`.

python benchmarks/addons.py
"""

import tempfile
import time

import fedsim

ROUNDS = 30
ARMS = {
    "none": {},
    "`level: client`": {"level": "client", "noise": 1.0},
    "`level: client`, `accountant: rdp`": {"level": "client", "noise": 1.0, "accountant": "rdp"},
    "`level: example`": {"level": "example", "noise": 1.0},
    "`level: example`, `accountant: rdp`": {"level": "example", "noise": 1.0, "accountant": "rdp"},
    "`secure_sum`": {"secure_sum": True},
}


class Clock(fedsim.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def round_ended(self, record: dict[str, object]) -> None:
        self.times.append(time.process_time())


def main() -> None:
    print("| `privacy` | CPU milliseconds a round |\n|---|---|")
    for name, privacy in ARMS.items():
        overrides = {
            "privacy": privacy,
            "rounds": ROUNDS,
            "evaluate.every": 0,
            "runtime.workers": 1,
            "runtime.threads": 1,
        }
        with tempfile.TemporaryDirectory() as folder:
            fedsim.run("noniid", folder, overrides=overrides, callbacks=[clock := Clock()], report=False)
        # The first round loads code, and the last one evaluates.
        print(f"| {name} | {1000 * (clock.times[-2] - clock.times[0]) / (ROUNDS - 2):.0f} |", flush=True)


if __name__ == "__main__":
    main()
