"""A GPT-2 of 0.4 million parameters, for experiments that need many runs. It trains on IMDB in about a CPU minute."""

import os
import re
from collections import Counter
from pathlib import Path

import pandas as pd
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from fedsim.clients.language.openings import openings
from fedsim.toolkit.pretrained import quietly
from fedsim.toolkit.randomness import keyed_globals

WORDS, WIDTH, LAYERS, CONTEXT = 2000, 96, 2, 80
STEPS, BATCH, RATE = 700, 16, 4e-3


def words_of(text: str) -> list[str]:
    return re.findall(r"[a-z]+|[,.]", text.replace("<br />", " ").lower())


def small_language_model(folder: Path) -> str:
    """Its folder. A token is a word, a comma or a full stop, and rarer words are left out of its text."""
    if (folder / "model.safetensors").exists():
        return str(folder)
    text = words_of(" ".join(pd.read_csv(Path(os.environ["FEDSIM_DATA"], "imdb/train.csv.gz"))["text"]))
    asked = words_of(" ".join(row["prompt"] for rows in openings().values() for row in rows))
    common = [word for word, _ in Counter(text).most_common(WORDS)]
    vocabulary = {word: number for number, word in enumerate(dict.fromkeys(["<unk>", "<end>", *common, *asked]))}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    windows = torch.tensor([vocabulary[word] for word in text if word in vocabulary]).unfold(0, CONTEXT, 1)
    shape = {"vocab_size": len(vocabulary), "n_positions": CONTEXT, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4}
    shape |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 1}
    with keyed_globals(0, "small language model"), quietly():
        network = GPT2LMHeadModel(GPT2Config(**shape, activation_function="gelu_pytorch_tanh"))
        optimizer = torch.optim.AdamW(network.parameters(), RATE)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, RATE, STEPS, pct_start=0.1)
        for _ in range(STEPS):
            ids = windows[torch.randint(len(windows), (BATCH,))]
            optimizer.zero_grad()
            (loss := network(ids, labels=ids).loss).backward()
            optimizer.step()
            schedule.step()
        print(f"{network.num_parameters():,} parameters, and a last loss of {loss.item():.2f} nats a token")
        PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="<end>").save_pretrained(folder)
        network.save_pretrained(folder)
    return str(folder)
