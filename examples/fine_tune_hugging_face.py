"""Fine-tune a Hugging Face language model on your text, and look inside one of its layers.

pip install transformers
python examples/fine_tune_hugging_face.py docs/*.md    # stop it and run it again: it resumes
glassrun board runs
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import glassrun

parser = argparse.ArgumentParser(description="Fine-tune a language model on text files.")
parser.add_argument("files", nargs="+")
parser.add_argument("--model", default="distilbert/distilgpt2", help="A hub's name, or a folder.")
parser.add_argument("--layer", default="transformer.h.0.mlp", help="The submodule to watch.")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--learning-rate", type=float, default=1e-4)
flags = parser.parse_args()
WINDOW = 64

tokenizer = AutoTokenizer.from_pretrained(flags.model)
lines = [line + "\n" for file in flags.files for line in glassrun.read_lines(file)]
ids = torch.tensor([token for line in tokenizer(lines).input_ids for token in line])
if len(ids) < 10 * WINDOW:
    parser.error(f"the text has {len(ids)} tokens, and needs at least {10 * WINDOW}")
windows = ids.unfold(0, WINDOW, WINDOW)
last_tenth = len(windows) * 9 // 10
train = glassrun.InputReader({"input_ids": windows[:last_tenth]}, batch_size=4)
held_out = glassrun.InputReader({"input_ids": windows[last_tenth:]}, batch_size=8)


def pretrained():
    return AutoModelForCausalLM.from_pretrained(flags.model, use_cache=False)


def loss(model, batch):
    return model(**batch, labels=batch["input_ids"])  # a mapping with "loss" in it


evaluator = glassrun.Evaluator(loss, held_out)
before = evaluator.run(pretrained())["loss"]
run = glassrun.Trainer(
    pretrained,
    loss,
    train,
    run_dir="runs/fine_tune",
    steps=flags.steps,
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=flags.learning_rate),
    schedule=glassrun.Schedule("linear", warmup=5),
    clip_norm=1.0,
    precision="auto",
    hooks={
        "eval": glassrun.every(20, evaluator),
        "probes": glassrun.every(10, glassrun.ProbeSummaries(flags.layer)),
    },
).run()

model = run.load(pretrained)
with glassrun.capture(model, flags.layer) as seen:
    after = evaluator.run(model)["loss"]
outputs = torch.cat(seen[flags.layer])  # one tensor for each batch
print(f"{flags.layer} gave {list(outputs.shape)}, with a deviation of {outputs.std():.3g}")
print(f"held-out perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} after")
