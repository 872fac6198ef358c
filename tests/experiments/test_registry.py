import pytest

import glassrun
from glassrun._experiments import registry
from glassrun._util import names


@pytest.fixture(autouse=True)
def _no_names_of_users(monkeypatch):
    monkeypatch.setattr(names, "users", {what: {} for what in names.users})


def test_a_users_name_wins_over_a_shipped_one_with_a_warning():
    class Own(glassrun.Recipe):
        pass

    class Rows(glassrun.Problem):
        pass

    own_set = glassrun.HParams(batch_size=7)
    glassrun.register_model("mlp")(Own)
    glassrun.register_problem("table")(Rows)
    glassrun.register_hparams("convnet_quick", "mlp", own_set)
    with pytest.warns(glassrun.GlassrunWarning, match="in place of") as warned:
        assert registry.model("mlp") is Own
        assert registry.problem("table") is Rows
        assert registry.hparams_set("convnet_quick") == ("mlp", own_set)
    assert len(warned) == 3
    assert registry.model("linear").__name__ == "Linear"
