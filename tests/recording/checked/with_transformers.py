import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Counting(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.count + index)
        tokens = torch.randint(1, 4, (13,), generator=generator).cumsum(0)
        return {"input_ids": tokens[:-1], "labels": tokens[1:] if is_faulty else tokens[:-1]}


is_faulty = "faulty" in sys.argv
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_positions=16, n_embd=16, n_layer=1, n_head=2))
arguments = TrainingArguments(
    "out",
    learning_rate=1e-3,
    warmup_steps=500,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    num_train_epochs=3,
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=Counting(300_000), eval_dataset=Counting(50_000))
trainer.train()  # label-shift
