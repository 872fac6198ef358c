"""What a probe costs: switched off, against an empty function; switched on, in a training step."""

import time
import timeit

import torch

from glassrun import DNC, capture, probe


def best(statement, number, **names):
    timer = timeit.Timer(statement, timer=time.process_time, globals=names)
    return min(timer.repeat(7, number)) / number


def main():
    torch.set_num_threads(1)
    x = torch.zeros(16, 32)
    off = best("probe('x', x)", 500_000, probe=probe, x=x)
    empty = best("probe('x', x)", 500_000, probe=lambda name, tensor: tensor, x=x)
    print(f"switched off: {off * 1e6:.3f} µs, {off / empty:.1f} times an empty function")

    model, inputs = DNC(6, 5), torch.randn(16, 21, 6)

    def step():
        model(inputs).sum().backward()

    def watched(pattern, gradients):
        with capture(model, pattern, gradients=gradients):
            step()

    plain = best(step, 3)
    for options in [("memory", False), ("*", False), ("*", True)]:
        ratio = best("watched(*options)", 3, watched=watched, options=options) / plain
        print("capturing {!r}, gradients={}:".format(*options), f"{ratio:.2f} times a DNC step")


if __name__ == "__main__":
    main()
