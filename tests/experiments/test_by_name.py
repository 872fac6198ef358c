import pytest
import torch
import toys
from torch import nn

import glassrun
from glassrun import GlassrunError
from glassrun._data.info import Dataset
from glassrun._util import names

TRAIN = {"problem": "digits", "model": "mlp", "hparams": "schedule=constant,warmup_steps=0"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    assert len(glassrun.datagen("digits", folder)["train"]) > 1000
    return folder


def test_train_is_the_command_and_a_run_gives_its_trainer(cli, data, tmp_path):
    flags = [f"--{name}={value}" for name, value in TRAIN.items()]
    cli("train", *flags, "--data-dir", data, "--run-dir", tmp_path / "a", "--train-steps=8")
    run = glassrun.train(**TRAIN, data_dir=data, run_dir=tmp_path / "b", train_steps=4, keep=0)
    assert list(run.trainer().iterate()) == []
    steps = run.trainer(hparams={"train_steps": 8}, save_every=2).iterate()
    assert [step.number for step in steps] == [5, 6, 7, 8] and run.steps == [4, 6, 8]
    toys.assert_identical(toys.weights(tmp_path / "a"), toys.weights(tmp_path / "b"))
    again = glassrun.train(
        problem="digits",
        model="linear",
        data_dir=data,
        run_dir=run.path,
        train_steps=2,
        resume="restart",
    )
    assert again.steps == [2] and again.config["model"] == "linear"


def test_a_problem_takes_its_options_by_name(tmp_path):
    assert len(glassrun.datagen("copy", tmp_path, train_examples=9, eval_examples=2)["train"]) == 9
    with pytest.raises(GlassrunError, match="Did you mean 'train_examples'"):
        glassrun.datagen("copy", tmp_path, train_example=9)
    with pytest.raises(GlassrunError, match="`max_length` must be from `min_length`"):
        glassrun.datagen("copy", tmp_path, min_length=9, max_length=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval_evry": 5}, "Did you mean 'eval_every'"),
        ({"model": None}, "Missing `model`"),
        ({"data_dir": None}, "Missing `data_dir`"),
        ({"save_every": "soon"}, "`save_every` cannot be"),
    ],
)
def test_mistakes_are_named_as_python_spells_them(data, tmp_path, change, message):
    with pytest.raises(GlassrunError, match=message) as raised:
        glassrun.train(**TRAIN | {"data_dir": data, "run_dir": tmp_path} | change)
    assert "--" not in str(raised.value)


def test_a_recipe_may_bring_a_rule_and_a_scheduler(data, tmp_path, monkeypatch):
    monkeypatch.setattr(names, "users", {what: {} for what in names.users})
    numbers = []

    @glassrun.register_model("twice")
    class Twice(glassrun.Recipe):
        def build(self):
            return nn.Sequential(glassrun.Standardize(self.data), nn.Flatten(), nn.Linear(64, 10))

        def update(self, update):
            numbers.append(update.number)
            update.backward()
            update.apply()

        def scheduler(self, optimizers):
            return torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)

    run = glassrun.train(
        problem="digits", model="twice", data_dir=data, run_dir=tmp_path, train_steps=2
    )
    (step,) = run.trainer(train_steps=3).iterate()
    assert numbers == [1, 2, 3] and step.rates[0] == pytest.approx(1e-3 / 4)


@pytest.mark.parametrize(("outputs", "tied"), [(50, False), (3, False), (50, True)])
def test_muon_never_gets_the_output_layer(data, outputs, tied):
    layers = [nn.Embedding(50, 8), nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, outputs)]
    if tied:
        layers[3].weight = layers[0].weight
    recipe = glassrun.Recipe(glassrun.HParams(optimizer="muon"), Dataset(data, "digits").info)
    for model in (nn.Sequential(*layers), nn.Sequential(*layers[:3])):
        (group,) = recipe.optimizer(model)[1].param_groups
        assert list(map(id, group["params"])) == [id(layer.weight) for layer in layers[1:3]]
