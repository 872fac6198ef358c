import json

import numpy as np
import pytest
import tiny_models
import torch

import glassrun
from glassrun._recipes.tables.columns import Categories, Numbers
from glassrun._recipes.tables.hashing import ngram_ids

pytestmark = pytest.mark.filterwarnings("ignore:TensorBoard will show no graph")
BUCKETS = [5311, 5331, 11520, 13236, 17498, 18631, 19294, 19686, 21444, 23510, 25637, 31729]


def test_a_skewed_column_gets_bins_beyond_its_commonest_value():
    column = np.concatenate([np.zeros(960), np.arange(1, 41) * 100]).astype("float32")
    numbers = Numbers(1, 16, 2)
    numbers.fit(column[:, None])
    assert ((numbers.starts > 0) & (numbers.slopes > 0)).sum() >= 7


def test_missing_constant_and_huge_numbers_give_sound_embeddings():
    numbers = Numbers(2, 4, 3)
    torch.nn.init.normal_(numbers.pieces)
    numbers.fit(np.array([[1, 7], [2, 7], [np.nan, 7], [4, 7]], "float32"))
    embedded = numbers(torch.tensor([[np.nan, 7], [3e38, 2026], [1e3, 7]]))
    embedded.sum().backward()
    assert all(one.grad.isfinite().all() for one in numbers.parameters())
    torch.testing.assert_close(embedded[1], embedded[2], atol=1e-3, rtol=0)
    assert not embedded[:, 1].any()


def test_rare_and_unseen_categories_share_one_embedding_in_their_column():
    categories = Categories([3, 2], 4)
    categories.fit(np.array([[0, 0]] * 200 + [[1, 1]] * 200 + [[2, 1]], "float32"))
    torch.nn.init.normal_(categories.embedding.weight)
    common, rare, unseen = categories(torch.tensor([[1.0, 1], [2, 1], [-1, -1]]))
    assert torch.equal(rare[0], unseen[0])
    assert not torch.equal(rare[0], common[0]) and not torch.equal(unseen[0], unseen[1])


def test_the_buckets_of_a_text_never_change():
    """A stored run's weights stand for these."""
    stored = {"a": ["Hi 42", "ＨＩ  42", ""]}
    first, same, empty = ngram_ids(stored, ["a"]).tolist()
    assert first == same == BUCKETS and not any(empty)


def test_text_beside_columns_is_learned_and_exported_with_a_free_length(tmp_path):
    source = tiny_models.reviews(tmp_path / "reviews.csv")
    glassrun.datagen("table", tmp_path / "data", source=source, text="review")
    options = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    run = glassrun.train(model="table_net", hparams="train_steps=30,batch_size=32", **options)
    rows = [{"review": f"I thought it {word}", "stars": 3} for word in ("great", "awful")]
    assert next(glassrun.predict(run, rows))["class"].tolist() == ["yes", "no"]
    assert glassrun.export(run, tmp_path / "model.onnx") < 1e-4


def test_a_training_step_reads_no_value_from_its_device(tmp_path):
    source = tiny_models.reviews(tmp_path / "reviews.csv")
    glassrun.datagen("table", tmp_path / "data", source=source, categorical="stars", text="review")
    options = {"data_dir": tmp_path / "data", "run_dir": tmp_path / "run"}
    run = glassrun.train(
        model="table_net", hparams="train_steps=1,class_weights=balanced", **options
    )
    recipe = run.recipe()
    batch = next(iter(recipe.reader(run.records("train"), True)))
    batch = {k: v.to("meta") for k, v in batch.items() if torch.is_tensor(v)}
    loss = recipe.loss(recipe.build().to("meta"), batch)["loss"]
    assert (loss.total.device.type, loss.total.dtype) == ("meta", torch.float32)


@pytest.mark.slow
def test_two_processes_score_exactly_as_one_does(spawn, tmp_path):
    source = tiny_models.reviews(tmp_path / "reviews.csv")
    glassrun.datagen("table", tmp_path / "data", source=source, text="review", eval_fraction=0.3)
    hparams = "train_steps=4,batch_size=15,eval_batch_size=7,dropout=0,class_weights=[1,3]"
    flags = ("--model=table_net", "--data-dir", tmp_path / "data", "--hparams", hparams)
    process = spawn("-m", "glassrun", "train", *flags, "--run-dir", tmp_path / "r", "--processes=2")
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    run = glassrun.Run(tmp_path / "r")
    recipe = run.recipe()
    alone = glassrun.Evaluator(recipe.loss, recipe.reader(run.records(), False)).run(run.load())
    shared = json.loads((run.path / "eval/00000004.json").read_text())
    assert "auc" in alone and shared == pytest.approx({"step": 4, **alone}, rel=1e-5)
