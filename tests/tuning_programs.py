"""Programs that tune a language model of transformers, with a fault planted or only like one.

Each is a function of `bad` that gives a `Job`, which our Trainer or Hugging Face's can run:

    python tuning_programs.py NAME [bad]
"""

import functools
import inspect
import sys
from dataclasses import dataclass, field

import peft
import tiny_models
import torch
import transformers
from faulty_programs import adam, fault, program
from healthy_programs import healthy
from tiny_chats import COLOURS, TEMPLATES, turns
from torch.nn.utils.rnn import pad_sequence

import glassrun

JOBS = {}
THINGS = [*COLOURS] * 12
PAIRS = [
    (f"{n}{' and' * (n % 3)} {thing}?", f"{COLOURS[thing]}{' too' * (n * n % 5)}")
    for n, thing in enumerate(THINGS)
]


def tiny(family="llama", **changes):
    settings = (tiny_models.FAMILIES | tiny_models.ENCODER_DECODERS)[family][0]
    settings = settings | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings |= {"vocab_size": len(tiny_models.byte_tokenizer()), "use_cache": False}
    settings |= {"initializer_range": 0.1, "init_std": 0.1}
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokenizer_with(template=None):
    return tiny_models.byte_tokenizer(starts=True, template=TEMPLATES.get(template, template))


def padding(rows):
    fills = {"labels": -100, "input_ids": 0, "attention_mask": 0, "position_ids": 0}
    return {
        name: pad_sequence([torch.tensor(row[name]) for row in rows], True, fills[name])
        for name in rows[0]
    }


def answered(prompt, answer):
    ids = [*prompt, *answer]
    labels = [-100] * len(prompt) + answer
    return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


@dataclass
class Job:
    """`row` makes an example's features of the job, its question and its answer."""

    row: object = lambda job, question, answer: answered(job.prompt(question), job.answer(answer))
    model: object = field(default_factory=tiny)
    tokenizer: object = field(default_factory=tokenizer_with)
    collate: object = padding
    parts: int = 1
    takes_own_means: bool = False

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, question):
        return self.tokenizer.encode(f"Question: {question}\nAnswer:\n")

    def answer(self, text):
        return self.ids(f"{text}</s>")

    def chat(self, *texts, **options):
        return self.tokenizer.apply_chat_template(turns(*texts), tokenize=False, **options)

    @functools.cached_property
    def rows(self):
        return [self.row(self, *pair) for pair in PAIRS]

    def loss(self, model, batch):
        loss, count = model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()
        is_plain = self.parts == 1 or self.takes_own_means
        return loss if is_plain else glassrun.Mean(loss * count, count)

    def ours(self):
        data = torch.utils.data.DataLoader(self.rows, 8, shuffle=True, collate_fn=self.collate)
        options = {"steps": 4, "microbatches": self.parts, "optimizer": adam(1e-3)}
        return program(self.model, self.loss, data, **options)

    def hugging_faces(self):
        class OwnMeans(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                return model(**inputs).loss

        arguments = transformers.TrainingArguments(
            "tuned", gradient_accumulation_steps=self.parts, learning_rate=1e-3, use_cpu=True
        )
        trainer = OwnMeans if self.takes_own_means else transformers.Trainer
        return trainer(self.model, arguments, self.collate, self.rows, None, self.tokenizer)


def planted(finding, *words):
    def register(job):
        JOBS[job.__name__] = job
        fault(finding, *words)(functools.wraps(job)(lambda bad: job(bad).ours()))
        return job

    return register


def sound(job):
    return healthy(functools.wraps(job)(lambda: job().ours()))


@planted("untrained-end", "'</s>'", "also the padding token")
def end_token_that_doubles_as_padding(bad):
    tokenizer = tokenizer_with()
    tokenizer.pad_token = "</s>" if bad else "<pad>"
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Job(lambda _, q, a: dict(tokenizer(f"{q} {a}</s>")), tiny(), tokenizer, collate)


@planted("untrained-end", "Add it to each answer")
def answers_without_an_end_token(bad):
    return Job(lambda job, q, a: answered(job.prompt(q), job.ids(a) if bad else job.answer(a)))


@planted("untrained-end", "Add it to each answer")
def summaries_without_an_end_token(bad):
    def row(job, question, answer):
        return answered(job.ids(question), [2]) | {"labels": job.ids(answer) + [2] * (not bad)}

    return Job(row, tiny("bart"))


@planted("doubled-start", "'<s><s>", "add_special_tokens=False")
def start_token_from_both_template_and_tokenizer(bad):
    def row(job, question, answer):
        ids = job.tokenizer.encode(job.chat(question, answer), add_special_tokens=bad)
        return answered([], ids)

    return Job(row, tokenizer=tokenizer_with("llama3"))


@planted("empty-answers", "32 of 32 examples")
def answers_that_are_truncated_away(bad):
    def row(job, question, answer):
        whole = answered(job.prompt(question), job.answer(answer))
        return {name: values[: 16 if bad else 64] for name, values in whole.items()}

    return Job(row)


@planted("answer-mask", "misplaced", "Answer:")
def mask_that_counts_one_token_too_many(bad):
    def row(job, question, answer):
        ids, count = job.prompt(question) + job.answer(answer), len(job.prompt(question)) + bad
        return answered(ids[:count], ids[count:])

    return Job(row)


@planted("answer-mask", "inverted")
def mask_that_keeps_the_prompt(bad):
    def row(job, question, answer):
        prompt, answer = job.prompt(question), job.answer(answer)
        inverted = {"labels": prompt + [-100] * len(answer)}
        return answered(prompt, answer) | (inverted if bad else {})

    return Job(row)


@planted("label-shift", "shifted twice")
def labels_that_the_model_shifts_again(bad):
    def row(job, question, answer):
        whole = answered(job.prompt(question), job.answer(answer))
        return whole | {"labels": whole["labels"][bad:] + [-100] * bad}

    return Job(row)


def _two_in_a_row(job, question, answer):
    one = answered(job.prompt(question), job.answer(answer))
    other = answered(job.prompt(answer), job.answer(question))
    positions = [*range(len(one["labels"])), *range(len(other["labels"]))]
    return {name: one[name] + other[name] for name in one} | {"position_ids": positions}


def _packed(*left_out):
    return Job(lambda *own: {k: v for k, v in _two_in_a_row(*own).items() if k not in left_out})


@planted("packing-leak", "see each other")
def packing_with_a_mask_that_overrules_the_positions(bad):
    return _packed() if bad else _packed("attention_mask")


@planted("packing-leak", "see each other")
def packing_without_positions(bad):
    return _packed("position_ids" if bad else "attention_mask")


@planted("split-batch", "mean over tokens")
def micro_batches_that_each_take_their_own_mean(bad):
    return Job(parts=4, takes_own_means=bad)


@planted("frozen-tokens", "'<colour>'", "input embeddings")
def new_token_under_lora(bad):
    job = Job(lambda job, q, a: answered(job.prompt(q), job.answer(f"<colour>{a}")))
    job.tokenizer.add_tokens("<colour>")
    job.model = tiny(tie_word_embeddings=True)
    job.model.resize_token_embeddings(len(job.tokenizer))
    new = None if bad else job.ids("<colour>")
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=new)
    job.model = peft.get_peft_model(job.model, config)
    return job


@planted("prompt-tokens", "the chat template ends a prompt")
def chat_written_by_hand_without_a_line_break(bad):
    def row(job, question, answer):
        prompt = job.chat(question, add_generation_prompt=True)
        return answered(job.ids(prompt.rstrip() + " " if bad else prompt), job.answer(answer))

    return Job(row, tokenizer=tokenizer_with("chatml"))


@planted("prompt-tokens", "tokenised apart", "' the'")
def prompt_joined_from_parts(bad):
    def row(job, question, answer):
        parts = ["<s>Question: ", f"the {question}", "\nAnswer:\n"]
        ids = [one for part in (parts if bad else ["".join(parts)]) for one in job.ids(part)]
        return answered(ids, job.answer(answer))

    return Job(row)


@planted("prompt-tokens", "start token")
def prompt_without_its_start_token(bad):
    return Job(lambda job, q, a: answered(job.prompt(q)[bad:], job.answer(a)))


@sound
def blocks_cut_from_a_stream_of_documents():
    return Job(lambda job, q, a: answered([], job.ids(f"{a}</s><s>{q}</s><s>{a} {q}" * 2)[:24]))


@sound
def blocks_of_text_with_no_end_token():
    return Job(lambda job, q, a: answered([], job.ids(f"{a} {q} " * 4)[:24]))


@sound
def texts_that_are_split_anywhere():
    def row(job, question, answer):
        ids = job.tokenizer.encode(f"Note: {question} {answer}</s>")
        return answered(ids[:-4], ids[-4:])

    return Job(row)


@sound
def a_tied_end_token_that_is_the_embeddings_padding():
    job = inspect.unwrap(chats_of_two_turns_padded_on_the_left)()
    job.model = tiny(tie_word_embeddings=True, pad_token_id=2)
    return job


@sound
def answers_of_one_token():
    return Job(lambda job, q, a: answered(job.prompt(q), job.ids(a)[:1]))


@sound
def chats_of_two_turns_padded_on_the_left():
    def row(job, question, answer):
        turn = job.ids(f"[INST] {question} [/INST]"), job.ids(f" {answer}</s>")
        first, second = answered([1, *turn[0]], turn[1]), answered([1, *turn[0]], turn[1])
        return {name: first[name] + second[name] for name in first}

    tokenizer = tokenizer_with("mistral")
    tokenizer.padding_side = "left"
    return Job(row, tiny("gemma2"), tokenizer, transformers.DataCollatorForSeq2Seq(tokenizer))


if __name__ == "__main__":
    torch.manual_seed(0)
    JOBS[sys.argv[1]](sys.argv[2:] == ["bad"]).hugging_faces().train()
