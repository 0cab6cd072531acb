"""The autograd function that passes tensors to the engine by address."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from tnet_engine import _native
from tnet_engine.errors import UsageError

TensorHandle = tuple[int, int, int]

# On a GPU, the base-2 logarithm of the largest scaled output gradient in each attempt at a backward pass.
HALF_PRECISION_EXPONENTS = (0, -6, -12)
# Keeps a scale and its reciprocal normal in fp32.
MAX_SCALE_EXPONENT = 120


def get_handle(tensor: Tensor) -> TensorHandle:
    """Returns the address, element count and current stream of `tensor`, which must outlive their use."""
    if tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise UsageError(f"expected a contiguous float32 tensor, not {tensor.dtype} with strides {tensor.stride()}")
    stream = torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else 0
    return tensor.data_ptr(), tensor.numel(), stream


@dataclass(frozen=True)
class Call:
    """The settings of one forward pass. `dropout` is `None` in evaluation mode."""

    network: _native.DifferentiableNetwork
    stages: int
    dropout: float | None
    seed: int
    needs_parameter_gradients: bool
    needs_input_gradient: bool

    def run_forward(
        self, hazy: Tensor, parameters: Tensor, statistics: Tensor, updated_statistics: Tensor | None = None
    ) -> tuple[list[Tensor], _native.SavedActivations, bool]:
        """Returns each stage's output, the activations, and whether the outputs are valid."""
        outputs = [hazy.new_empty(hazy.shape) for _ in range(self.stages)]
        activations, is_finite = self.network.run_forward(
            (hazy.shape[0], hazy.shape[1], hazy.shape[2]),
            self.dropout,
            self.seed,
            self.needs_parameter_gradients,
            self.needs_input_gradient,
            (get_handle(parameters), get_handle(statistics)),
            get_handle(hazy),
            [get_handle(output) for output in outputs],
            None if updated_statistics is None else get_handle(updated_statistics),
        )
        # A ReLU can hide an fp16 overflow, whereas fp32 results show a non-finite value wherever it has an effect.
        return outputs, activations, is_finite or not self.network.uses_half_precision

    def list_gradient_scales(self, output_gradients: Tensor) -> list[float]:
        """Returns the powers of two to try, in order. Unscaled, the gradient of a mean would underflow fp16."""
        if not self.network.uses_half_precision:
            return [1.0]
        largest = output_gradients.abs().amax().item()
        exponents = [target - math.frexp(largest)[1] for target in HALF_PRECISION_EXPONENTS]
        scales = [2.0 ** max(-MAX_SCALE_EXPONENT, min(exponent, MAX_SCALE_EXPONENT)) for exponent in exponents]
        return scales if math.isfinite(largest) else []


class StackFunction(torch.autograd.Function):
    """Maps NHWC images and the flat parameter vector to every stage's NHWC output, all in float32 on one device."""

    @staticmethod
    def forward(
        context: FunctionCtx,
        hazy: Tensor,
        parameters: Tensor,
        statistics: Tensor,
        updated_statistics: Tensor | None,
        call: Call,
    ) -> tuple[Tensor, ...]:
        outputs, context.activations, context.is_valid = call.run_forward(
            hazy, parameters, statistics, updated_statistics
        )
        context.call = call
        context.save_for_backward(hazy, parameters, statistics)
        return tuple(output if context.is_valid else output.fill_(math.nan) for output in outputs)

    @staticmethod
    def backward(context: FunctionCtx, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("create_graph=True is not supported; use tnet_engine.torch.reference.StackTNet")
        call: Call = context.call
        hazy, parameters, statistics = context.saved_tensors
        gradients = torch.stack(output_gradients).contiguous()
        parameter_gradients = torch.empty_like(parameters)
        stage_gradients = hazy.new_empty((call.stages if call.needs_input_gradient else 0, *hazy.shape[:3], 6))
        unscale = math.nan
        for scale in call.list_gradient_scales(gradients) if context.is_valid else []:
            # A backward pass overwrites the activations, so a retry or `retain_graph` recomputes them.
            activations = context.activations or call.run_forward(hazy, parameters, statistics)[1]
            context.activations = None
            scaled_gradients = gradients if scale == 1 else gradients * scale
            is_finite = call.network.run_backward(
                activations,
                (get_handle(parameters), get_handle(statistics)),
                [get_handle(gradient) for gradient in scaled_gradients],
                get_handle(parameter_gradients),
                [get_handle(gradient) for gradient in stage_gradients],
            )
            if is_finite or not call.network.uses_half_precision:
                unscale = 1 / scale
                break
        context.activations = None
        if unscale != 1:
            parameter_gradients *= unscale
        input_gradient = None
        if call.needs_input_gradient:
            # Every stage's last three input channels are `2 * hazy - 1`, as are the first stage's other three.
            input_gradient = (stage_gradients[..., 3:].sum(0) + stage_gradients[0, ..., :3]) * (2 * unscale)
        return input_gradient, parameter_gradients, None, None, None
