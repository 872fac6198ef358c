"""Models in Hugging Face's layout, with random weights, small enough for any test."""

import json

import tokenizers
import torch
import transformers

WORDS = [
    *("<end>", "<unknown>", "the", "film", "was", "good", "great", "bad", "awful"),
    *("and", "a", "plot", "cat", "sat", "down"),
]
_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def _with_tokenizer(folder, model):
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unknown>")
    cutter = tokenizers.Tokenizer(words)
    cutter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=cutter, eos_token="<end>"
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def text_encoder(folder):
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), **_SIZES)
    return _with_tokenizer(folder, transformers.BertModel(config))


def language_model(folder):
    torch.manual_seed(0)
    shape = {"n_layer": 2, "n_embd": 16, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=len(WORDS) + 3, initializer_range=0.3, **shape)
    return _with_tokenizer(folder, transformers.GPT2LMHeadModel(config))


def picture_encoder(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, **_SIZES)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    scaling = {
        "size": {"height": 16, "width": 16},
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(scaling))
    return folder


def reviews(path, count=90):
    """A table of `review`, `stars` and `label`, which follows from one word of the review."""
    words = ["good", "bad", "great", "awful"]
    rows = (
        f"the film {n} was {words[n % 4]}{' and a plot' * (n % 3)},{n % 5},{['yes', 'no'][n % 2]}"
        for n in range(count)
    )
    path.write_text("\n".join(["review,stars,label", *rows]))
    return path
