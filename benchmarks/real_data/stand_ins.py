"""Small data and models in the layouts that the scripts of public_scripts.py expect.

Each function writes at `path`. Pictures are the UCI digits, and text is the Shakespeare that comes
with pytorch/examples, whose checkout is in the folder `checkouts`.
"""

import json
import pickle
import shutil
import struct

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

PLAYS = "examples/distributed/minGPT-ddp/mingpt/data/input.txt"


def digits(count, size, start=0):
    """Pictures `[count, size, size]` and their labels. Noise keeps repeats distinct."""
    data = load_digits()
    small = (data.images * 15).astype(np.uint8)
    pictures = np.stack([Image.fromarray(each).resize((size, size)) for each in small])
    rows = np.arange(start, start + count) % len(pictures)
    noise = np.random.default_rng(start).integers(16, size=(count, size, size), dtype=np.uint8)
    return np.minimum(pictures[rows], 240) + noise, data.target[rows].astype(np.uint8)


def lines(checkouts, count):
    text = (checkouts / PLAYS).read_text().splitlines()
    return list(dict.fromkeys(line for line in text if len(line) > 30))[:count]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def mnist(path, checkouts, count=384):
    (raw := path / "MNIST/raw").mkdir(parents=True)
    for split, arrays in ("train", digits(count, 28)), ("t10k", digits(128, 28, start=1600)):
        for name, array in zip(("images-idx3", "labels-idx1"), arrays, strict=True):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + array.tobytes())


def mnist_of_full_length(path, checkouts):
    mnist(path, checkouts, count=60_000)


def picture_folders(path, checkouts):
    for split, count, start in ("train", 64, 0), ("val", 20, 1600):
        for number, (picture, label) in enumerate(zip(*digits(count, 40, start), strict=True)):
            (folder := path / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture).convert("RGB").save(folder / f"{number}.png")


def picture_tables(path, checkouts):
    """The layout of Stanford Cars: two Parquet files for each split."""
    from datasets import Dataset

    for split, count, start in ("train", 64, 0), ("test", 20, 1600):
        pictures, labels = digits(count, 40, start)
        table = Dataset.from_dict({"image": list(map(Image.fromarray, pictures)), "label": labels})
        for part in range(2):
            table.shard(2, part).to_parquet(path / f"data/{split}-{part:05}-of-00002.parquet")


def sine_waves(path, checkouts):
    phases = np.random.default_rng(0).integers(-80, 80, (12, 1))
    torch.save(np.sin((np.arange(20) + phases) / 4), path)


def citations(path, checkouts):
    """Cora's layout. Each digit is a paper, which cites the next one of its class."""
    path.mkdir()
    data, numbers = load_digits(), np.arange(1700)
    papers = np.column_stack([numbers, data.data[numbers] > 8, data.target[numbers]])
    order = np.argsort(papers[:, -1], kind="stable")
    np.savetxt(path / "cora.content", papers, "%d")
    np.savetxt(path / "cora.cites", np.column_stack([order[:-1], order[1:]]), "%d")


def text_files(path, checkouts):
    path.mkdir()
    text = lines(checkouts, 480)
    for name, part in ("train", text[:400]), ("valid", text[400:440]), ("test", text[440:]):
        (path / f"{name}.txt").write_text("\n".join(part) + "\n")


def characters(path, checkouts):
    path.mkdir()
    alphabet, ids = np.unique(list((checkouts / PLAYS).read_text()[:50_000]), return_inverse=True)
    ids[:45_000].astype(np.uint16).tofile(path / "train.bin")
    ids[45_000:].astype(np.uint16).tofile(path / "val.bin")
    (path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(alphabet)}))


def sentence_pairs(path, checkouts):
    """MRPC's layout. A pair is labelled 1 if its second line follows its first."""
    text = lines(checkouts, 500)
    rows = [
        {
            "idx": n,
            "sentence1": text[n],
            "sentence2": text[n + (1 if n % 2 else 99)],
            "label": n % 2,
        }
        for n in range(352)
    ]
    write_rows(path / "train.jsonl", rows[:320])
    write_rows(path / "validation.jsonl", rows[320:])
    (path / "README.md").write_text("---\nconfigs:\n- config_name: mrpc\n  data_dir: .\n---\n")


def completions(path, checkouts):
    text = lines(checkouts, 200)
    rows = [{"prompt": text[n], "completion": " " + text[n + 1]} for n in range(0, 200, 2)]
    write_rows(path / "train.jsonl", rows)


def instructions(path, checkouts):
    text = lines(checkouts, 200)
    rows = [{"instruction": text[n], "output": text[n + 1]} for n in range(0, 200, 2)]
    write_rows(path / "train.jsonl", rows)


def preferences(path, checkouts):
    """A line's true sequel is preferred to another line."""
    text = [" " + line for line in lines(checkouts, 200)]
    rows = [
        {"prompt": text[n], "chosen": text[n + 1], "rejected": text[n + 99]}
        for n in range(0, 96, 2)
    ]
    write_rows(path / "train.jsonl", rows)


def glue_metric(path, checkouts):
    shutil.copytree(checkouts / "evaluate/metrics/glue", path)


def tiny_gpt(path, checkouts):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokenizer = GPT2Tokenizer().train_new_from_iterator(lines(checkouts, 2000), 512)
    tokenizer.save_pretrained(path)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    sizes = {"n_positions": 256, "n_embd": 32, "n_layer": 2, "n_head": 2}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **sizes, **ends)).save_pretrained(path)


ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def tiny_bert(path, checkouts):
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    tokenizer = BertTokenizer().train_new_from_iterator(lines(checkouts, 2000), 512)
    tokenizer.save_pretrained(path)
    BertForMaskedLM(BertConfig(vocab_size=len(tokenizer), **ENCODER)).save_pretrained(path)


def tiny_vit(path, checkouts):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(path)
    ViTModel(ViTConfig(image_size=32, patch_size=8, **ENCODER)).save_pretrained(path)
