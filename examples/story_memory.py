"""Draws which facts a DNC reads from its memory while it answers one question.

python examples/story_memory.py runs/babi "Mary went to the garden. Where is Mary?"
"""

import argparse
import re

import torch
from matplotlib.figure import Figure

import glassrun

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run_dir", help="A run of the set dnc_babi.")
parser.add_argument("story", help="Facts, and then one question.")
parser.add_argument("--output", default="memory.png")
arguments = parser.parse_args()
*facts, question = re.split(r"(?<=[.?!])\s+", arguments.story.strip())
if arguments.story.count("?") != 1 or "?" not in question:
    parser.error("The story must end with its only question.")

run = glassrun.Run(arguments.run_dir)
model = run.load()
words = run.data.features["facts"].shape[1]
vocabulary = glassrun.Vocabulary.load(run.data.assets)
sentences = torch.zeros(1, len(facts) + 1, words, dtype=torch.int64)
for row, text in zip(sentences[0], [*facts, question], strict=True):
    ids = vocabulary.encode(" ".join(re.findall(r"\w+", text.lower())))
    row[: len(ids)] = torch.tensor(ids)
with torch.no_grad(), glassrun.capture(model, "write_weights", "read_weights") as seen:
    logits = model(sentences[:, :-1], sentences[:, -1:], torch.tensor([[len(facts)]]))
answer = vocabulary.decode(logits[0, 0].argmax(-1)).replace(" ", ",")
print(answer)

writes = seen.stack("write_weights")[:, 0].numpy()  # [facts, slots]
reads = seen.stack("read_weights")[len(facts) :, 0].numpy()  # [question steps, heads, slots]
slots = writes.argmax(1)

figure = Figure(figsize=(9, 1.5 + 0.35 * len(facts)), layout="constrained")
figure.suptitle(f"{question} {answer}", parse_math=False)
left, *right = figure.subplots(1, 1 + reads.shape[1], sharey=True)
shown = {"cmap": "Blues", "vmin": 0, "vmax": 1, "aspect": "auto"}
left.imshow(writes[:, : slots.max() + 1], **shown)
left.set(title="Written to", xlabel="slot", xticks=sorted(set(slots)))
left.set_yticks(range(len(facts)), facts, parse_math=False)
for head, axes in enumerate(right):
    image = axes.imshow(reads[:, head, slots].T, **shown)
    axes.set(title=f"Its slot read by head {head + 1}", xlabel="step of the question")
    axes.set_xticks(range(len(reads)), map(str, range(1, len(reads) + 1)))
figure.colorbar(image, label="weight")
figure.savefig(arguments.output, dpi=100)
