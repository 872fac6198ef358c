"""Prompts of several lengths share a batch, join it and leave it, and none affects another."""

import pytest
import tiny_models
import torch
import transformers

import glassrun
from glassrun import DecodeOptions, Vocabulary
from glassrun._recipes.pretrained.networks import CausalModel
from glassrun._tasks.decoding.search import Group, Line

PROMPTS = [[1, *range(20, 31)], [1, 40], [1, 50, 51, 52, 53], [1, *range(60, 75)]]
JOINABLE = {"gpt2", "gpt_neox", "bloom", "opt", "llama", "phi3", "qwen3"}


def causal(folder, context=24):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return CausalModel(model, Vocabulary.load(folder), context, None).eval()


def alone(model, prompt, count):
    ids, total = list(prompt), 0.0
    for _ in range(count):
        best = model.model(torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
        ids, total = [*ids, int(best.indices)], total + float(best.values)
    return ids[len(prompt) :], pytest.approx(total, abs=2e-4)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@torch.no_grad()
def test_each_line_gets_what_it_would_get_alone(tmp_path, family):
    model, groups = causal(tiny_models.of_family(tmp_path, family)), []
    # The second outlasts the longest, so that the padded width would pass the context.
    limits = [4, 20, 6, 3]
    lines = [
        Line(prompt, (), 0, 1, (), DecodeOptions(max_new_tokens=limit))
        for prompt, limit in zip(PROMPTS, limits, strict=True)
    ]
    arrivals, most_groups = {0: lines[:2], 2: lines[2:3], 5: lines[3:]}, 0
    for step in range(40):
        groups += [Group(model, arrivals[step], (), None, {})] if step in arrivals else []
        for group in (one for one in groups if one.lines):
            group.step()
            group.drop_finished()
        groups = groups[:1] + [one for one in groups[1:] if one.lines and not groups[0].absorb(one)]
        most_groups = max(most_groups, len(groups))
    for line in lines:
        assert line.finished[0][:2] == alone(model, line.prompt, line.limit)
    assert model.masks_padding() == (family != "mamba")  # It takes a mask for the prompt only.
    assert (most_groups == 1) == (family in JOINABLE)


@torch.no_grad()
def test_a_model_that_counts_the_padding_is_given_none(tmp_path):
    bart = transformers.AutoConfig.from_pretrained(tiny_models.of_family(tmp_path, "bart"))
    transformers.BartForCausalLM(bart).save_pretrained(tmp_path)
    model, options = causal(tmp_path), DecodeOptions(max_new_tokens=4)
    found = glassrun.generate(model, PROMPTS, eos_id=None, options=options)
    assert [best[:2] for (best,) in found] == [alone(model, one, 4) for one in PROMPTS]
    assert not model.masks_padding()
