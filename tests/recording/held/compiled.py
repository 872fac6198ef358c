import torch

assert torch.compile(lambda x: (x + 1).relu())(torch.ones(8)).sum() == 16
