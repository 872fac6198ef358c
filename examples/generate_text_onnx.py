"""Continues a prompt with an exported language model and ONNX Runtime alone.

glassrun export --run-dir runs/ptb --format onnx --output model.onnx
python examples/generate_text_onnx.py model.onnx "the company said" --temperature 0.8

It handles vocabularies of words or characters. Subwords also need the library `tokenizers`.
"""

import argparse
import json

import numpy as np
import onnxruntime

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("prompt", nargs="?", default="")
parser.add_argument("--tokens", type=int, default=40, help="the most to add")
parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

session = onnxruntime.InferenceSession(arguments.model)
settings = json.loads(session.get_modelmeta().custom_metadata_map["glassrun"])
vocabulary = settings.get("vocabulary", {})
if vocabulary.get("unit") not in ("words", "characters") or len(session.get_inputs()) > 1:
    parser.error("this example needs a language model of words or characters")

by_words = vocabulary["unit"] == "words"
ids = {token: number for number, token in enumerate(vocabulary["tokens"])}
pieces = arguments.prompt.split() if by_words else list(arguments.prompt)
# EOS ends each line, so it also stands before the first token.
tokens = [vocabulary["eos_id"], *(ids.get(piece, vocabulary["unk_id"]) for piece in pieces)]

random = np.random.default_rng(arguments.seed)
for _ in range(arguments.tokens):
    window = tokens[-(settings["context"] or len(tokens)) :]
    logits = session.run(None, {"tokens": np.array([window], np.int64)})[0][0, -1]
    if vocabulary["pad_id"] is not None:
        logits[vocabulary["pad_id"]] = -np.inf
    # The largest logit after adding Gumbel noise is a sample from the softmax.
    token = int((logits + arguments.temperature * random.gumbel(size=len(logits))).argmax())
    if token == vocabulary["eos_id"]:
        break
    tokens.append(token)
    pieces.append(vocabulary["tokens"][token])

print((" " if by_words else "").join(pieces))
