"""Tokens a second of `decode` in int8, against CTranslate2 called directly on the same weights.

Ours goes from text to text, and has its model converted before the clock starts. The peer gets and
gives tokens, with its own defaults. Neither gives scores, as the command
gives none unless asked. The weights are random, and never choose EOS.

Given a run of a language model and a file of its text, it times `decode` with and without the flag
on the starts of 2,000 lines.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import glassrun
from glassrun._recipes.text.layers import Stack
from glassrun._recipes.text.networks import AttentionLM
from glassrun._tasks.decoding import engine

SIZE, GIVEN, NEW, TURNS = 10_001, 15, 48, 7
WORDS = glassrun.Vocabulary(["<pad>", "<EOS>", *(f"w{n}" for n in range(2, SIZE))])


def compare(model, peer, batch_size, beam_size):
    rows = torch.randint(2, SIZE, (max(16, 2 * batch_size), GIVEN)).tolist()
    lines = [WORDS.decode(row) for row in rows]
    prompts = [["<EOS>", *line.split()] for line in lines]
    shared = {"beam_size": beam_size, "batch_size": batch_size, "max_new_tokens": NEW}

    def ours(precision="int8"):
        options = glassrun.DecodeOptions(**shared, precision=precision, scores=False)
        found = glassrun.decode(model, WORDS, lines, options=options)
        return sum(len(best.text.split()) - GIVEN for (best,) in found)

    def theirs():
        options = {"beam_size": beam_size, "max_length": NEW, "include_prompt_in_result": False}
        batches = (prompts[at : at + batch_size] for at in range(0, len(rows), batch_size))
        found = (one for batch in batches for one in peer.generate_batch(batch, **options))
        return sum(len(one.sequences_ids[0]) for one in found)

    def rate(run):
        start = time.perf_counter()
        assert run() == len(rows) * NEW
        return len(rows) * NEW / (time.perf_counter() - start)

    _, *turns = [(rate(ours), rate(theirs)) for _ in range(1 + TURNS)]
    medians = map(statistics.median, (*zip(*turns, strict=True), [a / b for a, b in turns]))
    return *medians, rate(lambda: ours(None))


def on_prompts(run_dir, path):
    run = glassrun.Run(run_dir)
    model, vocabulary = run.load(), glassrun.Vocabulary.load(run.data.assets)
    lines = [line.split() for line in glassrun.read_lines(path)][:2000]
    prompts = [" ".join(words[: (len(words) + 1) // 2]) for words in lines]

    def seconds(**options):
        start, options = time.process_time(), glassrun.DecodeOptions(**options, scores=False)
        found = glassrun.decode(model, vocabulary, prompts, options=options)
        return sum(len(best.text.split()) for (best,) in found), time.process_time() - start

    for case in ({"max_new_tokens": 48}, {}, {"temperature": 1}, {"top_p": 0.9}):
        (words, plain), (others, quick) = seconds(**case), seconds(**case, precision="int8")
        print(
            f"{case}: {words:,} words in {plain:.1f} s of CPU, and in int8 "
            f"{others:,} in {quick:.1f} s: {plain / quick:.2f}"
        )


def main():
    torch.manual_seed(0)
    model = AttentionLM(SIZE, Stack(3, 192, 768, 4, 0.0), dropout=0.0, context=96).eval()
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.02)
    model.output_bias.data[:2] = -100
    with tempfile.TemporaryDirectory() as folder:
        engine.write_model(model, Path(folder), WORDS.tokens, WORDS.eos_id)
        peer = engine.load_model(Path(folder), False, "int8")
    print(f"{'batch':>6}{'beam':>6}{'int8':>10}{'peer':>10}{'ratio':>7}{'no flag':>10}")
    for batch_size, beam_size in ((1, 1), (1, 4), (32, 1), (32, 4)):
        ours, theirs, ratio, plain = compare(model, peer, batch_size, beam_size)
        print(f"{batch_size:6}{beam_size:6}{ours:10,.0f}{theirs:10,.0f}{ratio:7.2f}{plain:10,.0f}")


if __name__ == "__main__":
    on_prompts(*sys.argv[1:]) if sys.argv[1:] else main()
