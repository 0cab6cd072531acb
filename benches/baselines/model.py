"""The package's plain PyTorch model, and the paper's loss."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

if TYPE_CHECKING:
    from tnet_engine.torch.reference import StackTNet, Variant, create_conv
else:
    # Importing it through the package would require the compiled extension.
    sys.path.append(str(Path(__file__).resolve().parents[2] / "python/tnet_engine/torch"))
    from reference import StackTNet, Variant, create_conv

__all__ = ["StackTNet", "Variant", "Vgg", "compute_total_loss"]


class Vgg(nn.Module):
    """VGG16's relu1_2, relu2_2 and relu3_3, frozen."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for block in ((3, 64, 64), (64, 128, 128), (128, 256, 256, 256)):
            for index in range(len(block) - 1):
                layers += [create_conv(block[index], block[index + 1], 3), nn.ReLU(inplace=True)]
            layers.append(nn.MaxPool2d(2))
        self.features = nn.ModuleList(layers[:-1])
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for layer in self.features:
            if isinstance(layer, nn.MaxPool2d):
                features.append(x)
            x = layer(x)
        return [*features, x]


def compute_total_loss(results: list[Tensor], clear: Tensor, vgg: Vgg | None, perceptual: float = 0.04) -> Tensor:
    terms = [functional.smooth_l1_loss(result.to(clear.dtype), clear) for result in results]
    if vgg is not None:
        targets = vgg(clear)
        for result in results:
            pairs = zip(vgg(result), targets, strict=True)
            terms += [perceptual / len(targets) * functional.mse_loss(features, target) for features, target in pairs]
    return torch.stack(terms).sum()
