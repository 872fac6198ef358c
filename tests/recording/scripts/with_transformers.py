import torch
import transformers
from pictures import SPOILT, Points, digest, network
from torch.nn.functional import cross_entropy


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        logits = self.network(x)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


transformers.set_seed(0)
arguments = transformers.TrainingArguments(
    "out",
    num_train_epochs=4,
    learning_rate=0.01,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    dataloader_num_workers=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    save_total_limit=2,
    use_cpu=True,
)
model = Classifier()
data = Points(spoilt=SPOILT)
transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=Points(64)).train()
print(digest(model))
