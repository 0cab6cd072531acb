"""The programs that test_torch_emulator.py runs on the CUDA driver emulator.

PyTorch cannot run on the emulator. So a test double stages each CPU tensor in the emulator's device memory, with
asynchronous copies on a stream of its own. The emulator runs queued work only when something waits for it, so the
engine reads NaN unless it orders its work after that stream.
"""

import ctypes
import math
import os
import sys

import torch

from tnet_engine import _native, distributed
from tnet_engine.torch import Variant
from torch_support import (
    assert_close,
    assert_step_matches,
    compute_loss,
    create_images,
    create_models,
    get_gradients,
    get_half_precision_tolerances,
)

NON_BLOCKING = 1


class Driver:
    def __init__(self, use_default_stream=False):
        self._library, context, self.stream = ctypes.CDLL("libcuda.so"), ctypes.c_void_p(), ctypes.c_uint64(0)
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        if not use_default_stream:
            self.call("cuStreamCreate", ctypes.byref(self.stream), NON_BLOCKING)

    def call(self, name, *arguments):
        converted = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        assert getattr(self._library, name)(*converted) == 0, name

    def allocate(self, element_count):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), max(4 * element_count, 1))
        return address.value, element_count, self.stream.value

    def start_upload(self, device_handle, host_address):
        self.call("cuMemcpyHtoDAsync_v2", device_handle[0], host_address, 4 * device_handle[1], self.stream)

    def download(self, host_address, device_handle):
        self.call("cuMemcpyDtoHAsync_v2", host_address, device_handle[0], 4 * device_handle[1], self.stream)


class StagingNetwork:
    """Replaces each tensor handle with one in device memory, and copies every tensor back after the call."""

    uses_half_precision = True

    def __init__(self, model, driver):
        self._driver, self._network = driver, _native.DifferentiableNetwork(model._variant_json, "cuda:0", 1)
        assert self._network.uses_half_precision
        self.backward_count = 0
        model._get_network = lambda _: self

    def run_forward(self, *arguments):
        return self._call(self._network.run_forward, arguments[:5], arguments[5:])

    def run_backward(self, activations, *handles):
        self.backward_count += 1
        return self._call(self._network.run_backward, [activations], handles)

    def _call(self, method, leading_arguments, handles):
        staged = []

        def stage(value):
            if value is None or not value or not isinstance(value[0], int):
                return value and [stage(item) for item in value]
            device_handle = self._driver.allocate(value[1])
            if value[1]:
                # Also overwrites an output, unless the engine writes it after this stream's work.
                self._driver.start_upload(device_handle, value[0])
                staged.append((value[0], device_handle))
            return device_handle

        result = method(*leading_arguments, *map(stage, handles))
        for host_address, device_handle in staged:
            self._driver.download(host_address, device_handle)
        return result


def create_staged_models(driver):
    model, plain = create_models(Variant(levels=1, trunk_pairs=1))
    return model, plain, StagingNetwork(model, driver)


def check_module():
    # The factors would underflow and overflow fp16 without scaling.
    for use_default_stream, is_training, loss_factor in [(False, True, 1e-12), (True, False, 1e12)]:
        model, plain, network = create_staged_models(Driver(use_default_stream))
        models = model.train(is_training), plain.train(is_training)
        assert_step_matches(*models, get_half_precision_tolerances(is_training), loss_factor=loss_factor)
        assert network.backward_count == 1

    # The last layer multiplies gradients by about 10^5, and its input is small enough that its output fits in fp16.
    model, plain, network = create_staged_models(Driver())
    for module, dtype in [(model, torch.float32), (plain, torch.float64)]:
        module.stages = 1
        with torch.no_grad():
            module.conv_out.weight.fill_(5e3)
            for name, parameter in module.named_parameters():
                if name.startswith(("coefficient", "rdb_out.conv_1x1")):
                    parameter.mul_(0.02)
        module(create_images().to(dtype))[0].sum().backward()
    assert network.backward_count > 1
    assert_close(
        get_gradients(model), get_gradients(plain), get_half_precision_tolerances(True)[1], "after an overflow"
    )

    model, plain, network = create_staged_models(Driver())
    (math.inf * compute_loss(model(create_images()))).backward()
    assert all(gradient.isnan().all() for gradient in get_gradients(model))
    assert all(output.isnan().all() for output in model(1e6 * create_images()))


class StagingProcessGroup(distributed.ProcessGroup):
    """Reduces a buffer in the emulator's device memory through Gloo."""

    def __init__(self):
        super().__init__()
        self.supports_cuda, self._driver, self._step = True, Driver(), 0

    def allocate_buffer(self, device, element_count):
        assert device == f"cuda:{os.environ['LOCAL_RANK']}"
        self._host_address = super().allocate_buffer("cpu", element_count)[0]
        self._device_handle = self._driver.allocate(element_count)
        return self._device_handle

    def all_reduce(self, scalars):
        self._step += 1
        if self.topology[0] == 1 and str(self._step) == os.environ.get("OVERFLOW_STEP"):
            not_finite_index = 2
            scalars[not_finite_index] = 1.0
        self._driver.download(self._host_address, self._device_handle)
        sums = super().all_reduce(scalars)
        self._driver.start_upload(self._device_handle, self._host_address)
        return sums


if __name__ == "__main__":
    if sys.argv[1] == "train":
        distributed.ProcessGroup = StagingProcessGroup
        sys.exit(distributed.run_rank(["tnet-engine", *sys.argv[1:]]))
    check_module()
