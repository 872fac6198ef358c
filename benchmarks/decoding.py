"""Tokens a second of glassrun.generate, against Hugging Face's generate on models of one shape.

Both have random weights in float32, use their key-value cache, and write the same number of
tokens: neither has an EOS. They take turns, and the ratio is the median over the turns.
"""

import argparse
import statistics
import time

import torch
import transformers

import glassrun
from glassrun._recipes.text.layers import Stack
from glassrun._recipes.text.networks import AttentionLM, Transformer

GIVEN = 16


def language_models(size, layers, width, filter_size, heads):
    stack = Stack(layers, width, filter_size, heads, 0.0)
    config = transformers.GPT2Config(
        vocab_size=size,
        n_layer=layers,
        n_embd=width,
        n_inner=filter_size,
        n_head=heads,
        activation_function="relu",
        bos_token_id=None,
        eos_token_id=None,
    )
    return AttentionLM(size, stack, dropout=0.0, context=None), transformers.GPT2LMHeadModel(config)


def translators(size, layers, width, filter_size, heads):
    shape = (layers, width, filter_size, heads, 0.0)
    stacks = Stack(*shape), Stack(*shape, reads_source=True)
    sides = {"layers": layers, "ffn_dim": filter_size, "attention_heads": heads}
    config = transformers.BartConfig(
        vocab_size=size,
        d_model=width,
        activation_function="relu",
        eos_token_id=None,
        forced_eos_token_id=None,
        **{f"{side}_{name}": sides[name] for side in ("encoder", "decoder") for name in sides},
    )
    ours = Transformer(size, *stacks, dropout=0.0, context=None)
    return ours, transformers.BartForConditionalGeneration(config)


SHAPES = {
    "attention_lm_quick": lambda: language_models(10_001, 3, 192, 768, 4),
    "attention_lm 6x128": lambda: language_models(10_001, 6, 128, 512, 8),
    "transformer_small": lambda: translators(8192, 2, 256, 1024, 4),
}


def compare(ours, theirs, batch_size, beam_size, new_tokens, repeats):
    """The median tokens a second of each, and the median of their ratio."""
    given = torch.randint(3, 8000, (batch_size, GIVEN))
    options = glassrun.DecodeOptions(
        beam_size=beam_size, batch_size=batch_size, max_new_tokens=new_tokens
    )
    translating = isinstance(ours, Transformer)
    prompts, sources = (
        ([[1]] * batch_size, given.tolist()) if translating else (given.tolist(), None)
    )

    def run_ours():
        found = glassrun.generate(ours, prompts, sources=sources, eos_id=None, options=options)
        return sum(len(hypotheses[0].ids) for hypotheses in found)

    @torch.inference_mode()
    def run_theirs():
        mask = torch.ones_like(given)
        found = theirs.generate(
            given, attention_mask=mask, num_beams=beam_size, max_new_tokens=new_tokens
        )
        return found[:, len(prompts[0]) :].numel()

    def rate(run):
        start = time.perf_counter()
        tokens = run()
        assert tokens == batch_size * new_tokens
        return tokens / (time.perf_counter() - start)

    _, *turns = [(rate(run_ours), rate(run_theirs)) for _ in range(1 + repeats)]
    return map(statistics.median, (*zip(*turns, strict=True), [a / b for a, b in turns]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--shape", choices=SHAPES, action="append")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    print(f"transformers {transformers.__version__}, {torch.get_num_threads()} thread(s)")
    print(f"{'shape':20}{'batch':>6}{'beam':>6}{'glassrun':>10}{'peer':>10}{'ratio':>7}")
    for name in flags.shape or SHAPES:
        ours, theirs = SHAPES[name]()
        # Projections that start at zero would make every step alike, and beams stand still.
        for weight in ours.parameters():
            if weight.ndim == 2:
                torch.nn.init.normal_(weight, std=0.02)
        for batch_size, beam_size in ((1, 1), (1, 4), (32, 1), (32, 4)):
            fast, slow, ratio = compare(
                ours.eval(), theirs.eval(), batch_size, beam_size, flags.new_tokens, flags.repeats
            )
            print(f"{name:20}{batch_size:6}{beam_size:6}{fast:10,.0f}{slow:10,.0f}{ratio:7.2f}")


if __name__ == "__main__":
    main()
