"""The worker process for baselines: `serve.py NAME,NAME... JOB_JSON`. `benchmark.py` describes the protocol."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback

import numpy as np

from baseline import Baseline, RunIterations
from cpu_baselines import create_onnxruntime_baseline, create_openvino_baseline
from job import Job
from process import Message


def create_baseline(name: str, job: Job) -> Baseline:
    runtime, *modes = name.split("-")
    if runtime == "torch":
        from torch_baseline import create_torch_baseline

        return create_torch_baseline(job, modes)
    if runtime == "tensorrt":
        from tensorrt_baseline import create_tensorrt_baseline

        return create_tensorrt_baseline(job)
    if runtime == "openvino":
        return create_openvino_baseline(job, modes)
    return {"onnxruntime": create_onnxruntime_baseline}[runtime](job)


def log_exception(error: Exception) -> Message:
    traceback.print_exception(error)
    return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}


class Server:
    def __init__(self, names: list[str], job: Job) -> None:
        self.job = job
        self.baselines: dict[str, Baseline] = {}
        self.loaded: dict[str, RunIterations] = {}
        self.creation_errors: dict[str, Message] = {}
        for name in names:
            try:
                self.baselines[name] = create_baseline(name, job)
            except Exception as error:
                self.creation_errors[name] = log_exception(error)

    def read_pixels(self, file_name: str) -> np.ndarray:
        return np.fromfile(self.job.get_path(file_name), np.uint8).reshape(self.job.pixel_shape)

    def load_baseline(self, name: str) -> Message:
        if name in self.creation_errors:
            return self.creation_errors[name]
        self.loaded[name] = self.baselines[name].load(self.read_pixels("hazy"))
        actual = self.loaded[name](1)
        reply: Message = {"version": self.baselines[name].version}
        if self.job.workload == "infer":
            if actual.dtype != np.uint8:
                actual = (actual.clip(0, 1) * 255).round().transpose(0, 2, 3, 1)
            reply["difference"] = float(np.abs(actual - self.read_pixels("clear").astype(np.float32)).max())
        return reply

    def handle_request(self, request: Message) -> Message:
        try:
            if request["command"] == "load":
                return self.load_baseline(request["name"])
            start = time.perf_counter()
            self.loaded[request["name"]](request["iteration_count"])
            return {"seconds": (time.perf_counter() - start) / request["iteration_count"]}
        except Exception as error:
            return log_exception(error)


def main(names: list[str], job: Job) -> None:
    # Libraries print to standard output, so the protocol uses a duplicate of its descriptor.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    server = Server(names, job)
    print("{}", file=replies)
    for line in sys.stdin:
        print(json.dumps(server.handle_request(json.loads(line))), file=replies)


if __name__ == "__main__":
    main(sys.argv[1].split(","), Job(**json.loads(sys.argv[2])))
