"""Measures what after_step costs from Python when no save is due, on the GPU if there is one."""

import tempfile
import time

import torch

import ckpt

STEP_SECONDS = 0.010
STEPS = 500


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100))).to(device)
    loss = model(torch.ones(64, device=device)).mean()
    total = 0.0
    with tempfile.TemporaryDirectory() as directory, ckpt.Manager(directory, every=10**9) as manager:
        manager.track(model=model, optimizer=torch.optim.AdamW(model.parameters()))
        at = manager.resume()
        for _ in range(STEPS + 1):
            end = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < end:
                pass
            at.advance()
            manager.after_step(at, loss=loss)
            if at.step > 1:  # the first call is left out, because it looks for the devices
                total += time.perf_counter() - end
    fraction = total / STEPS / STEP_SECONDS
    print(f"after_step from Python on {device}: {1e6 * total / STEPS:.0f} us, {fraction:.2%} of a 10 ms step")


if __name__ == "__main__":
    main()
