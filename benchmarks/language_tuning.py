"""RePO beyond its own comparison: python benchmarks/language_tuning.py EXPERIMENT FOLDER

    preferences   RePO and DPO on people's preferences between answers, with SmolLM2-135M

It needs qa_preferences/ under $FEDSIM_DATA, and takes the shortest rows, to suit one core.
Runs that FOLDER already holds are not repeated.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import fedsim

SMOLLM = {"model.path": "HuggingFaceTB/SmolLM2-135M"}
ALONE = {"compare.workers": 1, "runtime.threads": 1}


def real_rows(name: str, columns: list[str], count: int) -> pd.DataFrame:
    rows = pd.read_json(Path(os.environ["FEDSIM_DATA"], name), lines=True, dtype=False)
    return rows.loc[sum(rows[column].str.len() for column in columns).nsmallest(count).index]


def saved(rows: Any, path: Path) -> str:
    pd.DataFrame(rows).to_json(path, orient="records", lines=True)
    return str(path)


def compare(scenario: dict[str, Any], arms: dict[str, Any], metric: str, folder: Path) -> Any:
    scenario = scenario | {"compare": {"arms": arms, "seeds": [0], "metric": metric}}
    comparison = fedsim.compare(scenario, folder, resume=True, overrides=ALONE)
    print(comparison.cells.set_index("arm").filter(regex="^(?!client_|row_|worst_)").T.to_string())
    return comparison


def check_in_peft(run: fedsim.Run, text: str) -> None:
    """The exported adapter in plain peft, against fedsim's own model."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    folder = run.path / "adapters" / "global"
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    network = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        theirs = network(ids).logits[:, :-1]
        ours = run.model(torch.stack([ids, torch.ones_like(ids)], dim=1))
        with network.disable_adapter():
            base = network(ids).logits[:, :-1]
    gaps = [(theirs - other).abs().max() for other in (ours, base)]
    print(f"logits in peft: {gaps[0]:.1e} from fedsim's, and {gaps[1]:.1e} from the base model's")


def preferences(folder: Path) -> None:
    rows = real_rows("qa_preferences/pairs.jsonl.gz", ["chosen", "rejected"], 40)
    if not (scored := folder / "scored.jsonl").exists():
        # T5 wrote the answers, in other tokens. A model of the trained one's family stands in for it.
        models = ["--model", SMOLLM["model.path"], "--writer", "HuggingFaceTB/SmolLM2-135M-Instruct", "--chat"]
        words = ["logps", saved(rows, folder / "pairs.jsonl"), str(scored), *models]
        subprocess.run([sys.executable, "-m", "fedsim.clients.language.repo", *words], check=True)
    scenario = {
        "rounds": 1,
        "data": {"source": str(scored), "group": "question_id", "test": 0.35},
        "partition": {"clients": 1},
        "model": {"name": "pretrained", "path": SMOLLM["model.path"], "lora": {"dropout": 0.0}},
        "train": {"optimizer": "adamw", "lr": 5e-4, "batch_size": 4},
        "client": {"name": "repo", "chat": True},
    }
    comparison = compare(
        scenario, {"dpo": {"client.loss": "dpo"}, "repo": {}}, "ratio_accuracy", folder / "preferences"
    )
    check_in_peft([*comparison.runs.values()][-1], rows["prompt"].iloc[0])


if __name__ == "__main__":
    experiments: dict[str, Any] = {each.__name__: each for each in (preferences,)}
    if len(sys.argv) != 3 or sys.argv[1] not in experiments:
        sys.exit(__doc__)
    (where := Path(sys.argv[2]).resolve()).mkdir(parents=True, exist_ok=True)
    experiments[sys.argv[1]](where)
