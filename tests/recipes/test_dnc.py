import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from glassrun import DNC, GlassrunError, GlassrunWarning, capture
from glassrun._recipes.dnc import model as dnc_model
from glassrun._recipes.dnc.problems import AssociativeRecall, Copy, CopySeries, RepeatCopy
from glassrun._recipes.dnc.recipe import DNCRecipe

IMPROVEMENTS = {"masked_lookup": True, "wipe_freed": True, "sharpen_links": True}


def small(**options):
    torch.manual_seed(0)
    return DNC(3, 2, **{"hidden_size": 4, "slots": 5, "width": 3, "read_heads": 2} | options)


@pytest.mark.parametrize("improved", [False, True])
def test_the_memory_view_follows_the_equations_at_every_step(improved):
    model = small(**IMPROVEMENTS if improved else {}).double()
    with capture(model) as seen:
        model(3 * torch.randn(1, 8, 3))

    def content(memory, key, strength, mask):
        memory, key = memory * mask, key * mask
        norms = np.sqrt(((memory**2).sum(1) + 1e-6) * (key @ key + 1e-6))
        scores = np.exp(strength * (memory @ key) / norms)
        return scores / scores.sum()

    memory, links, reads = np.full((5, 3), 1e-6), np.zeros((5, 5)), np.zeros((2, 5))
    usage = write = precedence = np.zeros(5)
    for time in range(8):
        at = {name: values[time][0].numpy() for name, values in seen.items() if len(values) == 8}
        retention = (1 - at["free_gates"] * reads).prod(0)
        usage = (usage + write - usage * write) * retention
        allocation, earlier = np.zeros(5), 1
        for slot in np.argsort(at["usage"], kind="stable"):  # rounding decides near ties
            allocation[slot], earlier = (1 - usage[slot]) * earlier, earlier * usage[slot]
        mask, share = at.get("write_mask", [1])[0], at["allocation_gate"][0]
        found = content(memory, at["write_key"][0], at["write_strength"][0], mask)
        write = at["write_gate"][0] * (share * allocation + (1 - share) * found)
        memory = memory * retention[:, None] if improved else memory
        memory = memory * (1 - np.outer(write, at["erase_vector"]))
        memory = memory + np.outer(write, at["write_vector"])
        links = (1 - write[:, None] - write) * links + np.outer(write, precedence)
        np.fill_diagonal(links, 0)
        precedence = (1 - write.sum()) * precedence + write
        for head in range(2):
            steps = np.stack([links.T @ reads[head], links @ reads[head]])
            if improved:
                steps = (steps + 1e-6) ** at["sharpness"][head][:, None]
                steps /= steps.sum(1, keepdims=True)
            mask = at.get("read_masks", [1, 1])[head]
            found = content(memory, at["read_keys"][head], at["read_strengths"][head], mask)
            reads[head] = at["read_modes"][head] @ np.stack([steps[0], found, steps[1]])
        expected = {"memory": memory, "links": links, "precedence": precedence, "usage": usage}
        expected |= {"write_weights": write, "read_weights": reads, "read_vectors": reads @ memory}
        for name, value in expected.items():
            np.testing.assert_allclose(at[name], value, atol=1e-4, err_msg=f"{name} at {time}")


def test_addressing_by_age_follows_its_equations_at_every_step():
    model = small(addressing="age").double()
    with capture(model) as seen:
        model(3 * torch.randn(1, 8, 3))
    ages, reads = np.full(5, 5.0), np.zeros((2, 5))
    for time in range(8):
        at = {name: values[time][0].numpy() for name, values in seen.items() if len(values) == 8}
        np.testing.assert_array_equal(at["allocation"], np.eye(5)[ages.argmax()])
        ages = (ages + 1) * (1 - at["write_weights"])
        memory, keys, older = at["memory"], at["read_keys"], ages - (reads @ ages)[:, None]
        norms = np.sqrt(np.outer((keys**2).sum(1) + 1e-6, (memory**2).sum(1) + 1e-6))
        scores = at["read_strengths"] * (keys @ memory.T) / norms - at["recency"] * ages
        scores = np.exp(scores + at["direction"] * older / (1 + abs(older)))
        reads = scores / scores.sum(1, keepdims=True)
        np.testing.assert_allclose(at["ages"], ages)
        np.testing.assert_allclose(at["read_weights"], reads)


def test_an_untrained_residual_memory_keeps_its_latest_inputs():
    torch.manual_seed(0)
    model = DNC(32, 1, slots=4, width=32, addressing="age", residual=True)
    inputs = torch.randn(1, 6, 32)
    with capture(model, "memory") as seen:
        model(inputs)
    likeness = torch.cosine_similarity(seen["memory"][-1][0], inputs[0, [4, 5, 2, 3]])
    assert likeness.min() > 0.95


@pytest.mark.parametrize("controller", ["lstm", "feedforward"])
def test_a_sequence_that_overfills_the_memory_trains_every_weight_finitely(controller):
    model = small(controller=controller, **IMPROVEMENTS)
    model(10 * torch.randn(2, 60, 3)).square().sum().backward()
    assert all(w.grad.isfinite().all() and w.grad.any() for w in model.parameters())


def test_the_number_of_slots_can_change_after_training():
    model = small(slots=9)
    model.load_state_dict(small().state_dict())
    model.slots = 40
    with capture(model, "links") as seen:
        model(torch.randn(2, 3, 3))
    assert seen.stack("links").shape == (3, 2, 40, 40)


@pytest.mark.slow
def test_the_compiled_cell_is_one_graph_with_the_same_gradients(monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, inputs = CompileCounterWithBackend("aot_eager"), torch.randn(2, 4, 3)
    compile_step = functools.partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(dnc_model, "_compile", functools.cache(compile_step))
    gradients = [
        torch.autograd.grad(model(inputs).square().sum(), list(model.parameters()))
        for model in (small(), small(compile_cell=True))
    ]
    torch.testing.assert_close(*gradients)
    assert counter.frame_count == 1


@pytest.mark.slow
def test_without_a_compiler_the_cell_says_so_once_and_runs_plainly(tmp_path):
    from torch._inductor import config

    model, inputs = small(compile_cell=True, read_heads=1), torch.randn(2, 3, 3)
    missing = {"cpp.cxx": (str(tmp_path / "no-compiler"),), "force_disable_caches": True}
    with config.patch(missing), pytest.warns(GlassrunWarning, match="runs uncompiled") as warned:
        outputs = model(inputs)
    assert [warning.category for warning in warned].count(GlassrunWarning) == 1
    assert torch.equal(outputs, model.eval()(inputs))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gives_the_same_outputs_and_probed_gradients():
    model, inputs, results = small(**IMPROVEMENTS), torch.randn(2, 4, 3), []
    for device in ("cpu", "cuda"):
        with capture(model, "memory", gradients=True) as seen:
            model.to(device)(inputs.to(device)).sum().backward()
        results.append([seen["memory"], seen.gradients["memory"]])
    torch.testing.assert_close(*results, check_device=False, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: small(controller="gru"), "'lstm' or 'feedforward', not 'gru'"),
        (lambda: small(addressing="time"), "'links' or 'age', not 'time'"),
        (lambda: small(addressing="age", sharpen_links=True), "has no links"),
        (lambda: small(residual=True, width=4), "must be theirs, 3"),
        (lambda: small(slots=0), "slots must be at least 1"),
        (lambda: small()(torch.zeros(4, 3)), r"\[batch, time, 3\].*\[4, 3\]"),
        (lambda: Copy(bits=0), "--bits must be at least 1"),
        (lambda: Copy(min_length=11), "--max-length must be from"),
        (lambda: RepeatCopy(max_repeats=200), "at most 127"),
        (lambda: AssociativeRecall(bits=1, item_length=1), "more --bits"),
    ],
)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(GlassrunError, match=message):
        attempt()


def examples(problem):
    """The inputs of each example, and the answers that count."""
    for example in problem(eval_examples=30).generate("eval"):
        asked = example["mask"] == 1
        assert not example["inputs"][asked].any()
        yield example["inputs"], example["targets"][asked]


def shown(inputs, bits=5):
    return (inputs[inputs[:, 0] != 0, :bits] + 1) // 2


@pytest.mark.parametrize(("problem", "copies"), [(Copy, 1), (CopySeries, 4)])
def test_the_answer_to_a_copy_is_what_was_shown(problem, copies):
    for inputs, answer in examples(problem):
        np.testing.assert_array_equal(answer, shown(inputs))
        assert inputs[:, 5].sum() == copies


def test_a_repeated_copy_repeats_as_told_and_then_ends():
    for inputs, answer in examples(RepeatCopy):
        repeated = np.tile(shown(inputs), (inputs[:, 6].max(), 1))
        np.testing.assert_array_equal(answer[:-1, :5], repeated)
        assert answer[:, 5].tolist() == [0] * len(repeated) + [1]


def test_recall_asks_for_the_item_after_the_query():
    for inputs, answer in examples(AssociativeRecall):
        *items, query = shown(inputs, 6).reshape(-1, 3, 6).tolist()
        assert answer.tolist() == items[items.index(query) + 1]


def test_only_the_answers_count_towards_the_metrics():
    batch = {
        "inputs": torch.zeros(3, 2, 2),
        "targets": torch.tensor([[[0, 0], [1, 1]], [[1, 1], [0, 0]], [[0, 1], [1, 1]]]),
        "mask": torch.tensor([[0, 1], [0, 1], [1, 1]]),
    }
    recipe = SimpleNamespace(_reads_stories=False)
    metrics = DNCRecipe.loss(recipe, lambda inputs: inputs + 1, batch)
    assert metrics["exact_match"].compute() == pytest.approx(1 / 3)
    assert metrics["bit_errors"].compute() == pytest.approx((0 + 2 + 1) / 3)
    assert metrics["loss"].count == 8
