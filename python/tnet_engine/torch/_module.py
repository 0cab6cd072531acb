"""The module, which owns the parameters."""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import torch
from torch import Tensor, nn

from tnet_engine import _native
from tnet_engine._images import Array
from tnet_engine.errors import DeviceError, UsageError
from tnet_engine.torch._function import Call, StackFunction
from tnet_engine.torch.reference import Variant


class NetworkCache(dict[tuple[int, torch.device, int], _native.DifferentiableNetwork]):
    """The engine's networks, by process ID, device and thread count. A copy or a pickle is empty."""

    def __reduce__(self) -> tuple[type[NetworkCache], tuple[()]]:
        return NetworkCache, ()


class StackTNet(nn.Module):
    """Takes NCHW images in [0, 1], and returns the list of every stage's output.

    Its `state_dict` has the keys of the weights files. `initialisation` is "identity", as in the `fast` recipe, or
    "uniform", PyTorch's default. `working_size` and `normalise_exposure` are settings of `infer`, which only
    `save_weights` uses.
    """

    def __init__(
        self,
        variant: Variant | None = None,
        stages: int = 3,
        dropout: float = 0.0,
        *,
        initialisation: str = "identity",
        working_size: int | None = None,
        normalise_exposure: bool = False,
    ) -> None:
        super().__init__()
        self.variant, self.stages, self.dropout, self.working_size = variant or Variant(), stages, dropout, working_size
        self.normalise_exposure = normalise_exposure
        self._variant_json = json.dumps(asdict(self.variant))
        self._networks = NetworkCache()
        self._tensor_names: list[str] = []
        self._trainable_tensor_count = 0
        for name, shape, is_trainable in _native.list_tensors(self._variant_json):
            self._register_tensor(name, torch.empty(shape), is_trainable)
        self._get_tensors = operator.attrgetter(*self._tensor_names)
        self._load_values(_native.initialise_values(self._variant_json, initialisation, draw_seed()))
        self.register_load_state_dict_pre_hook(remove_batch_counters)

    @classmethod
    def from_weights(
        cls, path: str | os.PathLike[str] | None = None, *, stages: int | None = None, dropout: float = 0.0
    ) -> Self:
        """Loads a safetensors file or a PyTorch checkpoint, by default the built-in model, in evaluation mode."""
        variant_json, file_stages, working_size, normalise_exposure, values = _native.read_weights(path)
        variant = Variant(**json.loads(variant_json))
        model = cls(
            variant,
            file_stages if stages is None else stages,
            dropout,
            working_size=working_size,
            normalise_exposure=normalise_exposure,
        )
        model._load_values(values)
        return model.eval()

    def save_weights(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with the variant and the inference settings, which every command reads."""
        values = concatenate(self._get_tensors(self)).detach().cpu().numpy()
        _native.write_weights(path, self._variant_json, self.stages, self.working_size, self.normalise_exposure, values)

    def forward(self, hazy: Tensor) -> list[Tensor]:
        if torch.compiler.is_compiling():
            # Applied here, since it imports Dynamo, which takes seconds.
            return torch.compiler.disable(self._run_stages)(hazy)
        return self._run_stages(hazy)

    def extra_repr(self) -> str:
        return f"{self.variant}, stages={self.stages}, dropout={self.dropout}"

    def _register_tensor(self, name: str, tensor: Tensor, is_trainable: bool) -> None:
        *module_names, tensor_name = name.split(".")
        owner: nn.Module = self
        for module_name in module_names:
            if not hasattr(owner, module_name):
                owner.add_module(module_name, nn.Module())
            owner = owner.get_submodule(module_name)
        if is_trainable:
            owner.register_parameter(tensor_name, nn.Parameter(tensor))
        else:
            owner.register_buffer(tensor_name, tensor)
        self._tensor_names.append(name)
        self._trainable_tensor_count += is_trainable

    def _load_values(self, values: Array) -> None:
        scatter(torch.from_numpy(values), self._get_tensors(self))

    def _get_network(self, device: torch.device) -> _native.DifferentiableNetwork:
        if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
            raise DeviceError(f"the engine runs on the CPU and on NVIDIA GPUs, not on {device}")
        name, thread_count = ("cpu" if device.type == "cpu" else str(device)), torch.get_num_threads()
        key = (os.getpid(), device, thread_count)
        if key not in self._networks:
            self._networks[key] = _native.DifferentiableNetwork(self._variant_json, name, thread_count)
        return self._networks[key]

    def _run_stages(self, hazy: Tensor) -> list[Tensor]:
        if not isinstance(hazy, Tensor):
            raise UsageError(f"expected a torch.Tensor, not {type(hazy).__name__}")
        if hazy.dim() != 4 or hazy.shape[1] != 3 or not hazy.is_floating_point():
            raise UsageError(f"expected floats of shape [N, 3, H, W], not {hazy.dtype} of shape {list(hazy.shape)}")
        tensors = self._get_tensors(self)
        buffers = tensors[self._trainable_tensor_count :]
        parameters = concatenate(tensors[: self._trainable_tensor_count])
        statistics = concatenate(buffers) if buffers else parameters.new_empty(0)
        for tensor in (parameters, statistics):
            if tensor.device != hazy.device:
                raise UsageError(f"the input is on {hazy.device}, and the model is on {tensor.device}")
        call = Call(
            self._get_network(hazy.device),
            self.stages,
            dropout=self.dropout if self.training else None,
            seed=draw_seed() if self.training and self.dropout > 0 else 0,
            needs_parameter_gradients=parameters.requires_grad,
            needs_input_gradient=hazy.requires_grad and torch.is_grad_enabled(),
        )
        # Always a copy, so that the caller may modify `hazy` before the backward pass.
        pixels = hazy.permute(0, 2, 3, 1).to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        updated_statistics = torch.empty_like(statistics) if self.training and buffers else None
        outputs = StackFunction.apply(pixels, parameters, statistics, updated_statistics, call)
        if updated_statistics is not None:
            scatter(updated_statistics, buffers)
        is_channels_last = hazy.is_contiguous(memory_format=torch.channels_last)
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        return [output.permute(0, 3, 1, 2).to(hazy.dtype).contiguous(memory_format=layout) for output in outputs]


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).float()


@torch.no_grad()
def scatter(values: Tensor, tensors: Sequence[Tensor]) -> None:
    """The inverse of `concatenate`, in place."""
    for tensor, chunk in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(chunk.view(tensor.shape))


def draw_seed() -> int:
    """Draws from PyTorch's CPU generator, so that `torch.manual_seed` applies."""
    return int(torch.randint(2**62, (), device="cpu"))


def remove_batch_counters(_module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_arguments: object) -> None:
    """Lets `load_state_dict` accept the plain model's keys. Batch norm with a fixed momentum needs no counter."""
    for key in [key for key in state_dict if key.startswith(prefix) and key.endswith(".num_batches_tracked")]:
        del state_dict[key]
