"""Runs `train` as one rank under `torchrun`, with `torch.distributed` as the transport. See docs/distributed.md."""

from __future__ import annotations

import os
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from tnet_engine import _native
from tnet_engine.torch._function import TensorHandle, get_handle

# The other ranks wait in a collective operation while rank 0 validates.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
# The scalars follow the gradients in one tensor, so that a step needs one all-reduce.
MAX_SCALAR_COUNT = 16
INTERRUPTED_STATUS = 130


class ProcessGroup:
    """Implements the trait in src/train/process_group.rs. Only gradients in GPU memory use NCCL."""

    def __init__(self) -> None:
        dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
        local_rank, local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        self.topology = (dist.get_rank(), dist.get_world_size(), local_rank, local_world_size)
        self.supports_cuda = dist.is_nccl_available() and torch.cuda.is_available()
        self._buffer = torch.empty(0)
        self._gradient_group = dist.group.WORLD

    def broadcast(self, message: bytes) -> bytes:
        messages = [message]
        dist.broadcast_object_list(messages, src=0)
        return messages[0]

    def all_gather(self, message: bytes) -> list[bytes]:
        messages = [b""] * dist.get_world_size()
        dist.all_gather_object(messages, message)
        return messages

    def allocate_buffer(self, device: str, element_count: int) -> TensorHandle:
        if device != "cpu":
            torch.cuda.set_device(device)
            self._gradient_group = dist.new_group(backend="nccl", timeout=COLLECTIVE_TIMEOUT)
        self._buffer = torch.zeros(element_count + MAX_SCALAR_COUNT, dtype=torch.float32, device=device)
        return get_handle(self._buffer[:element_count])

    def all_reduce(self, scalars: list[float]) -> list[float]:
        scalar_view = self._buffer[-MAX_SCALAR_COUNT:][: len(scalars)]
        scalar_view.copy_(torch.tensor(scalars))
        dist.all_reduce(self._buffer, group=self._gradient_group)
        return scalar_view.tolist()


class PeerMonitor:
    """Exits this process when the previous rank's connection closes, so that a failure propagates around the ring.

    Otherwise a rank would wait for a dead peer in NCCL until the timeout, and rank 0 would finish its validation.
    """

    def __init__(self) -> None:
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=3650))
        self._thread = threading.Thread(target=self._wait_for_previous_rank, daemon=True)
        if self._world_size > 1:
            self._thread.start()

    def _wait_for_previous_rank(self) -> None:
        previous_rank = (self._rank - 1) % self._world_size
        try:
            dist.recv(torch.zeros(1), previous_rank, self._group)
        except RuntimeError:
            try:
                print(f"error: rank {self._rank} exits because rank {previous_rank} has failed", file=sys.stderr)
            finally:
                os._exit(1)

    def stop(self) -> None:
        """Waits until every rank has called it. `torchrun` would kill rank 0 if another rank exited early."""
        dist.barrier()
        if self._world_size > 1:
            dist.send(torch.zeros(1), (self._rank + 1) % self._world_size, self._group)
            self._thread.join()


def run_rank(arguments: list[str]) -> int:
    """Runs the command line `arguments`, whose first item is the program name, and returns the exit status."""
    group = ProcessGroup()
    monitor = PeerMonitor()
    status = _native.run_distributed_command(arguments, group)
    if status not in (0, INTERRUPTED_STATUS):
        # A normal shutdown would wait for the peers.
        os._exit(status)
    try:
        monitor.stop()
    except RuntimeError:
        # The rank that failed has printed the error.
        os._exit(1)
    dist.destroy_process_group()
    return status
