"""A trainer with no arithmetic, whose state follows from its step and does not compress."""

import os
import time

import torch

import ckpt


def numbers_of(seed, count):
    return torch.randint(
        -(2**31), 2**31, (count,), dtype=torch.int32, generator=torch.Generator().manual_seed(seed)
    )


def state_at(step, count):
    return {
        "model": {"weights": numbers_of(step, count)},
        "optimizer": {"moments": numbers_of(-step, 2 * count)},
    }


def holds(state, step, count):
    expected = state_at(step, count)
    return all(tensor.equal(expected[part][name]) for part in state for name, tensor in state[part].items())


def train(directory, mirror, steps, count=1000, pause=0, at_step=None, **options):
    """Returns the step that it resumed from."""
    state = state_at(0, count)
    with ckpt.Manager(directory, mirror=mirror, health=False, **{"every": 1} | options) as manager:
        manager.track(**state)
        at = manager.resume()
        first = at.step
        assert holds(state, first, count)
        while at.step < steps:
            at.advance()
            for part, tensors in state_at(at.step, count).items():
                state[part].update(tensors)
            manager.after_step(at, loss=1 / at.step)
            if at_step:
                at_step(at.step)
            time.sleep(pause)
    return first


def train_in_child(environment, *arguments, **options):
    os.environ.clear()
    os.environ.update(environment)
    train(*arguments, **options)
