import itertools
import math
from collections import Counter

import pytest
import torch
from networks import EOS, LINES, WORDS, network
from torch import nn

from glassrun import (
    DecodeOptions,
    GlassrunError,
    GlassrunWarning,
    KeyValueCache,
    Vocabulary,
    decode,
    generate,
    score,
)
from glassrun._tasks.decoding.choice import likeliest
from glassrun._tasks.decoding.context import first_visible, windows

every_network = pytest.mark.parametrize("name", ["attention", "lstm", "transformer"])


def source_for(name, rows):
    source = torch.arange(rows * 4).view(rows, 4) % 5, torch.arange(rows) % 3 + 2
    return source if name == "transformer" else ()


class Uncached(nn.Module):
    """A model as a user might write it, knowing nothing of caches."""

    def __init__(self, model):
        super().__init__()
        self.model, self.context = model, model.context

    def forward(self, tokens, *source):
        return self.model(tokens, *source)


class Fixed(nn.Module):
    def __init__(self, probabilities):
        super().__init__()
        self.logits = torch.as_tensor(probabilities).log()

    def forward(self, tokens):
        return self.logits.expand(*tokens.shape, -1)


@every_network
@pytest.mark.parametrize(("rows", "size"), [(1, 11), (3, 70_000), (130, 11)])
@torch.no_grad()
def test_cached_logits_equal_uncached_ones(name, rows, size):
    model, cache = network(name, size), KeyValueCache(9)
    tokens, source = torch.randint(len(WORDS), (rows, 9)), source_for(name, rows)
    whole = model(tokens, *source)
    for end in (3, 4, 7, 8, 9):
        logits = model(tokens[:, cache.length : end], *source, cache=cache)
        cache.length = end
        torch.testing.assert_close(logits[:, -1], whole[:, end - 1], atol=1e-4, rtol=0)


@every_network
def test_no_position_sees_a_later_one(name):
    model, tokens, source = network(name), torch.randint(5, (2, 8)), source_for(name, 2)
    for position in range(8):
        changed = tokens.clone()
        changed[:, position] += 1
        moved = (model(changed, *source) - model(tokens, *source)).abs().amax((0, 2)) > 0
        assert moved.tolist() == [later >= position for later in range(8)]


@every_network
@pytest.mark.parametrize("alpha", [0, 0.6, 3])
@torch.no_grad()
def test_a_wide_beam_equals_exhaustive_search(name, alpha):
    model, source = network(name, size=4), source_for(name, 1)
    source = source and (source[0][:, :2], source[1])
    ranked = []
    for length in range(5):
        for words in itertools.product([0, 2, 3], repeat=length):
            new = [*words, EOS][:4]
            rows = model(torch.tensor([[EOS, 2, *new[:-1]]]), *source)[0, 1:].log_softmax(1)
            log_prob = rows[range(len(new)), new].sum().item()
            ranked.append((log_prob / ((5 + len(new)) / 6) ** alpha, list(words)))
    scores, expected = zip(*sorted(ranked, reverse=True)[:6], strict=True)
    options = DecodeOptions(beam_size=256, n_best=6, max_new_tokens=4, alpha=alpha)
    sources = source[0].tolist() if source else None
    (found,) = generate(model, [[EOS, 2]], eos_id=EOS, sources=sources, options=options)
    assert [one.ids for one in found] == list(expected)
    assert [one.score for one in found] == pytest.approx(scores, abs=1e-4)


@every_network
@pytest.mark.parametrize(
    "search", [{"beam_size": 1}, {"beam_size": 3, "n_best": 2}, {"top_p": 0.9}]
)
def test_results_depend_on_neither_batch_size_nor_cache(name, search):
    model = network(name, context=6)
    rows = [[EOS, *WORDS.encode(line)] for line in LINES]
    prompts, sources = ([[EOS]] * len(rows), rows) if name == "transformer" else (rows, None)

    def run(model, batch_size):
        options = DecodeOptions(batch_size=batch_size, extra_length=9, **search)
        found = generate(model, prompts, eos_id=EOS, sources=sources, options=options)
        return [[one.ids for one in hypotheses] for hypotheses in found]

    assert run(model, 1) == run(model, 3) == run(model, 32) == run(Uncached(model), 32)


@pytest.mark.filterwarnings("ignore:.*longer than the model's context")
@every_network
def test_decoding_and_scoring_agree_past_the_end_of_the_context(name):
    model = network(name, context=4)
    model.output_bias.data[EOS] = -3
    options = DecodeOptions(temperature=2, max_new_tokens=500)
    lines = ["a b" if name == "transformer" else ""] * 6
    results = [found[0] for found in decode(model, WORDS, lines, options=options)]
    assert max(len(one.text.split()) for one in results) > 8
    texts = [("a b", one.text) if name == "transformer" else one.text for one in results]
    scores = [one.log_prob for one in score(model, WORDS, texts, batch_size=5)]
    assert scores == pytest.approx([one.log_prob for one in results], rel=1e-4)


@pytest.mark.parametrize("context", [None, 1, 2, 5, 8])
def test_windows_score_each_position_once_with_the_context_of_decoding(context):
    for length in range(30):
        starts = [start for start, a, b in windows(length, context) for _ in range(a, b)]
        assert starts == [first_visible(position + 1, context) for position in range(length)]
        assert all(0 < at + 1 - start <= (context or 30) for at, start in enumerate(starts))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1e-9}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
        ({"top_p": 0.6, "top_k": 2}, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_chosen_distribution(options, expected):
    options = DecodeOptions(max_new_tokens=40, batch_size=100, **options)
    found = generate(Fixed([0.1, 0.5, 0.15, 0.25]), [[0]] * 100, eos_id=None, options=options)
    counts = Counter(token for (one,) in found for token in one.ids)
    for token, share in enumerate(expected):
        assert counts[token] / 4000 == pytest.approx(share / sum(expected), abs=0.025 * (share > 0))


def test_the_seed_alone_decides_a_sample():
    def texts(**options):
        options = DecodeOptions(temperature=1, max_new_tokens=8, **options)
        return [one[0].text for one in decode(Fixed([1.0] * 11), WORDS, [""] * 40, options=options)]

    assert texts(seed=1) == texts(seed=1, batch_size=2) != texts(seed=2)
    assert len(set(texts())) > 20


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_quick_top_k_is_exact(count):
    values = torch.randn(50, 3001, generator=torch.Generator().manual_seed(0))
    values[0, -1] = values[1, 70] = 9
    values[1, 71] = 8
    assert torch.equal(likeliest(values, count), values.topk(count).indices)


def test_output_continues_the_prompt_as_typed_with_no_padding():
    likes_padding = Fixed([0.9, 0.001, 0.001, 0.05, *[0.001] * 7])
    with pytest.warns(GlassrunWarning, match="2 unknown token.*'zebra'"):
        found = decode(
            likes_padding, WORDS, ["b zebra yak ", ""], options=DecodeOptions(max_new_tokens=2)
        )
        assert [one[0].text for one in found] == ["b zebra yak a a", "a a"]


def test_an_accent_scores_alike_however_it_was_saved():
    letters = Vocabulary.build([], unit="bytes")
    composed, apart = score(network("lstm", len(letters)), letters, ["caf\u00e9", "cafe\u0301"])
    assert composed == pytest.approx(apart)


def test_a_generated_newline_cannot_add_a_line():
    vocabulary = Vocabulary.build([], unit="bytes")
    model = Fixed([float(token == "\n") for token in vocabulary.tokens])
    (found,) = decode(model, vocabulary, ["é"], options=DecodeOptions(max_new_tokens=2))
    assert found[0].text == "é  "


def test_blank_sources_stay_blank_and_keep_their_places():
    model, options = network("transformer"), DecodeOptions(max_new_tokens=5)
    model.output_bias.data[EOS] = -9
    together = [one[0].text for one in decode(model, WORDS, LINES, options=options)]
    assert together == [next(decode(model, WORDS, [one], options=options))[0].text for one in LINES]
    assert together[1] == together[5] == "" != together[0]


def test_an_endless_input_is_streamed():
    model = Fixed([1.0] * 11)
    found = decode(model, WORDS, itertools.repeat("a"), options=DecodeOptions(max_new_tokens=1))
    assert next(found)[0].text.startswith("a")
    assert next(score(model, WORDS, itertools.repeat("a b"))).perplexity == pytest.approx(11)


def test_a_long_prompt_is_continued_from_its_end():
    model, options = network("attention", context=4), DecodeOptions(max_new_tokens=5)
    line = "a b c d " * 5000 + "e f"
    with pytest.warns(GlassrunWarning, match="1 line.* longer than the model's context of 4"):
        ((found,),) = decode(model, WORDS, [line], options=options)
    ((tail,),) = generate(model, [WORDS.encode("d e f")], eos_id=EOS, options=options, banned=[0])
    assert found.text == f"{line} {WORDS.decode(tail.ids)}".strip()
    assert found.log_prob == pytest.approx(tail.log_prob)


def test_a_long_source_is_read_up_to_the_context():
    model, options = network("transformer", context=4), DecodeOptions(max_new_tokens=3)
    with pytest.warns(GlassrunWarning, match="1 source line.* longer than the model's context"):
        (long,), (short,) = decode(model, WORDS, ["a b c d " * 5000, "a b c"], options=options)
    assert (long.text, long.log_prob) == (short.text, pytest.approx(short.log_prob))


def test_decoding_leaves_a_training_model_as_it_was():
    model, options = network("attention"), DecodeOptions(max_new_tokens=9)
    expected = generate(model, [[EOS, 4]], eos_id=None, options=options)
    model.train().decoder.norm.eval()
    assert generate(model, [[EOS, 4]], eos_id=None, options=options) == expected
    assert model.training and not model.decoder.norm.training


@pytest.mark.parametrize(
    "options",
    [
        {"beam_size": 0},
        {"top_p": 1.5},
        {"temperature": math.nan},
        {"beam_size": 2, "n_best": 3},
        {"beam_size": 2, "top_k": 3},
    ],
)
def test_impossible_options_are_refused_by_name(options):
    with pytest.raises(GlassrunError, match=list(options)[-1]):
        DecodeOptions(**options)


def test_a_diverged_model_is_refused():
    with pytest.raises(GlassrunError, match="not finite"):
        generate(Fixed([0.5, math.nan]), [[0]], eos_id=None)


class Reshaped(Uncached):
    def __init__(self, change):
        super().__init__(network("attention"))
        self.change = change

    def forward(self, tokens):
        return self.change(self.model(tokens))


@pytest.mark.parametrize("job", [decode, score])
@pytest.mark.parametrize(
    "change", [lambda x: x[..., :9], lambda x: x.mT, lambda x: x[:, -1], lambda x: (x, None)]
)
def test_logits_that_do_not_fit_the_vocabulary_are_refused(job, change):
    with pytest.raises(GlassrunError, match=r"here \[1, 3, 11\]"):
        list(job(Reshaped(change), WORDS, ["a b"]))


@pytest.mark.parametrize("job", [decode, score])
def test_logits_may_come_in_a_mapping(job):
    wrapped, plain = Reshaped(lambda x: {"logits": x}), Reshaped(lambda x: x)
    assert list(job(wrapped, WORDS, ["a b"])) == list(job(plain, WORDS, ["a b"]))


def test_a_blank_source_fills_every_place_of_an_n_best_list():
    options = DecodeOptions(n_best=2, max_new_tokens=3)
    assert [*map(len, decode(network("transformer"), WORDS, ["a", ""], options=options))] == [2, 2]


def test_a_model_that_ignores_its_cache_is_told_so_and_still_decodes_rightly():
    class Forgetful(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network("attention")

        def forward(self, tokens, cache=None):
            return self.inner(tokens)

    options = DecodeOptions(max_new_tokens=6, beam_size=2)
    with pytest.warns(GlassrunWarning, match="Forgetful takes cache= and keeps nothing"):
        found = [one[0].text for one in decode(Forgetful(), WORDS, LINES, options=options)]
    assert found == [
        one[0].text for one in decode(Forgetful().inner, WORDS, LINES, options=options)
    ]


@pytest.mark.parametrize("job", [decode, score])
def test_a_line_past_the_limit_is_refused(job):
    with pytest.raises(GlassrunError, match="1,000,002 characters, and the limit is 1,000,000"):
        list(job(network("attention", context=8), WORDS, ["a " * 500_001]))
