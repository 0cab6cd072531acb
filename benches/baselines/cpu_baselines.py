"""OpenVINO and ONNX Runtime on the CPU, from the ONNX export."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

import numpy as np

from baseline import Baseline, RunIterations
from job import Job


def wrap_runtime(version: str, run_inference: Callable[[np.ndarray], np.ndarray]) -> Baseline:
    """The conversion of pixels to floats is not timed for these runtimes, although it is for the engine."""

    def load_input(pixels: np.ndarray) -> RunIterations:
        images = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32) / 255

        def run_iterations(iteration_count: int) -> np.ndarray:
            for _ in range(iteration_count - 1):
                run_inference(images)
            return run_inference(images)

        return run_iterations

    return Baseline(version, load_input)


def create_openvino_baseline(job: Job, modes: list[str]) -> Baseline:
    """In fp32, unless `modes` contains "default": OpenVINO then selects bf16 if the CPU supports it."""
    # With this module hidden, OpenVINO sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(job.get_path("model.onnx"))
    model.reshape([job.batch_size, 3, job.height, job.width])
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": job.threads}
    if "default" not in modes:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    # By default it pins one thread to each physical core.
    compiled = core.compile_model(model, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
    kernels = {op.get_rt_info()["primitiveType"].astype(str) for op in compiled.get_runtime_model().get_ops()}
    if job.avx2 and any("avx512" in kernel for kernel in kernels if "conv" in kernel):
        raise RuntimeError("this OpenVINO cannot be limited to AVX2")
    request = compiled.create_infer_request()
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return wrap_runtime(
        f"{openvino.__version__.split('-')[0]}, {precision}",
        lambda images: request.infer([images], share_inputs=True, share_outputs=True)[0],
    )


def create_onnxruntime_baseline(job: Job) -> Baseline:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    for name, size in (("batch", job.batch_size), ("height", job.height), ("width", job.width)):
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(job.get_path("model.onnx"), options, ["CPUExecutionProvider"])
    return wrap_runtime(onnxruntime.__version__, lambda images: session.run(None, {"hazy": images})[0])
