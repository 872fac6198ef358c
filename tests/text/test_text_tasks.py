import dataclasses
import itertools
import math
import random
from contextlib import nullcontext

import numpy as np
import pytest
import sacrebleu
import torch
from torch import nn

from glassrun import Evaluator, GlassrunError, GlassrunWarning, Vocabulary, datagen, score
from glassrun._data.info import Dataset
from glassrun._recipes.text.problems import Text, Translate
from glassrun._serving.export.formats import recurrent_layers_as_loops
from glassrun._tasks.hparams import with_overrides
from glassrun._tasks.text import model_arguments
from glassrun._tasks.text_metrics import bleu
from glassrun._util.names import find

RANDOM = random.Random(0)
LINES = [" ".join(RANDOM.choices("abcdef", k=length % 13 + 1)) for length in range(18)]
TOKENS = sum(len(line.split()) + 1 for line in LINES)
every_model = pytest.mark.parametrize("name", ["attention_lm", "lstm_lm", "transformer"])


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    source = folder / "lines"
    source.write_text("\n".join(LINES))
    shared = {"source": source, "eval_source": source, "vocabulary": "words"}
    datagen(Text(**shared), folder)
    datagen(Translate(**shared, target=source, eval_target=source), folder)

    def build(name, problem=None, **overrides):
        dataset = Dataset(folder, problem or ("translate" if name == "transformer" else "text"))
        recipe = find("model", name).recipe_class
        small = {"hidden_size": 16, "num_hidden_layers": 1, "max_length": 8}
        recipe = recipe(with_overrides(recipe.hparams_class(), small | overrides), dataset.info)
        torch.manual_seed(0)
        model = recipe.build()
        for weight in model.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.2)
        model.output_bias.data[1] = 1  # An untrained model that ends its lines soon.
        return recipe, model, dataset.records("eval")

    return build


def evaluate(recipe, model, records):
    return Evaluator(recipe.loss, recipe.reader(records, False)).run(model)


@every_model
def test_evaluation_counts_each_token_once_at_any_batch_size(setup, name):
    small, medium, large = (evaluate(*setup(name, batch_size=size)) for size in (1, 50, 5000))
    assert small["tokens"] == TOKENS
    assert small["perplexity"] == pytest.approx(math.exp(small["loss"]))
    assert small == pytest.approx(medium, rel=1e-5) == large


@pytest.mark.filterwarnings("ignore:.*longer than the model's context")
def test_context_carries_across_lines_as_it_does_within_one(setup):
    recipe, model, records = setup("attention_lm")
    # With EOS as a word like any other, the whole split can be scored as one line.
    tokens = [*Vocabulary.load(recipe.data.assets).tokens]
    vocabulary = Vocabulary(tokens)
    vocabulary._ids["|"] = vocabulary.eos_id
    (whole,) = score(model, vocabulary, [" | ".join(LINES)])
    assert evaluate(recipe, model, records)["perplexity"] == pytest.approx(whole.perplexity)


def test_each_epoch_of_packed_windows_covers_the_text_and_cuts_it_elsewhere(setup):
    recipe, _, records = setup("attention_lm", batch_size=7, max_length=7)
    stream = [token for index in range(len(records)) for token in records[index]["targets"]]
    reader = dataclasses.replace(recipe.reader(records, True), shuffle=False)
    batches, starts = reader.batches(), set()
    for _ in range(3):
        epoch = list(itertools.islice(batches, math.ceil(TOKENS / 7)))
        tokens, targets = (
            torch.cat([one[k][0] for one in epoch]).tolist() for k in ("tokens", "targets")
        )
        assert tokens[1:] == targets[:-1]
        (start,) = (at for at in range(7) if (stream * 3)[at : at + len(targets)] == targets)
        starts.add(start)
    assert len(starts) == 3


def test_long_pairs_are_reported_and_left_out_of_training_only(setup):
    recipe, _, records = setup("transformer", batch_size=30)
    with pytest.warns(GlassrunWarning, match="6 of 18 examples are longer than max_length=8"):
        batches = list(itertools.islice(recipe.reader(records, True), 8))
    assert max(batch["targets"].shape[1] for batch in batches) == 8
    assert max(batch["targets"].numel() for batch in batches) <= 30


def test_bleu_merged_over_batches_is_sacrebleus_over_the_corpus():
    hypotheses = [line.replace("a", "b.") for line in LINES]
    first, second = (
        bleu(hypotheses[part], LINES[part])["bleu"] for part in (slice(5), slice(5, None))
    )
    expected = sacrebleu.corpus_bleu(hypotheses, [LINES]).score
    assert first.merge(second).compute() == pytest.approx(expected)
    assert 10 < expected < 90


def test_the_sampled_softmax_estimates_the_full_one(setup):
    _, model, _ = setup("attention_lm", embedding_dropout=0)
    hidden, targets = torch.randn(1, 16), torch.tensor([4])
    full = nn.functional.cross_entropy(model.logits(hidden, None), targets)
    draws = torch.stack([model.sampled_loss(hidden, targets, 0.5, 0) for _ in range(1000)])
    assert draws.exp().mean().item() == pytest.approx(full.exp().item(), rel=0.06)
    assert draws.std() > 0.1


@every_model
def test_models_export_with_free_batch_size_and_length(setup, name):
    recipe, model, records = setup(name)
    arguments = model_arguments(recipe.reader(records, False).source.batch(np.arange(4, 8)))
    arguments = [torch.tensor(one) for one in arguments]
    free = torch.export.Dim.DYNAMIC
    shapes = [dict.fromkeys(range(one.ndim), free) for one in arguments]
    torch.export.export(
        model.eval(), tuple(arguments)
    )  # An earlier, unrolled trace must not stick.
    if name == "lstm_lm" and torch.__version__ < "2.11":
        pytest.skip("this PyTorch unrolls an LSTM")
    with recurrent_layers_as_loops() if name == "lstm_lm" else nullcontext():
        exported = torch.export.export(
            model.eval(), tuple(arguments), dynamic_shapes=shapes
        ).module()
    others = [one[:3, :5] if one.ndim == 2 else one[:3].clamp(max=5) for one in arguments]
    torch.testing.assert_close(exported(*others), model(*others))


def test_a_model_that_does_not_fit_the_text_is_explained(setup):
    with pytest.raises(GlassrunError, match="needs a problem of the kind TextToText"):
        setup("transformer", "text")
    with pytest.raises(
        GlassrunError, match="hidden_size .18. must be a multiple of twice num_heads"
    ):
        setup("attention_lm", hidden_size=18)
    recipe, _, records = setup("attention_lm")
    with pytest.raises(GlassrunError, match=r"8, 5\], and the text needs \[\d+, 8, 9\]"):
        evaluate(recipe, nn.Embedding(9, 5), records)
