import csv

import pytest
import torch
import toys
import troubled
from torch.nn import functional
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    TensorDataset,
    default_collate,
    get_worker_info,
)

import glassrun
from glassrun.debug import suspects


def test_wrong_labels_come_first_with_the_right_ones(tmp_path, cli):
    glassrun.datagen(troubled.MislabelledDigits(), tmp_path / "data")
    names = {"problem": "mislabelled_digits", "model": "mlp", "data_dir": tmp_path / "data"}
    run = glassrun.train(
        run_dir=tmp_path / "run", hparams="hidden_sizes=[64]", train_steps=200, **names
    )
    shown = cli("suspects", "--run-dir", run.path, "--output", tmp_path / "all.csv").stdout
    rows = list(csv.DictReader((tmp_path / "all.csv").read_text().splitlines()))
    assert sorted(int(row["example"]) for row in rows) == list(range(1437))
    found = [row for row in rows[:16] if int(row["example"]) % 90 == 7]
    truth = [example["label"] for example in troubled.Digits().generate("train")]
    classes = ["<img src=x onerror=alert(1)>", "'=1+1", *"23456789"]
    assert sum(row["preferred"] == classes[truth[int(row["example"])]] for row in found) >= 13
    assert rows[0]["place"].endswith(f".tfrecord, record {rows[0]['example']}")
    assert rows[0]["place"] in shown


def test_a_binary_loss_over_a_loader_is_a_classifier_too(tmp_path):
    x = torch.tensor(toys.points(200)["x"])
    y = (x[:, :1] > 0).float()
    y[flipped := int(x[:, 0].argmax())] = 0
    loss = glassrun.supervised(functional.binary_cross_entropy_with_logits)
    data, model = DataLoader(TensorDataset(x, y), 20), lambda: torch.nn.Linear(4, 1)
    trainer = toys.trainer(tmp_path, model, loss, data, steps=40, optimizer=troubled.adam(0.1))
    trainer.run()
    found = suspects(trainer)
    assert (found.examples[0], found.labels[0], found.preferred[0]) == (flipped, "0", "1")


class OpenedInWorkers(TensorDataset):
    def __getitem__(self, index):
        return self.opened(index)


def open_in_worker(_):
    dataset = get_worker_info().dataset
    dataset.opened = TensorDataset(*dataset.tensors).__getitem__


def sort_in_place(rows):
    rows.sort(key=lambda row: row[0][1])
    return default_collate(rows)


LOADERS = {
    "sorts in place": lambda rows: DataLoader(rows, 20, collate_fn=sort_in_place),
    "sorts a copy": lambda rows: DataLoader(rows, 20, collate_fn=lambda b: sort_in_place(b[:])),
    "drops some": lambda rows: DataLoader(
        rows, 20, collate_fn=lambda batch: default_collate([r for r in batch if r[0][0] > -1])
    ),
    "joins none": lambda rows: DataLoader(rows, None, sampler=BatchSampler(range(60), 20, False)),
    "needs a worker": lambda rows: DataLoader(
        OpenedInWorkers(*rows.tensors), 20, num_workers=1, worker_init_fn=open_in_worker
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loaders_examples_keep_their_numbers(tmp_path, kind):
    x = torch.tensor(toys.points(60)["x"])
    y = (x[:, 0] > 0).long()
    y[flipped := int(x[:, 0].argmax())] = 0
    data, loss = LOADERS[kind](TensorDataset(x, y)), glassrun.supervised(functional.cross_entropy)
    options = {"steps": 10, "optimizer": troubled.adam(0.2)}
    (trainer := toys.trainer(tmp_path, lambda: torch.nn.Linear(4, 2), loss, data, **options)).run()
    found = suspects(trainer)
    assert found.examples[0] == flipped and f"Example {flipped}: labelled 0" in str(found)


def test_any_other_loss_gives_the_hardest_examples(tmp_path):
    x = toys.points(64)["x"]
    y = x[:, :3].copy()
    y[[5, 50]] += [[9], [20]]
    data = glassrun.InputReader({"x": x, "y": y}, batch_size=16)
    trainer = toys.trainer(tmp_path, toys.noisy_net, glassrun.supervised(functional.mse_loss), data)
    trainer.run()
    found = suspects(trainer)
    assert found.examples[:2] == [50, 5] and found.labels is None
    assert found.scores == sorted(found.scores, reverse=True)


def test_examples_that_give_nan_come_first(tmp_path):
    x = toys.points(64)["x"]
    y = (x[:, 0] > 0).astype("int64")
    data = glassrun.InputReader({"x": x, "y": y}, batch_size=16)
    x[37] = float("nan")
    loss = glassrun.supervised(functional.cross_entropy)
    trainer = toys.trainer(tmp_path, lambda: torch.nn.Linear(4, 2), loss, data, nonfinite="skip")
    with pytest.warns(glassrun.GlassrunWarning):
        trainer.run()
    found = suspects(trainer)
    assert found.examples[0] == 37 and "the 1 for which the model gives NaN" in found.summary


def test_a_tables_row_is_shown_as_it_was_written(tmp_path):
    rows = [f"2024-03-{n + 1:02},2024-04-01 09:{n:02}:30,{n / 4},{n + 0.5},b|c" for n in range(30)]
    rows = [row if n % 2 else row.replace("b|c", "a") for n, row in enumerate(rows)]
    (table := tmp_path / "table.csv").write_text("\n".join(["day,at,fin,fin_length,tags", *rows]))
    problem = glassrun.TableProblem(source=table, label="tags", tags="|")
    glassrun.datagen(problem, tmp_path / "data")
    names = {"problem": "table", "model": "linear", "data_dir": tmp_path / "data"}
    run = glassrun.train(run_dir=tmp_path / "run", train_steps=2, check=False, **names)
    shown = {
        ",".join(one.fields[k] for k in ("day", "at", "fin_length", "tags"))
        for one in suspects(run)._shown
    }
    written = {
        f"2024-03-{n + 1:02},2024-04-01 09:{n:02}:30,{n + 0.5},{'b, c' if n % 2 else 'a'}"
        for n in range(30)
    }
    assert len(shown) > 15 and shown <= written


def test_a_contrastive_loss_is_refused_with_the_reason(tmp_path):
    def loss(model, batch):
        codes = model(batch["x"])
        return functional.cross_entropy(codes @ codes.T, torch.arange(len(codes)))

    (trainer := toys.trainer(tmp_path, loss=loss)).run()
    with pytest.raises(glassrun.GlassrunError, match="compares the rows of a batch"):
        suspects(trainer)


def test_only_disputed_examples_are_shown_whatever_the_number_of_classes(tmp_path):
    labels = torch.arange(400) % 100
    data = {"x": labels.clone(), "y": labels}
    labels[7] = 55
    reader, options = glassrun.InputReader(data, batch_size=400), {"optimizer": troubled.adam(0.5)}
    trainer = toys.trainer(
        tmp_path, lambda: torch.nn.Embedding(100, 100), data=reader, steps=60, **options
    )
    trainer.check = False
    trainer.run()
    found = suspects(trainer)
    assert [one.title for one in found._shown] == ["Example 7"] and len(found.examples) == 400
    assert (found.labels[0], found.preferred[0]) == ("55", "7")
    assert found.scores[0] == pytest.approx(0.75, abs=0.1)


def test_a_sequences_doubted_token_is_marked_at_its_line(tmp_path):
    lines = ["ein kleines Kätzchen"] * 40
    lines[11] = "ein kleines ein"
    (source := tmp_path / "pairs.tsv").write_text(
        "\n".join(f"a b\t{one}" for one in lines), "utf-8"
    )
    glassrun.datagen("translate", tmp_path, source=source, vocabulary="words")
    names = {"problem": "translate", "model": "transformer", "data_dir": tmp_path, "check": False}
    hparams = "hidden_size=16,filter_size=16,num_hidden_layers=1,num_heads=2,max_length=8"
    hparams += ",learning_rate=0.02,warmup_steps=0,dropout=0,batch_size=64"
    run = glassrun.train(
        run_dir=tmp_path / "run", hparams=hparams, train_steps=25, eval_every=0, **names
    )
    found = suspects(run)
    assert "pairs.tsv, line 12\n  inputs: a b\n  targets: ein kleines [[ein]]" in str(found)
    assert "answers 'Kätzchen'" in found._shown[0].remark
    assert "ein kleines <mark>ein</mark>" in found._repr_html_()
