"""The check of an exported language model, from messages to answer, by transformers alone."""

from pathlib import Path
from typing import Any

import torch

from glassrun._serving.writers import ChatWriter
from glassrun._tasks.decoding.model import pad
from glassrun._util.errors import GlassrunError, import_extra

_QUESTION = {"role": "user", "content": "Où est la gare? Answer in 3 words."}
_CHATS = ([_QUESTION], [_QUESTION, {"role": "assistant", "content": "Over there."}, _QUESTION])
_NEW_TOKENS = 24
# As a share of the largest logit. Merged weights round otherwise, and many layers magnify that.
MERGING_TOLERANCE = 1e-3


def check_answers(writer: ChatWriter, exported: Any, folder: Path) -> None:
    """`exported` is transformers' model, as it was loaded from `folder`."""
    auto = import_extra("transformers", "pretrained").AutoTokenizer
    tokenizer = auto.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    ends = exported.generation_config.eos_token_id
    if {*(ends if isinstance(ends, list) else [ends])} != {*writer.vocabulary.stop_ids}:
        raise GlassrunError("The export fails its check: it has other stop tokens than the run.")
    for messages in _CHATS:
        try:
            prompt = writer.of_messages(messages)
        except GlassrunError:
            if len(messages) > 1:  # A template may refuse turns, or a context be too short.
                continue
            raise
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if writer.template.cut(given) != (prompt.source or prompt.tokens):
            raise GlassrunError("The export fails its check: its template gives other tokens.")
        ids, lengths = pad([prompt.source or prompt.tokens], torch.device("cpu"))
        limit, start = writer.limit(prompt, _NEW_TOKENS), len(prompt.tokens)
        whole = exported.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit)
        tokens = torch.cat([torch.tensor(prompt.tokens), whole[0, start:]])
        logits = writer.model(tokens[None, :-1], *((ids, lengths) if prompt.source else ()))[0]
        behind = logits.amax(1) - logits.gather(1, tokens[1:, None])[:, 0]
        if not behind[start - 1 :].max() <= MERGING_TOLERANCE * logits.abs().max():
            answer = writer.text(prompt, tokens[start:].tolist())
            raise GlassrunError(f"The export fails its check: the run would not answer {answer!r}.")
