import pytest
import torch
import toys

import glassrun
from glassrun import GlassrunError
from glassrun._training.options import replayed_settings

USUAL = {"alpha": 0.1, "beta": 0.99, "passes": 2, "ramp": 2, "noise": 0.1, "lr": 0.5}


def scripted(run_dir, **changes):
    """`noise` and `lr` set nothing that glassrun can see."""
    hparams = USUAL | changes
    betas = 0.9, hparams["beta"]
    return toys.trainer(
        run_dir,
        hparams=hparams,
        steps=3 * hparams["passes"],
        schedule=glassrun.Schedule("linear", warmup=hparams["ramp"]),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), hparams["alpha"], betas),
    )


@pytest.mark.parametrize("change", [{}, {"alpha": 0.03}, {"beta": 0.9}, {"ramp": 3}])
def test_an_hparam_may_change_with_the_setting_that_it_steers(tmp_path, caplog, change):
    scripted(tmp_path).run()
    assert scripted(tmp_path, passes=4, **change).run().steps[-1] == 12
    for name, value in {"passes": 4, **change}.items():
        assert f"Changed hparams.{name}: {USUAL[name]} -> {value}" in caplog.text


@pytest.mark.parametrize(
    "changes", [{"lr": 0.25}, {"noise": 0.3, "passes": 4}, {"noise": 0.2, "alpha": 0.2001}]
)
def test_an_hparam_that_steers_nothing_in_sight_is_refused_whatever_its_name(tmp_path, changes):
    scripted(tmp_path).run()
    with pytest.raises(GlassrunError, match=rf"changed:\n  hparams.{next(iter(changes))}: .*\nCha"):
        scripted(tmp_path, **changes).run()


def test_a_models_fixed_hparam_is_refused_even_if_the_steps_change_alike(tmp_path):
    glassrun.datagen("linear", tmp_path)
    names = {"problem": "linear", "model": "linear", "data_dir": tmp_path, "eval_every": 0}
    run = glassrun.train(run_dir=tmp_path / "run", hparams="batch_size=4,train_steps=4", **names)
    with pytest.raises(GlassrunError, match="batch_size: 4 -> 8"):
        glassrun.train(run_dir=run.path, hparams="batch_size=8,train_steps=8")


def test_a_replay_takes_what_shapes_a_step_and_not_what_is_kept():
    assert {"seed", "steps", "clip_norm", "precision"} <= replayed_settings()
    assert not {"keep", "device", "resume", "parallel"} & replayed_settings()


def test_the_data_is_not_printed():
    data = toys.points(200)
    reader = glassrun.InputReader(data, batch_size=8)
    trainer = toys.trainer(
        "run", data=[data], hooks={"eval": glassrun.Evaluator(toys.loss, [data])}
    )
    for one in (reader, trainer, trainer.hooks["eval"]):
        assert len(repr(one)) < 1000 and "array" not in repr(one)
    assert "steps=10" in repr(trainer)
