import json
import os
from pathlib import Path

from recording.projects import record

SCRIPT = """
import atexit, sys, warnings, weakref
import torch
from torch.utils.data import DataLoader, TensorDataset

device, waits = sys.argv[1], []
if device == "pretend":
    from pretend_device import backend
    waits = backend.waits
    atexit.unregister(weakref.finalize._exitfunc)  # Or the device would end before the recorder.
torch.manual_seed(0)
x = torch.randn(480, 4)
y = (x[:, 0] > 0).long()
x[400] *= -900
layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2)
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.03, foreach=False)
for step, (x, y) in enumerate(DataLoader(TensorDataset(x, y), 8), 1):
    x, y = x.to(device), y.to(device)
    waits.clear()
    if device == "cuda" and step > 3:
        torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as seen:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    for wait in [*waits, *(k for k in seen if "a synchronizing" in str(k.message))] * (step > 3):
        print(step, wait)
"""


def test_a_script_is_recorded_without_a_wait_and_explained(tmp_path, device, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    Path("train.py").write_text(SCRIPT)
    done = record(tmp_path, "run", "train.py", device)
    assert done.stdout == "" and "Recorded 60 steps" in done.stderr and "fail" not in done.stderr
    asking = "--json", "--run-dir", "run", "train.py", device
    found = json.loads(cli("rewind", "--step", 40, *asking).stdout)
    assert found["exact"] and found["start"] > 1
    assert json.loads(cli("explain", *asking).stdout)["examples"] == [400]
