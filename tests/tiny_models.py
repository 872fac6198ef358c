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


_DECODER = {
    **_SIZES,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.3,
}
_LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
_LINEAR |= {f"linear_num_{name}_heads": 2 for name in ("key", "value")}
_BART = {
    f"{part}_{k}": v
    for part in ("encoder", "decoder")
    for k, v in (("layers", 1), ("ffn_dim", 16), ("attention_heads", 2))
}
# The settings of each family, and whether its tokenizer begins a text with a start token.
FAMILIES = {
    "gpt2": ({"n_layer": 2, "n_embd": 16, "n_head": 2, "initializer_range": 0.3}, False),
    "gpt_neox": ({**_SIZES, "initializer_range": 0.3}, False),
    "bloom": ({"hidden_size": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}, False),
    "opt": ({**_SIZES, "ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.3}, True),
    "llama": (_DECODER, True),
    "mistral": ({**_DECODER, "sliding_window": 4}, True),
    "gemma2": ({**_DECODER, "final_logit_softcapping": 2.0}, True),
    "gemma3_text": ({**_DECODER, "hidden_size": 24, "sliding_window": 4}, True),
    "phi3": (_DECODER, False),
    "qwen3": (_DECODER, False),
    "qwen3_5_text": (
        {**_DECODER, **_LINEAR, "layer_types": ["linear_attention", "full_attention"]},
        False,
    ),
    "lfm2": ({**_DECODER, "layer_types": ["conv", "full_attention"]}, True),
    "mamba": ({"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}, False),
}
ENCODER_DECODERS = {
    "t5": (
        {
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 16,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
        False,
    ),
    "bart": (
        {
            "d_model": 16,
            **_BART,
            "init_std": 0.3,
            "decoder_start_token_id": 2,
            "forced_eos_token_id": None,
        },
        True,
    ),
}
MARKERS = ["<pad>", "<s>", "</s>", "<|turn|>", "<|end|>"]


def byte_tokenizer(*, starts=False, ends=False, template=None):
    """It spells any text, and has merges that cross the end of a prompt such as 'Answer: '."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("a", "t")]
    tokens = [*MARKERS, *alphabet, *map("".join, merges)]
    cutter = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: n for n, t in enumerate(tokens)}, merges)
    )
    cutter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    cutter.decoder = tokenizers.decoders.ByteLevel()
    cutter.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{'<s> ' if starts else ''}$A{' </s>' if ends else ''}",
        special_tokens=[("<s>", 1), ("</s>", 2)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=cutter,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=MARKERS[3:],
        chat_template=template,
    )


def of_family(folder, family, *, template=None, dtype=torch.float32, **changes):
    """A model that writes text. It has spare rows, and `<|end|>` stops it as `</s>` does."""
    settings, starts = (FAMILIES | ENCODER_DECODERS)[family]
    has_encoder = family in ENCODER_DECODERS
    tokenizer = byte_tokenizer(starts=starts, ends=has_encoder, template=template)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = settings | ids | {"vocab_size": len(tokenizer) + 6} | changes
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings))
    model.generation_config.eos_token_id = [2, 4]
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
