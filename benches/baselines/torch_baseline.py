"""PyTorch with channels-last and fused Adam; on a GPU also fp16, TF32, cuDNN's benchmark mode and CUDA graphs.

cuDNN and Inductor select kernels by timing them at their first launch, and cache the selection by shape. So creating
a baseline, which may happen on a busy GPU, launches nothing at the job's shape. `Baseline.load` does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from baseline import Baseline, RunIterations
from job import Job
from model import Vgg, compute_total_loss
from torch_support import PixelBuffers, capture_graph, convert_to_images, convert_to_pixels, load_model

LEARNING_RATE = 1e-5
DROPOUT = 0.1


class ExecutionDisabledError(Exception):
    pass


class DeferredBackend:
    """A `torch.compile` backend whose output raises `ExecutionDisabledError` until `execution_enabled` is set."""

    def __init__(self, backend_name: str) -> None:
        self.backend = torch._dynamo.lookup_backend(backend_name)
        self.execution_enabled = False

    def compile_graph(self, graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., object]:
        compiled = self.backend(graph, example_inputs)

        def run_compiled(*inputs: Tensor) -> object:
            if not self.execution_enabled:
                raise ExecutionDisabledError
            return compiled(*inputs)

        return run_compiled


class TorchWorkload:
    def __init__(self, job: Job, layout: torch.memory_format, uses_bf16: bool = False) -> None:
        self.job, self.layout, self.buffers = job, layout, PixelBuffers(job)
        device, is_training = self.buffers.device, self.buffers.is_training
        self.is_gpu = device.type == "cuda"
        self.uses_bf16 = uses_bf16
        self.dtype = torch.float16 if self.is_gpu and not is_training else torch.float32
        model = load_model(job.get_path("model.safetensors"), job.stages, DROPOUT)
        self.model = model.to(device, self.dtype, memory_format=layout).train(is_training)
        self.vgg = Vgg().to(device, memory_format=layout) if job.workload == "paper" else None
        if self.vgg is not None:
            # The variance of trained filters, as in the engine's benchmark.
            for filters in (parameter for parameter in self.vgg.parameters() if parameter.dim() == 4):
                filters.mul_(6**0.5)
        self.run_forward: Callable[[], Tensor] = self.compute_loss if is_training else self.compute_output
        if is_training:
            # Fused Adam takes the scaler's overflow flag as a tensor, so a step never synchronises with the host.
            self.optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True, capturable=self.is_gpu)
            self.scaler = torch.amp.GradScaler(enabled=self.is_gpu)

    def convert_pixels(self, pixels: Tensor) -> Tensor:
        return convert_to_images(pixels, self.dtype).contiguous(memory_format=self.layout)

    def compute_output(self) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16) if self.uses_bf16 else contextlib.nullcontext():
            output = self.model(self.convert_pixels(self.buffers.hazy))[-1]
        return convert_to_pixels(output.to(self.dtype))

    def compute_loss(self) -> Tensor:
        # Autocast's weight cache is safe under capture here: it is filled and cleared within one iteration.
        dtype = torch.bfloat16 if self.uses_bf16 else torch.float16
        with torch.autocast(self.buffers.device.type, dtype, enabled=self.is_gpu or self.uses_bf16):
            outputs = self.model(self.convert_pixels(self.buffers.hazy))
            return compute_total_loss(outputs, self.convert_pixels(self.buffers.clear), self.vgg)

    def run_iteration(self) -> None:
        if self.buffers.is_training:
            self.optimiser.zero_grad()
            self.scaler.scale(self.run_forward()).backward()
            self.scaler.step(self.optimiser)
            self.scaler.update()
        else:
            with torch.no_grad():
                self.buffers.clear.copy_(self.run_forward())

    def compile_without_running(self) -> None:
        """Compiles the forward and backward graphs, and stops before their first launch."""
        import torch._functorch.config
        import torch._inductor.config

        # Dynamo reads this global while it traces, so the option of `torch.compile` alone would not freeze weights.
        torch._inductor.config.freezing = not self.buffers.is_training
        torch._functorch.config.force_non_lazy_backward_lowering = True
        backend = DeferredBackend("aot_eager" if self.job.dry_run else "inductor")
        self.run_forward = torch.compile(self.run_forward, dynamic=False, backend=backend.compile_graph)
        with contextlib.suppress(ExecutionDisabledError):
            self.run_iteration()
        backend.execution_enabled = True


def create_torch_baseline(job: Job, modes: list[str]) -> Baseline:
    """`modes` may contain "compile", "graph", "nchw" and, on the CPU, "bf16" for autocast."""
    torch.set_num_threads(job.threads)
    torch.set_flush_denormal(True)
    layout = torch.contiguous_format if "nchw" in modes else torch.channels_last
    if job.torch_device != "cpu":
        torch.set_float32_matmul_precision("high")
    if job.device != "cpu" and not modes:
        # Loads cuDNN and cuBLAS now. The batch size differs, so no entry of cuDNN's cache matches the job.
        torch.backends.cudnn.benchmark = False
        TorchWorkload(replace(job, batch_size=job.batch_size + 1, width=32, height=32), layout).run_iteration()
    torch.backends.cudnn.benchmark = True
    workload = TorchWorkload(job, layout, "bf16" in modes)
    if "compile" in modes:
        workload.compile_without_running()

    def load_input(pixels: np.ndarray) -> RunIterations:
        buffers = workload.buffers
        buffers.set_input(pixels)
        if "graph" in modes:
            return buffers.add_transfers(capture_graph(workload.run_iteration, buffers.device))
        return buffers.add_transfers(workload.run_iteration)

    return Baseline(torch.__version__, load_input)
