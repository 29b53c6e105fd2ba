"""Small random vision-language models, and questions about small images for them. Nothing is downloaded."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedsim.clients.multimodal import families
from fedsim.common.randomness import keyed_globals

from tiny_language import write_rows
from tiny_models import WORDS

_TEMPLATE = (
    "<start> {% for m in messages %}{{ m.role }} {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> : {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_MARKS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")
_QWEN_MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
_folder = tempfile.TemporaryDirectory()


@cache
def tiny_vlm(family="llava", width=16, side=8):
    """A model's folder. An image of `side` 8, or each of its tiles, is four tokens.

    For Qwen-VL, each 4 x 4 pixels are a token.
    """
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    transformers.logging.disable_progress_bar()
    marks = _QWEN_MARKS if family in QWENS else _MARKS
    words = ["<pad>", "<unk>", "<start>", "<end>", *WORDS, *marks]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "unk_token", "bos_token", "eos_token"), words, strict=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=marks, **special)
    shape = {"num_attention_heads": 2, "intermediate_size": 24, "initializer_range": 0.2}
    text = shape | {"model_type": "llama", "hidden_size": width, "num_hidden_layers": 3, "vocab_size": len(words)}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "max_position_embeddings": 64}
    vision = shape | {"hidden_size": 8, "num_hidden_layers": 1, "image_size": side}
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=side)
        processor = transformers.LlavaProcessor(
            images, tokenizer, 4, "default", _TEMPLATE, num_additional_image_tokens=1
        )
        options = {"vision_config": vision | {"patch_size": 4}, "vision_feature_layer": -1}
    elif family in QWENS:
        images = transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=2**20)
        template = _TEMPLATE.replace("<image>", "".join(marks[:3]))
        processor = families.FAMILIES[family].processor_class()(images, tokenizer, chat_template=template)
        text, options = _as_qwen(family, text, shape)
    else:
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 8})
        processor = transformers.Idefics3Processor(images, tokenizer, 4, _TEMPLATE)
        options = {"vision_config": vision | {"patch_size": 2}, "scale_factor": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, text_config=text, **options)
    config.image_token_id, path = words.index(marks[family in QWENS]), Path(_folder.name, f"{family}-{width}-{side}")
    with keyed_globals(0, "tiny model"):
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    processor.save_pretrained(path)
    return str(path)


def _as_qwen(family, text, shape):
    """Qwen2.5-VL's tower gets windows of 2 x 2 tokens, which reorder them, and Qwen3-VL's two DeepStack layers."""
    width, tower = text["hidden_size"], shape | {"depth": 2, "num_heads": 2, "patch_size": 2, "hidden_size": 8}
    text = text | {"model_type": f"{family}_text", "num_key_value_heads": 1}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    if family == "qwen2_vl":
        tower |= {"embed_dim": 8, "hidden_size": width}
    elif family == "qwen2_5_vl":
        tower |= {"out_hidden_size": width, "window_size": 8, "fullatt_block_indexes": [1]}
    else:
        tower |= {"out_hidden_size": width, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        text["head_dim"] = width // 2
    return text, {"vision_config": tower}


def picture_rows(images=3):
    """Two questions of unequal length about each image, which is a file and not always square."""
    rng, rows = np.random.default_rng(0), []
    Path("images").mkdir(exist_ok=True)
    for number in range(images):
        Image.fromarray(rng.integers(256, size=(12 - 6 * (number % 2), 12, 3), dtype=np.uint8)).save(
            name := f"images/{number}.png"
        )
        rows += [
            {"image": name, "question": "say one", "answer": WORDS[number % 3]},
            {"image": name, "question": "say two again", "answer": f"{WORDS[3 + number % 3]} yes"},
        ]
    return rows


def answering(client, model, rows=None, **changes):
    """One client that takes a step a round on all its rows, in float64."""
    return {
        "rounds": 2,
        "data": {"source": write_rows("rows.jsonl", rows or picture_rows()), "test": 0},
        "partition": {"name": "iid", "clients": 1},
        "model": model,
        "train": {"optimizer": "adam", "lr": 0.02, "batch_size": "full"},
        "client": client,
        "evaluate": {"every": 0},
        "runtime": {"precision": "float64"},
    } | changes


def in_transformers(path, tiles=None, **options):
    """A model and its processor, as transformers loads them. Qwen's processor lacks only its part for video."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    processor = families.FAMILIES[AutoConfig.from_pretrained(path).model_type].processor_class().from_pretrained(path)
    if tiles is not None:
        processor.image_processor.do_image_splitting = tiles
    return AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float64, **options), processor


def plain_inputs(processor, row):
    """The row with its answer as the processor gives it, and the answer's tokens."""
    parts = [{"type": "image"}, {"type": "text", "text": row["question"]}]
    prompt = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    inputs = processor(text=f"{prompt} {row['answer']}", images=[Image.open(row["image"])], return_tensors="pt")
    return inputs.to(torch.float64), torch.tensor(processor.tokenizer(f"{row['answer']} <end>")["input_ids"])
