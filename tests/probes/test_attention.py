import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

from glassrun import capture


class Attend(nn.Module):
    def forward(self, *arguments, **options):
        return imported_by_name(*arguments, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.1, "enable_gqa": True},
        {"attn_mask": torch.arange(35).view(5, 7) > 8},
        {"attn_mask": torch.arange(35.0).view(5, 7) / 9},
    ],
)
def test_the_weights_give_the_fused_result(options):
    torch.manual_seed(0)
    groups = 2 if options.get("enable_gqa") else 1
    queries, (keys, values) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 4 // groups, 7, 8)
    with capture(model := nn.Sequential(Attend()), "0.attention_weights") as seen:
        result = model[0](queries, keys, values, **options)
    assert torch.equal(result, imported_by_name(queries, keys, values, **options))
    (weights,) = seen["0.attention_weights"]
    torch.testing.assert_close(weights @ values.repeat_interleave(groups, 1), result)


def test_nothing_stays_wrapped():
    before = (
        functional.scaled_dot_product_attention,
        nn.MultiheadAttention.forward,
        imported_by_name,
    )
    with pytest.raises(ZeroDivisionError), capture(Attend()), capture(None):
        raise ZeroDivisionError
    assert before == (
        functional.scaled_dot_product_attention,
        nn.MultiheadAttention.forward,
        imported_by_name,
    )


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
def test_multihead_attention_gives_each_head_and_draws_no_numbers(training, need_weights):
    layer, x = (
        nn.MultiheadAttention(8, 2, 0.5, batch_first=True).train(training),
        torch.randn(3, 5, 8),
    )

    def run():
        torch.manual_seed(0)
        with torch.set_grad_enabled(training):
            return layer(x, x, x, need_weights=need_weights)[0], torch.rand(1)

    with capture(layer, "attention_weights") as seen:
        watched = run()
    torch.testing.assert_close(watched, run(), rtol=0, atol=0)
    expected = layer.eval()(x, x, x, average_attn_weights=False)[1]
    torch.testing.assert_close(seen["attention_weights"], [expected])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_encoders_nested_fast_path_gives_ordinary_tensors():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        plain = model(x, src_key_padding_mask=padding)
        with capture(model) as seen:
            torch.testing.assert_close(model(x, src_key_padding_mask=padding), plain)
    assert not plain[1, 3:].any(), "the fast path, which zeroes the padding, was not taken"
    assert seen.stack("layers.1").shape == (1, 2, 5, 8)
    (weights,) = seen["layers.1.self_attn.attention_weights"]
    assert weights.shape == (2, 2, 5, 5) and not weights[1, :, :3, 3:].any()
    torch.testing.assert_close(weights[1, :, :3].sum(-1), torch.ones(2, 3))


def test_a_hugging_face_model_gives_what_its_eager_attention_does():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.LlamaConfig(
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5, **sizes
    )
    model, tokens = transformers.LlamaModel(config).eval(), torch.arange(12).view(2, 6)
    with capture(model, "*.attention_weights") as seen:
        watched = model(tokens).last_hidden_state
    assert torch.equal(watched, model(tokens).last_hidden_state)
    model.set_attn_implementation("eager")
    expected = model(tokens, output_attentions=True).attentions[0]
    torch.testing.assert_close(seen["layers.0.self_attn.attention_weights"], [expected])


@pytest.mark.parametrize("kind", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias_masks_as_it_does_unwatched(kind):
    from torch.nn.attention import bias

    queries, (keys, values) = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 4, 5, 8)
    call = queries, keys, values, getattr(bias, kind)(3, 5)
    stored, dispatch = imported_by_name, vars(bias.CausalBias)["__torch_function__"]
    expected = stored(*call)
    with capture(model := Attend(), "attention_weights") as seen:
        assert torch.equal(model(*call), expected)
    with capture(model):
        assert torch.equal(stored(*call), expected)
    (weights,) = seen["attention_weights"]
    torch.testing.assert_close(weights @ values, expected)
    assert vars(bias.CausalBias)["__torch_function__"] is dispatch
