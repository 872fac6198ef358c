import pytest

import glassrun
from glassrun._util import names
from glassrun._util.names import find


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
        assert find("model", "mlp").recipe_class is Own
        assert find("problem", "table") is Rows
        assert find("hparams set", "convnet_quick") == ("mlp", own_set)
    assert len(warned) == 3
    assert find("model", "linear").recipe_class.__name__ == "Linear"
