"""Times one training loop with `tnet_engine.torch.StackTNet` and with the plain PyTorch model. Needs the package."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from tnet_engine.torch import StackTNet, reference

LAYOUTS = (torch.contiguous_format, torch.channels_last)


def create_step(model: nn.Module, clear: torch.Tensor, is_training: bool) -> Callable[[], None]:
    """Returns a step with the smooth L1 loss and fused Adam, or a forward pass. On a GPU it uses mixed precision."""
    hazy, is_gpu = clear / 2 + 0.4, clear.is_cuda
    optimiser = torch.optim.Adam(model.train(is_training).parameters(), 1e-5, fused=True)
    scaler = torch.amp.GradScaler(enabled=is_gpu)

    def run_step() -> None:
        with torch.set_grad_enabled(is_training), torch.autocast(clear.device.type, torch.float16, enabled=is_gpu):
            outputs = model(hazy)
        if is_training:
            optimiser.zero_grad()
            losses = [nn.functional.smooth_l1_loss(output.float(), clear) for output in outputs]
            scaler.scale(torch.stack(losses).sum()).backward()
            scaler.step(optimiser)
            scaler.update()

    return run_step


def measure_seconds(run_step: Callable[[], None], step_count: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(step_count):
        run_step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / step_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["4x128x3"], metavar="BATCHxCROPxSTAGES")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inference", action="store_true", help="time a forward pass without gradients")
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    print("| Shape | Engine, ms | Plain, ms | Plain, channels-last, ms | Speed-up over the faster |")
    for shape in arguments.shapes:
        batch_size, crop, stages = map(int, shape.split("x"))
        model = StackTNet(stages=stages, dropout=0.1).to(arguments.device)
        clear = torch.rand(batch_size, 3, crop, crop, device=arguments.device)
        steps = [create_step(model, clear, not arguments.inference)]
        for layout in LAYOUTS:
            plain = reference.StackTNet(model.variant, stages, model.dropout)
            plain.load_state_dict(model.state_dict())
            plain.to(arguments.device, memory_format=layout)
            steps.append(create_step(plain, clear.contiguous(memory_format=layout), not arguments.inference))
        step_counts = []
        for run_step in steps:
            run_step()
            step_counts.append(max(1, round(0.5 / measure_seconds(run_step, 1, arguments.device))))
        rounds = [
            [measure_seconds(step, count, arguments.device) for step, count in zip(steps, step_counts, strict=True)]
            for _ in range(arguments.rounds)
        ]
        seconds = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
        cells = " | ".join(f"{1000 * value:.1f}" for value in seconds)
        print(f"| {shape} | {cells} | {min(seconds[1:]) / seconds[0]:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
