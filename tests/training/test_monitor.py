import json

import optuna
import pytest
import toys

import glassrun
from glassrun import GlassrunError, GlassrunWarning
from glassrun._util.direction import known_sign
from glassrun.summary import compare_runs

NAMES = {
    -1: "loss val_loss Loss/train word_error_rate bit_errors error_3 rmse/price bits_per_byte",
    1: "accuracy top_5 val_acc f1_micro average_precision recall/cat r2 mIoU a/exact_match",
    None: "mape regret score entropy neg_loss loss_scale accuracy_drop lossless error_free_rate",
}


@pytest.mark.parametrize("sign", NAMES)
def test_only_usual_names_have_a_direction(sign):
    names = NAMES[sign].split()
    assert {name: known_sign(name) for name in names} == dict.fromkeys(names, sign)


def trainer(run_dir, monitor, steps=4, factor=1):
    def score(step):
        return {"mape": factor * [3, 1, 5, 2, 4, 4][step.number - 1]}

    hooks = {"eval": glassrun.every(1, score)}
    return toys.trainer(run_dir, steps=steps, monitor=monitor, hooks=hooks)


def test_an_unknown_direction_is_asked_for_before_training(tmp_path):
    with pytest.raises(GlassrunError, match="monitor='min:mape' or monitor='max:mape'"):
        next(trainer(tmp_path, "mape").iterate())
    run = trainer(tmp_path, "min:mape").run()
    assert run.checkpoint("best") == run.checkpoint(2)
    assert compare_runs(tmp_path)[str(tmp_path)].metrics["eval/mape"].best_step == 2
    with pytest.raises(GlassrunError, match="min:mape"):
        trainer(tmp_path, "mape", steps=6).run()


def test_a_run_that_was_stored_with_a_bare_name_keeps_its_direction(tmp_path):
    config = trainer(tmp_path, "max:mape").run().config
    config["trainer"]["monitor"] = "mape"
    (tmp_path / "run.json").write_text(json.dumps(config))
    with pytest.warns(GlassrunWarning, match="as it began, with 'max:mape'"):
        run = trainer(tmp_path, "mape", steps=6).run()
    assert run.checkpoint("best") == run.checkpoint(3)


def test_a_new_sweep_asks_and_one_that_was_stored_keeps_its_direction(tmp_path):
    def search(monitor, folder, trials):
        def make(hparams, run_dir):
            return trainer(run_dir, monitor, **hparams)

        return glassrun.tune(make, {"factor": [1, 2]}, sweep_dir=tmp_path / folder, trials=trials)

    with pytest.raises(GlassrunError, match="min:mape"):
        search("mape", "new", 2)
    assert search("min:mape", "new", 2).hparams == {"factor": 1}
    search("max:mape", "old", 1)
    study = optuna.load_study(study_name="sweep", storage=f"sqlite:///{tmp_path}/old/sweep.db")
    study.set_user_attr("settings", study.user_attrs["settings"] | {"monitor": "mape"})
    with pytest.warns(GlassrunWarning, match="as it began, with 'max:mape'"):
        assert search("mape", "old", 2).hparams == {"factor": 2}
    assert [trial.state.name for trial in study.trials] == ["COMPLETE"] * 2
