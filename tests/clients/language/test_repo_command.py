"""The command that adds behaviour log-probabilities to a user's pairs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from fedsim.clients.language.repo.__main__ import main
from fedsim.clients.language.repo.pairs import read_pairs

from support import federation_of
from tiny_language import plain_log_probs, tuning, write_rows
from tiny_models import WORDS, tiny_model

START, END = 2, 3
PAIR = {"prompt": "say one", "chosen": "red green", "rejected": "cat"}


def ids(text):
    return [4 + WORDS.index(word) for word in text.split()]


def in_transformers(architecture, prompt, response, temperature=1.0):
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).eval()
    with torch.no_grad():
        return pytest.approx(plain_log_probs(network, prompt, response, temperature).tolist(), abs=1e-4)


def exit_code(*words, pairs="pairs.jsonl", out="out.jsonl"):
    with pytest.raises(SystemExit) as stop:
        main(["logps", pairs, out, "--model", tiny_model("llama"), *words])
    return stop.value.code


def scored(rows, *words):
    write_rows("pairs.jsonl", rows)
    assert exit_code(*words) == 0
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_the_values_are_the_writers_at_its_temperature():
    (row,) = scored([PAIR], "--writer", tiny_model("gpt2"), "--temperature", "0.7")
    assert row["chosen_logps"] == in_transformers("gpt2", ids("say one"), [*ids("red green"), END], 0.7)
    assert row["rejected_logps"] == in_transformers("gpt2", ids("say one"), [*ids("cat"), END], 0.7)


def test_chat_puts_the_prompt_in_the_template():
    (row,) = scored([PAIR], "--writer", tiny_model("llama"), "--chat")
    prompt = [START, *ids("user say one"), END, *ids(":"), START, *ids("assistant")]
    assert row["rejected_logps"] == in_transformers("llama", prompt, [*ids("cat"), END])


def test_each_response_is_scored_by_the_writer_of_its_label():
    labelled = PAIR | {"chosen_model": "Big", "rejected_model": "small"}
    (row,) = scored([labelled], "--writer", f"big={tiny_model('llama')}", "--writer", f"small={tiny_model('gpt2')}")
    assert row["chosen_logps"] == in_transformers("llama", ids("say one"), [*ids("red green"), END])
    assert row["rejected_logps"] == in_transformers("gpt2", ids("say one"), [*ids("cat"), END])


def test_a_pair_with_an_unknown_writer_is_left_for_repo_det(capsys):
    labelled = PAIR | {"chosen_model": "closed", "rejected_model": "small"}
    assert scored([labelled], "--writer", f"small={tiny_model('gpt2')}") == [labelled]
    assert "1 have a response whose label has no --writer" in capsys.readouterr().out


def test_values_that_were_stored_at_sampling_are_kept():
    stored = PAIR | {"chosen_logps": [-1.0, -2.0, -3.0], "rejected_logps": [-4.0, -5.0]}
    assert scored([stored, PAIR], "--writer", tiny_model("gpt2"))[0] == stored


def test_a_response_beyond_the_writers_length_is_scored_in_stretches():
    (row,) = scored([PAIR | {"chosen": "red blue " * 35}], "--writer", tiny_model("gpt2"))
    # The writer takes 64 tokens: the prompt's 2 and 62 more. The last 9 follow the two ends of those, 27 and 28 long.
    whole = [*ids("say one"), *ids("red blue " * 35), END]
    assert row["chosen_logps"][:62] == in_transformers("gpt2", whole[:2], whole[2:64])
    assert row["chosen_logps"][62:] == in_transformers("gpt2", whole[:27] + whole[36:64], whole[64:])


def with_tokenizer(old, new, file):
    folder = shutil.copytree(tiny_model("gpt2"), Path("writer"))
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    return "writer"


def test_the_end_of_a_response_is_the_writers_own_end_token():
    (row,) = scored([PAIR], "--writer", with_tokenizer('"<end>"', '"<start>"', "tokenizer_config.json"))
    assert row["rejected_logps"] == in_transformers("gpt2", ids("say one"), [*ids("cat"), START])


def test_the_client_reads_what_the_command_wrote_from_a_csv():
    pd.DataFrame([PAIR | {"chosen": '{"red":1}'}]).to_csv("pairs.csv", index=False)
    assert exit_code("--writer", tiny_model("gpt2"), pairs="pairs.csv") == 0
    row = json.loads(Path("out.jsonl").read_text())
    federation = federation_of(tuning("repo", [row]))
    (pair,) = read_pairs(federation.partition.dataset.train.cells, federation.client.adapted.encoder, False)
    assert (row["chosen"], pair.behaviour) == ('{"red":1}', (row["chosen_logps"], row["rejected_logps"]))


def test_a_writer_with_another_tokenizer_is_refused(capsys):
    write_rows("pairs.jsonl", [PAIR])
    assert exit_code("--writer", with_tokenizer('"red"', '"pink"', "tokenizer.json")) == 2
    assert "has other tokens than" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "files", "message"),
    [
        (["--writer", "./a", "--writer", "./b"], {}, "are given for the same responses"),
        (["--writer", "big=./a"], {}, "has no chosen_model or rejected_model 'big'"),
        (["--writer", "./a"], {}, "a: there is no such folder"),
        (["--writer", "./a", "--temperature", "0"], {}, "--temperature: it must be 0.01 or more"),
        (["--writer", "./a", "--device", "abacus"], {}, "--device: abacus cannot be used"),
        (["--writer", "./a"], {"out": "pairs.jsonl"}, "pairs.jsonl: it exists"),
        (["--writer", "./a"], {"out": "out.csv"}, "End its name with .jsonl"),
        (["--writer", "./a"], {"out": "absent/out.jsonl"}, "absent is not a folder"),
        (["--writer", "./a"], {"pairs": "absent.csv"}, "absent.csv: there is no such file"),
    ],
)
def test_bad_input_gets_one_error(words, files, message, capsys):
    write_rows("pairs.jsonl", [PAIR])
    assert exit_code(*words, **files) == 2
    assert message in capsys.readouterr().err
