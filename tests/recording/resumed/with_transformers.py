"""Hugging Face's Trainer restores everything, unless a file of its checkpoint is gone."""

import argparse
import os
import signal
from pathlib import Path

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--forget", nargs="*", default=[])
parser.add_argument("--save-at", type=int, default=16)
parser.add_argument("--kill-at", type=int)
parser.add_argument("--steps", type=int, default=36)
options = parser.parse_args()


class Saving(transformers.TrainerCallback):
    def on_step_end(self, arguments, state, control, **_):
        control.should_save = state.global_step == options.save_at
        if state.global_step == options.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


transformers.set_seed(0)
examples = [{"input_ids": row, "labels": row} for row in torch.randint(16, (64, 4))]
config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=4)
arguments = transformers.TrainingArguments(
    "out",
    max_steps=options.steps,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    warmup_steps=2,
    save_strategy="no",
    use_cpu=True,
    disable_tqdm=True,
    report_to=[],
    ignore_data_skip="skip" in options.forget,
)
checkpoint = Path(f"out/checkpoint-{options.save_at}")
for part, name in [("optimizer", "optimizer.pt"), ("torch", "rng_state.pth")]:
    if part in options.forget:
        (checkpoint / name).unlink()
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Saving()])
trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint.exists() else None)
print(model.lm_head.weight.sum().item())
