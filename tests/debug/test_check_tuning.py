"""`check` on the tuning of language models: in our own runs, and in others' scripts."""

import json
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
import tiny_chats
import tiny_models
import torch
import trl_programs
import tuning_programs
from faulty_programs import FAULTS
from quick_runs import train
from tiny_chats import TEMPLATES, turns
from torch.nn import functional as F

from glassrun._util.names import find
from glassrun.debug import check

pytestmark = pytest.mark.filterwarnings(
    "ignore:TensorBoard will show no graph", "ignore:deprecated"
)
TESTS = Path(__file__).parents[1]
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


def test_the_advice_on_accumulation_gives_the_weights_of_the_stock_trainer(tmp_path, monkeypatch):
    def summed(model, inputs, return_outputs=False, num_items_in_batch=None):
        logits, labels = model(**inputs).logits[:, :-1], inputs["labels"][:, 1:]
        return F.cross_entropy(logits.mT, labels, reduction="sum") / num_items_in_batch

    def weights(bad, **remedy):
        torch.manual_seed(0)
        job = tuning_programs.JOBS["micro_batches_that_each_take_their_own_mean"](bad)
        vars(trainer := job.hugging_faces()).update(remedy)
        trainer.args.max_steps, trainer.args.save_strategy = 1, "no"
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 1.0)
        trainer.train()
        return torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    monkeypatch.chdir(tmp_path)
    twin = weights(False)
    assert not torch.allclose(weights(True), twin, atol=1e-5)
    assert torch.allclose(weights(True, compute_loss=summed), twin, atol=1e-5)


@pytest.fixture(scope="module")
def checked_script(tmp_path_factory):
    command, folder = [sys.executable, TESTS / "forked_checks.py"], tmp_path_factory.mktemp("cwd")
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=folder) as checks:

        def report_of(script, *arguments):
            print(json.dumps([str(TESTS / script), *arguments]), file=checks.stdin, flush=True)
            report = json.loads(checks.stdout.readline())
            assert "error" not in report
            assert [why for why in report["not_run"].values() if "raised" in why] == []
            return [one["name"] for one in report["findings"]], report["passed"]

        yield report_of


PLANTED = [("trl_programs.py", name, one) for name, (_, one) in trl_programs.FAULTS.items()]
FIRST_OF_EACH = {FAULTS[name][1]: name for name in reversed(tuning_programs.JOBS)}
# Hugging Face's Trainer cuts no batch into parts, but accumulates several.
FIRST_OF_EACH["accumulated-loss"] = FIRST_OF_EACH.pop("split-batch")
PLANTED += [("tuning_programs.py", name, one) for one, name in FIRST_OF_EACH.items()]
# Each fault is in the quick tests too, under our own Trainer.
PLANTED = [
    pytest.param(*one, marks=[pytest.mark.long] * (n % 6 > 0)) for n, one in enumerate(PLANTED)
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "name", "finding"), PLANTED)
def test_a_scripts_fault_is_named_and_its_twin_is_clean(checked_script, script, name, finding):
    assert checked_script(script, name, "bad")[0] == [finding]
    findings, passed = checked_script(script, name)
    assert findings == [] and set(passed) >= ALWAYS


@pytest.mark.long
@pytest.mark.parametrize("name", trl_programs.SOUND)
def test_an_ordinary_script_of_trl_has_no_finding(checked_script, name):
    findings, passed = checked_script("trl_programs.py", name)
    assert findings == [] and set(passed) >= ALWAYS


@pytest.mark.long
def test_tuning_on_preferences_has_no_finding(checked_script):
    assert checked_script("trl_programs.py", "preferences")[0] == []


@pytest.mark.long
def test_the_command_fails_on_a_script_of_trl_and_leaves_its_folder_empty(spawn, tmp_path):
    script = (TESTS / "trl_programs.py", "loss_that_ignores_the_steps_count_of_tokens", "bad")
    command = spawn("-m", "glassrun", "check", *script, cwd=tmp_path)
    assert "error [accumulated-loss]" in command.communicate()[0]
    assert command.returncode == 1 and not [*tmp_path.iterdir()]
