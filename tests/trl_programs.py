"""Scripts of TRL's SFTTrainer, with a fault planted or none: `python trl_programs.py NAME [bad]`"""

import sys

import datasets
import peft
import torch
import transformers
import trl
from tiny_chats import TEMPLATES, turns
from tuning_programs import PAIRS, tiny, tokenizer_with

FAULTS, SOUND = {}, []


def planted(finding):
    return lambda script: FAULTS.setdefault(script.__name__, (script, finding))


def sound(script):
    SOUND.append(script.__name__)
    return script


def completion(question, answer):
    return {"prompt": f"Question: {question}\nAnswer:\n", "completion": answer}


def chat(question, answer):
    return {"messages": turns(question, answer)}


def tokenised(question, answer, extra=0):
    tokenizer, parts = tokenizer_with(), completion(question, answer)
    ids = tokenizer.encode(f"{parts['prompt']}{answer}</s>")
    count = len(tokenizer.encode(parts["prompt"])) + extra
    return {"input_ids": ids, "completion_mask": [0] * count + [1] * (len(ids) - count)}


def sft(row=completion, model=None, tokenizer=None, kind=None, given=(), **settings):
    rows = datasets.Dataset.from_list([row(*pair) for pair in PAIRS])
    return (kind or trl.SFTTrainer)(
        model or tiny(),
        trl.SFTConfig("tuned", use_cpu=True, **settings),
        train_dataset=rows.select(range(40)),
        eval_dataset=rows.select(range(40, len(rows))),
        processing_class=tokenizer or tokenizer_with(),
        **dict(given),
    )


def lora(**options):
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return {"peft_config": config}


@planted("untrained-end")
def collator_that_masks_the_end_token_as_padding(bad):
    tokenizer = tokenizer_with()
    tokenizer.pad_token = "</s>"
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)

    def collate(rows):
        return collator([{"input_ids": row["input_ids"]} for row in rows])

    given = {"data_collator": collate} if bad else {}
    return sft(lambda q, a: {"text": f"{q} {a}"}, tokenizer=tokenizer, given=given)


@planted("doubled-start")
def chats_that_are_made_into_text_first(bad):
    tokenizer = tokenizer_with("llama3")

    def text(question, answer):
        return {"text": tokenizer.apply_chat_template(turns(question, answer), tokenize=False)}

    return sft(text if bad else chat, tokenizer=tokenizer)


@planted("empty-answers")
def collator_that_never_finds_the_marker_of_an_answer(bad):
    tokenizer = tokenizer_with()
    marker = tokenizer.encode("Answer:\n", add_special_tokens=bad)
    pad = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)

    def masked(ids):
        ends = (at for at in range(len(ids)) if ids[:at][-len(marker) :] == marker)
        count = next(ends, len(ids))
        return {"input_ids": ids, "labels": [-100] * count + ids[count:]}

    return sft(given={"data_collator": lambda rows: pad([masked(r["input_ids"]) for r in rows])})


@planted("answer-mask")
def completion_mask_that_begins_too_late(bad):
    return sft(lambda q, a: tokenised(q, a, extra=bad), completion_only_loss=True)


@planted("label-shift")
def labels_that_are_shifted_beforehand(bad):
    def row(question, answer):
        ids = tokenised(question, answer)["input_ids"]
        return {"input_ids": ids[:-1], "labels": ids[1:]} if bad else {"input_ids": ids}

    return sft(row)


@planted("packing-leak")
def packing_that_wraps_examples(bad):
    return sft(packing=True, packing_strategy="wrapped" if bad else "bfd", max_length=96)


@planted("packing-leak")
def packing_for_a_model_that_ignores_positions(bad):
    return sft(model=tiny("bloom"), packing=bad, max_length=96)


@planted("accumulated-loss")
def loss_that_ignores_the_steps_count_of_tokens(bad):
    class Own(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            count = None if bad else num_items_in_batch
            return super().compute_loss(model, inputs, return_outputs, count)

    return sft(kind=Own, per_device_train_batch_size=2, gradient_accumulation_steps=4)


@planted("frozen-tokens")
def new_token_under_lora(bad):
    tokenizer, model = tokenizer_with(), tiny()
    tokenizer.add_tokens("<colour>")
    model.resize_token_embeddings(len(tokenizer))
    given = lora(modules_to_save=None if bad else ["embed_tokens", "lm_head"])
    return sft(lambda q, a: completion(q, f"<colour>{a}"), model, tokenizer, given=given)


@planted("prompt-tokens")
def formatting_function_with_a_slip_in_the_template(bad):
    def text(row):
        question, answer = (one["content"] for one in row["turns"])
        gap = " " if bad else "\n"
        return f"<|turn|>user\n{question}<|end|>\n<|turn|>assistant{gap}{answer}<|end|>\n"

    tokenizer = tokenizer_with("chatml")
    return sft(lambda *p: {"turns": turns(*p)}, None, tokenizer, given={"formatting_func": text})


@sound
def completions_with_every_default():
    return sft()


@sound
def chats_under_lora_with_accumulation_and_evaluation():
    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "warmup_steps": 5}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 2e-4}
    tokenizer, given = tokenizer_with("chatml"), lora(lora_dropout=0.05)
    return sft(chat, tiny("qwen3"), tokenizer, given=given, **steps, **evaluation)


@sound
def chats_that_train_only_the_assistant():
    turn = "{{ m.content | trim }}<|end|>"
    marked = f"{{% if m.role == 'assistant' %}}{{% generation %}}{turn}{{% endgeneration %}}"
    template = TEMPLATES["llama3"].replace(turn, f"{marked}{{% else %}}{turn}{{% endif %}}")
    tokenizer = tokenizer_with(template)
    return sft(
        lambda q, a: {"messages": turns(q, a, a, q)}, None, tokenizer, assistant_only_loss=True
    )


@sound
def plain_text_that_is_wrapped():
    settings = {"packing": True, "packing_strategy": "wrapped", "max_length": 24}
    return sft(lambda q, a: {"text": f"{q} {a}"}, tiny("gpt2"), **settings)


@sound
def chats_without_padding_and_with_noisy_embeddings():
    def row(question, answer):
        return {"prompt": turns(question), "completion": turns(question, answer)[1:]}

    settings = {"padding_free": True, "max_length": None, "neftune_noise_alpha": 5}
    return sft(row, tiny("gemma2").bfloat16(), tokenizer_with("gemma"), given=lora(), **settings)


def preferences():
    """Its loss is no cross-entropy, so the checks of tuning cannot run."""
    rows = [{"prompt": f"{q}\n", "chosen": a, "rejected": q} for q, a in PAIRS]
    settings, data = trl.DPOConfig("tuned", use_cpu=True), datasets.Dataset.from_list(rows)
    given = {"train_dataset": data, "processing_class": tokenizer_with(), **lora()}
    return trl.DPOTrainer(tiny(), args=settings, **given)


if __name__ == "__main__":
    torch.manual_seed(0)
    name, is_bad = sys.argv[1], sys.argv[2:] == ["bad"]
    (FAULTS[name][0](is_bad) if name in FAULTS else globals()[name]()).train()
