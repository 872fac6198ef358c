"""CTranslate2 against our own search."""

import dataclasses
from collections import Counter

import pytest
import torch
from networks import EOS, LINES, WORDS, network

from glassrun import DecodeOptions, GlassrunWarning, decode, generate
from glassrun._tasks.decoding.search import Group

pytest.importorskip("ctranslate2")
transformers = pytest.mark.parametrize("name", ["attention", "transformer"])


def results(model, **options):
    return list(decode(model, WORDS, LINES, options=DecodeOptions(**options)))


def without_padding(model):
    """The engine shares a banned token's probability out among the others."""
    model.output_bias.data[WORDS.pad_id] = -30
    return model


@transformers
@pytest.mark.parametrize("eos_bias", [-30, 1])
def test_greedy_results_in_float32_are_ours(name, eos_bias, monkeypatch):
    model = without_padding(network(name))
    model.output_bias.data[EOS] = eos_bias
    expected = results(model, beam_size=1, max_new_tokens=9)
    monkeypatch.delattr(Group, "step")
    found = results(model, beam_size=1, max_new_tokens=9, precision="float32")
    assert [one.text for (one,) in found] == [one.text for (one,) in expected]
    assert [one.score for (one,) in found] == pytest.approx(
        [o.score for (o,) in expected], abs=1e-3
    )
    unscored = results(model, beam_size=1, max_new_tokens=9, precision="float32", scores=False)
    assert [one.text for (one,) in unscored] == [one.text for (one,) in expected]


@transformers
def test_a_beam_of_one_length_finds_what_ours_does(name, monkeypatch):
    model = without_padding(network(name))
    model.output_bias.data[EOS] = -30
    options = {"beam_size": 3, "n_best": 2, "max_new_tokens": 5}
    expected = [[one.text for one in line] for line in results(model, **options)]
    monkeypatch.delattr(Group, "step")
    found = results(model, **options, precision="float32")
    assert [[one.text for one in line] for line in found] == expected


@transformers
def test_lines_that_outgrow_the_context_follow_our_rule(name, monkeypatch):
    model = without_padding(network(name, context=12))
    model.output_bias.data[EOS] = -30
    options = {"beam_size": 1, "max_new_tokens": 30}
    expected = results(model, **options)
    if name == "attention":
        monkeypatch.delattr(Group, "step")
    found = results(model, **options, precision="float32")
    assert [one.text for (one,) in found] == [one.text for (one,) in expected]
    assert [one.score for (one,) in found] == pytest.approx(
        [k.score for (k,) in expected], abs=1e-3
    )


def test_int8_is_near_and_follows_changed_weights():
    model, options = without_padding(network("attention")), DecodeOptions(max_new_tokens=1)
    for token in (4, 7):
        with torch.no_grad():
            model.output_bias[token] += token
        ours, quick = (
            generate(model, [[EOS, 3]], eos_id=EOS, options=one)[0][0]
            for one in (options, dataclasses.replace(options, precision="int8"))
        )
        assert quick.ids == ours.ids == [token]
        assert 0 < abs(quick.log_prob - ours.log_prob) < 0.5  # These weights are wild.


def test_int8_does_not_overflow_where_weights_and_inputs_are_all_at_their_largest():
    model = without_padding(network("attention"))
    model.decoder.norm.weight.data[:], model.decoder.norm.bias.data[:] = 0, 1
    model.output_bias.data[1:], model.embedding.weight.data[:] = 0, 0
    model.embedding.weight.data[5] = 2 / model.embedding.embedding_dim
    each = (DecodeOptions(max_new_tokens=1, precision=one) for one in (None, "int8"))
    ours, quick = (generate(model, [[EOS, 3]], eos_id=EOS, options=one)[0][0] for one in each)
    assert quick.log_prob == pytest.approx(ours.log_prob, abs=0.01)


def test_other_models_keep_our_search_and_say_so():
    with pytest.warns(GlassrunWarning, match="precision int8 is not used"):
        found = results(network("lstm"), max_new_tokens=4, precision="int8")
    assert found == results(network("lstm"), max_new_tokens=4)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 3}, {"top_k": 3}, {"top_p": 0.8, "temperature": 2}]
)
def test_samples_follow_our_distribution_and_repeat_by_seed(sampling):
    model = without_padding(network("attention"))

    def drawn(**options):
        options = DecodeOptions(**sampling, **options, max_new_tokens=1, batch_size=500)
        return [one for (one,) in generate(model, [[EOS, 3]] * 2000, eos_id=EOS, options=options)]

    ours, theirs = drawn(), drawn(precision="float32")
    assert theirs == drawn(precision="float32") != drawn(precision="float32", seed=1)
    counts = [Counter(tuple(one.ids) for one in each) for each in (ours, theirs)]
    assert len(counts[0]) > 1 and (counts[0] - counts[1]).total() < 130
    chances = {tuple(one.ids): one.log_prob for one in ours}
    assert all(
        one.log_prob == pytest.approx(chances.get(tuple(one.ids), one.log_prob), abs=1e-3)
        for one in theirs
    )
