"""A diffusion model of a ring of points, with samples from its averaged weights.

python examples/diffusion.py
"""

import torch
from torch import nn

import glassrun

LEVELS = 50
# The share of the signal's variance that is left at each level of noise.
SIGNAL = torch.linspace(0.02, 0.97, LEVELS).mul(torch.pi / 2).cos().square()


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [nn.Linear(3, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(128, 2))
        self.register_buffer("signal", SIGNAL[:, None], persistent=False)

    def forward(self, noisy, levels):
        """The clean points that it takes the noisy ones to have come from."""
        return self.layers(torch.cat([noisy, 4 * levels[:, None] / LEVELS - 2], 1))

    def noised(self, clean, levels, noise):
        return self.signal[levels].sqrt() * clean + (1 - self.signal[levels]).sqrt() * noise

    @torch.no_grad()
    def sample(self, count):
        clean = self.signal.new_zeros(count, 2)
        for level in reversed(range(LEVELS)):
            levels = torch.full((count,), level, device=clean.device)
            clean = self(self.noised(clean, levels, torch.randn_like(clean)), levels)
        return clean


def loss(model, batch):
    clean = batch["x"]
    levels = torch.randint(LEVELS, (len(clean),), device=clean.device)
    noisy = model.noised(clean, levels, torch.randn_like(clean))
    return (model(noisy, levels) - clean).square().mean()


def draw_samples(step):
    with step.averaged() as model:
        points = model.eval().sample(2000).cpu()  # Training mode comes back by itself.
    counts = torch.histogramdd(points, bins=[64, 64], range=[-3, 3, -3, 3]).hist
    step.writer.add_image("samples", counts / counts.max(), dataformats="HW")
    return {"distance": (points.norm(dim=1) - 2).abs().median()}


angles = torch.linspace(0, 2 * torch.pi, 4096)
ring = 2 * torch.stack([angles.cos(), angles.sin()], 1)
trainer = glassrun.Trainer(
    Denoiser,
    loss,
    glassrun.InputReader({"x": ring}, batch_size=256),
    run_dir="runs/diffusion",
    steps=1500,
    optimizer=lambda model: torch.optim.Adam(model.parameters(), 5e-3),
    ema=0.99,
    hooks={"samples": glassrun.every(500, draw_samples)},
)
for step in trainer.iterate():
    if step.number % 500 == 0:
        distance = step.results["samples"]["distance"]
        print(f"step {step.number}, median distance from the ring: {distance:.3f}")
