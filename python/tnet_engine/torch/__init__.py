"""Stack T-Net as a PyTorch module that runs on the engine's kernels. See docs/pytorch.md."""

from tnet_engine.torch._module import StackTNet
from tnet_engine.torch.reference import Variant

__all__ = ["StackTNet", "Variant"]
