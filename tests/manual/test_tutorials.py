"""The tutorials as written, from a wheel in an empty folder, with only the packages of a plain install."""

import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch

import fedsim

from installing import install_wheel
from reader import follow
from support import write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_reports")]


def test_a_new_strategy(installed):
    follow("tutorials/strategy", installed=installed)
    table = Path("results/table.tex").read_text()
    assert all(word in table for word in (r"\toprule", "FedAvg", "FedProx", "SCAFFOLD", "Remember"))
    assert len(fedsim.load("results").runs) == 4 * 3 * 4 and list(Path("results/figures").glob("*.pdf"))
    assert fedsim.load("runs/noniid").history["remembered"].is_monotonic_increasing


def test_from_a_plain_pytorch_loop(installed):
    follow("tutorials/pytorch-loop", installed=installed)
    federated, pooled = fedsim.load("fedavg"), fedsim.load("pooled")
    assert min(federated.metrics["accuracy"], pooled.metrics["accuracy"]) > 0.9
    torch.testing.assert_close(dict(torch.load("federated.pt")), federated.weights)


def test_four_hospitals(tmp_path_factory):
    follow("tutorials/hospitals", installed=install_wheel(tmp_path_factory.mktemp("wheel"), "onnx"))
    assert pd.read_csv("cohort/table1.csv")["overall"][0] == 569
    assert fedsim.load("run").model_sha256 == fedsim.load("fit").model_sha256
    assert pd.read_csv("run/coefficients.csv").set_index("term")["ratio_low"]["mean radius"] > 1
    assert fedsim.load("tested").intervals["auc"][0] > 0.9 and len(fedsim.load("folds").runs) == 2 * 5
    assert set(pd.read_csv("tested/joining.csv")["client"]) == {"north", "east", "south", "west"}
    assert 3.9 < fedsim.load("private").metrics["epsilon"] <= 4
    predicted = pd.read_csv("predictions.csv")
    assert (predicted["prediction"] == pd.read_csv("sites/north.csv")["diagnosis"]).mean() > 0.8
    assert pd.read_csv("from_onnx.csv")["p_malignant"].tolist() == pytest.approx(predicted["p_malignant"], abs=1e-5)


def test_a_language_model_for_each_site(installed):
    *_, by_fedsim, by_peft = follow("tutorials/adapters", installed=installed).printed.splitlines()
    assert by_fedsim.removesuffix(",") == by_peft == "Bring the keyboard to the desk in Oslo."  # its flag is empty


MISSING = """
    import fedsim, numpy
    from fedsim.clients.multimodal.audio_watermark import find_clusters
    from fedsim.scenario.json_schema import scenario_schema

    scenario_schema()  # it imports every method
    for attempt in [
        lambda: fedsim.run("noniid", overrides=["runtime=ray"]),
        lambda: fedsim.run("noniid", callbacks=["tensorboard"]),
        lambda: fedsim.run("noniid", callbacks=["mlflow"]),
        lambda: fedsim.run("noniid", callbacks=["wandb"]),
        lambda: fedsim.compare("noniid", overrides=["compare.search.space.train.lr=[0.1, 0.3]"]),
        lambda: fedsim.run("noniid", overrides=["strategy=local-xai"]),
        lambda: fedsim.run("papers/branch-and-cut", overrides=["data.source=a.mps"]),
        lambda: find_clusters(numpy.ones((2, 2), int), algorithm="leiden"),
        lambda: __import__("fedsim.clients.optimization.sarl.environment"),
        lambda: fedsim.run("papers/fedtreelora", overrides={"model": {"path": "MODEL", "bits": 8}}),
    ]:
        try:
            attempt()
        except fedsim.InputError as error:
            print(error)
"""


def test_each_missing_extra_names_its_install_command(installed):
    from tiny_models import tiny_model

    write("a.mps", "NAME a\nENDATA")
    script = write("missing.py", MISSING.replace("MODEL", tiny_model()))
    said = subprocess.check_output([installed / "python", "-E", script], text=True).splitlines()
    extras = ["ray", "tensorboard", "mlflow", "wandb", "search", "explain", "mps", "leiden", "gym", "quantize"]
    assert [line.rpartition("pip install ")[2] for line in said] == [f"'.[{extra}]'" for extra in extras]
    assert all('Run pip install "' in line for line in said)
