"""`check` on the tuning of language models: in our own runs, and in others' scripts."""

import pytest
import tiny_chats
import tiny_models
from quick_runs import train
from tiny_chats import TEMPLATES, turns

from glassrun._util.names import find
from glassrun.debug import check

pytestmark = pytest.mark.filterwarnings(
    "ignore:TensorBoard will show no graph", "ignore:deprecated"
)
ALWAYS = {"empty-answers", "untrained-end", "doubled-start", "label-shift", "frozen-tokens"}


def checked_run(folder, family, template, chats):
    base = tiny_models.of_family(folder / "base", family, template=template, initializer_range=0.1)
    source = tiny_chats.write(folder / "chats.jsonl", ({"messages": one} for one in chats))
    problem = find("problem", "chats")(source=source, pretrained=str(base))
    return check(train(folder, problem, "pretrained_chat", steps=1, precision="float32"))


def some_chats():
    for n, (thing, colour) in enumerate([*tiny_chats.COLOURS.items()] * 10):
        yield turns(*[f"{n}{' and' * (n % 5)} {thing}", colour] * (1 + n % 2))


@pytest.mark.parametrize(
    ("family", "template", "also"),
    [
        ("llama", "llama3", {"packing-leak", "answer-mask", "prompt-tokens"}),
        pytest.param("gpt2", None, {"answer-mask", "prompt-tokens"}, marks=pytest.mark.slow),
        pytest.param("qwen3", "chatml", {"packing-leak", "prompt-tokens"}, marks=pytest.mark.slow),
        pytest.param("lfm2", "mistral", {"prompt-tokens"}, marks=pytest.mark.slow),
        pytest.param("gemma2", "gemma", {"prompt-tokens"}, marks=pytest.mark.slow),
        pytest.param("phi3", "phi3", {"prompt-tokens"}, marks=pytest.mark.slow),
        pytest.param("t5", None, set(), marks=pytest.mark.slow),
    ],
)
def test_our_own_runs_pass(tmp_path, family, template, also):
    report = checked_run(tmp_path, family, TEMPLATES.get(template), some_chats())
    assert report.findings == [] and ALWAYS | also <= set(report.passed), report


def test_a_template_that_doubles_the_start_is_found_in_our_own_run(tmp_path):
    report = checked_run(tmp_path, "llama", "<s>" + TEMPLATES["llama3"], some_chats())
    assert [finding.name for finding in report.findings] == ["doubled-start"]
