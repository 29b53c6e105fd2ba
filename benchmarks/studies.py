"""A standing server and three sites on loopback, over 50 studies: python benchmarks/studies.py

It gives each machine's memory and open files between two studies, and how long a study takes. It fails if any grows.
"""

import statistics
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from standing import FEDAVG, PRIVATE, SERVER, approve, at_site, enrol, submit, until

from deploying import SITES, Machines, write_rows

STUDIES, MOST_GROWTH = 50, 1.02
STATISTIC = {"data": FEDAVG["data"], "partition": "site"}
KINDS = {
    "describe": STATISTIC | {"strategy": "describe"},
    "glm": STATISTIC | {"strategy": "glm"},
    "fedavg": FEDAVG,
    "dp-sgd": PRIVATE,
    "own": FEDAVG | {"strategy": "./own.py:Own"},
}
OWN = "from fedsim.strategies import FedAvg\nBALLAST = bytearray(50_000_000 + {})\nclass Own(FedAvg): pass\n"


def held(process_id: int) -> tuple[float, int]:
    """The megabytes and open files of a machine's processes together."""
    family = [parent := psutil.Process(process_id), *parent.children(recursive=True)]
    return sum(each.memory_info().rss for each in family) / 1e6, sum(each.num_fds() for each in family)


def run(number: int) -> tuple[str, float]:
    """The study's kind, and the seconds from its submission until its report is there."""
    kind, name = list(KINDS)[number % len(KINDS)], f"study-{number}"
    Path("own.py").write_text(OWN.format(number))
    submit(name, KINDS[kind])
    started = time.monotonic()
    if kind == "own":
        approve(name)
    until((outcome := Path(SERVER, "submitted", name, "outcome.json")).exists, 300)
    seconds = time.monotonic() - started
    assert "finished" in outcome.read_text(), outcome.read_text()
    for site in SITES:
        until(lambda site=site: at_site(site, name)["state"] == "finished")
    return kind, seconds


def main() -> bool:
    write_rows(), enrol(limits="approve: built-in")
    running, samples, seconds = Machines(), {}, {kind: [] for kind in KINDS}
    try:
        running.start("server", "server", SERVER)
        for site in SITES:
            running.site(site)
        for number in range(STUDIES):
            kind, taken = run(number)
            seconds[kind].append(taken)
            if (number + 1) % 10 == 0:
                time.sleep(2)
                samples[number + 1] = {name: held(process.pid) for name, process in running.running.items()}
                print(
                    number + 1,
                    *(f"{name} {mb:.0f} MB, {files} files;" for name, (mb, files) in samples[number + 1].items()),
                )
    finally:
        for name in list(running.running):
            running.kill(name)
    print(*(f"{kind}: {statistics.median(own):.1f} s;" for kind, own in seconds.items()))
    first, last = samples[10], samples[STUDIES]
    return all(last[name][0] <= MOST_GROWTH * mb and last[name][1] <= files + 2 for name, (mb, files) in first.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        sys.exit(not main())
