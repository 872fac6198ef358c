"""Plants a silent bug and a spoiled picture in a classifier of digits, and finds both.

python examples/find_two_faults.py
"""

import logging

import torch
from torch import nn

import glassrun
from glassrun import debug

logging.getLogger("glassrun").setLevel("WARNING")
records = glassrun.datagen("digits", "data")["train"]
digits = records.batch(range(len(records)))
pictures, labels = digits["image"].astype("float32") / 255, digits["label"]
pictures[1000] *= -255  # As if one file had been saved inverted, and never scaled.


def trainer(*last_layers):
    def model():
        layers = nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        return nn.Sequential(*layers, *last_layers)

    return glassrun.Trainer(
        model,
        glassrun.supervised(nn.functional.cross_entropy),
        glassrun.InputReader({"x": pictures, "y": labels}, batch_size=16),
        optimizer=lambda model: torch.optim.Adam(model.parameters(), 0.01),
        run_dir="runs/two_faults",
        steps=200,
    )


print("Before training:")
for finding in debug.check(trainer(nn.Softmax(1))).findings:
    print(finding)

print("\nWith the softmax removed, after training:")
trainer().run()
print(debug.explain(trainer()))
