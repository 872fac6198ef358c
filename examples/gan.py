"""A GAN that learns a ring of points, with two optimizers that take turns.

python examples/gan.py
"""

import torch
from torch import nn
from torch.nn import functional

import glassrun

NOISE = 8


def layers(inputs, outputs):
    hidden = [nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()]
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.forger, self.critic = layers(NOISE, 2), layers(2, 1)

    def forge(self, like):
        return self.forger(torch.randn(len(like), NOISE, device=like.device))


def critic_loss(model, batch):
    real = batch["x"].detach().requires_grad_()
    on_real, on_fake = model.critic(real), model.critic(model.forge(real))
    # A penalty on the critic's slope at real points keeps the two from circling each other.
    (slope,) = torch.autograd.grad(on_real.sum(), real, create_graph=True)
    mistakes = functional.softplus(-on_real) + functional.softplus(on_fake)
    return mistakes.mean() + 0.02 * slope.square().sum(1).mean()


def forger_loss(model, batch):
    return functional.softplus(-model.critic(model.forge(batch["x"]))).mean()


def take_turns(update):
    update.backward(critic_loss, "critic")
    update.apply("critic")
    update.backward(forger_loss, "forger")
    update.apply("forger")


def optimizers(model):
    return {
        name: torch.optim.Adam(part.parameters(), 5e-3, betas=(0.5, 0.99))
        for name, part in model.named_children()
    }


angles = torch.linspace(0, 2 * torch.pi, 4096)
ring = 2 * torch.stack([angles.cos(), angles.sin()], 1)
run = glassrun.Trainer(
    Pair,
    forger_loss,
    glassrun.InputReader({"x": ring}, batch_size=128),
    run_dir="runs/gan",
    steps=1500,
    optimizer=optimizers,
    update=take_turns,
    schedule=glassrun.Schedule("linear", hold=0.5),
).run()

with torch.no_grad():
    points = run.load(Pair).forge(ring)
off_the_ring = (points.norm(dim=1) - 2).abs().median()
sectors = torch.atan2(points[:, 1], points[:, 0]).histc(8, -torch.pi, torch.pi) / len(points)
print(f"median distance from the ring: {off_the_ring:.3f}")
print(f"share of the emptiest eighth: {sectors.min():.3f}")
