"""Stack T-Net in plain PyTorch, in every variant, under the weights files' keys. It imports only PyTorch."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 16
GROWTH = 16
DENSE_LAYERS = 4


@dataclass(frozen=True)
class Variant:
    """A T-Net's shape, with the values of `train`'s options of the same names."""

    levels: int = 4
    trunk_pairs: int = 3
    skip: str = "weighted"
    bottleneck: str = "attention"
    form: str = "released"


def create_conv(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias)


class ResidualDenseBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.residual_dense_layers = nn.ModuleList(
            nn.ModuleDict({"conv": create_conv(channels + layer * GROWTH, GROWTH, 3)}) for layer in range(DENSE_LAYERS)
        )
        self.conv_1x1 = create_conv(channels + DENSE_LAYERS * GROWTH, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.residual_dense_layers:
            features = torch.cat([features, layer["conv"](features).relu_()], 1)
        return self.conv_1x1(features) + x


class DownBlock(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.conv1 = create_conv(channels, channels, 3, stride=2)
        self.conv2 = create_conv(channels, 2 * channels, kernel)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).relu_()


class UpBlock(nn.Module):
    def __init__(self, channels: int, kernel: int) -> None:
        super().__init__()
        self.deconv = nn.ConvTranspose2d(2 * channels, 2 * channels, 3, 2, 1)
        self.conv = create_conv(2 * channels, channels, kernel)

    def forward(self, x: Tensor, size_reference: Tensor) -> Tensor:
        return self.conv(self.deconv(x, output_size=size_reference.shape[2:]).relu_()).relu_()


def attend_positions(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    q, k, v = (head.flatten(2).mT.unsqueeze(1).contiguous() for head in (query, key, value))
    return functional.scaled_dot_product_attention(q, k, v, scale=1.0).squeeze(1).mT.reshape(value.shape)


def attend_channels(x: Tensor, sign: float) -> Tensor:
    # The products sum over every position, which overflows fp16.
    with torch.autocast(x.device.type, enabled=False):
        matrix = x.flatten(2).to(torch.promote_types(x.dtype, torch.float32))
        return ((sign * (matrix @ matrix.mT)).softmax(-1) @ matrix).reshape(x.shape).to(x.dtype)


class PositionAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_b, self.conv_c = create_conv(channels, channels // 8, 1), create_conv(channels, channels // 8, 1)
        self.conv_d = create_conv(channels, channels, 1)
        self.alpha = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.alpha.to(x.dtype) * attend_positions(self.conv_b(x), self.conv_c(x), self.conv_d(x))


class ChannelAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.beta = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.beta.to(x.dtype) * attend_channels(x, -1.0)


class Attention(nn.Module):
    def __init__(self, channels: int, dropout: float) -> None:
        super().__init__()
        inner = channels // 4

        def create_conv_block(inputs: int) -> nn.Module:
            return nn.Sequential(
                create_conv(inputs, inner, 3, bias=False), nn.BatchNorm2d(inner), nn.ReLU(inplace=True)
            )

        self.conv_p1, self.pam, self.conv_p2 = (
            create_conv_block(channels),
            PositionAttention(inner),
            create_conv_block(inner),
        )
        self.conv_c1, self.cam, self.conv_c2 = create_conv_block(channels), ChannelAttention(), create_conv_block(inner)
        self.out = nn.Sequential(nn.Dropout(dropout), create_conv(inner, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.conv_p2(self.pam(self.conv_p1(x))) + self.conv_c2(self.cam(self.conv_c1(x))))


class StackTNet(nn.Module):
    """Takes NCHW images in [0, 1], and returns the output of every stage."""

    def __init__(self, variant: Variant, stages: int = 3, dropout: float = 0.0) -> None:
        super().__init__()
        self.variant, self.stages = variant, stages
        m, n = variant.levels, variant.trunk_pairs
        paper = variant.form == "paper"
        self.conv_in, self.conv_out = create_conv(6, WIDTH, 3), create_conv(WIDTH, 3, 3)
        self.rdb_in, self.rdb_out = ResidualDenseBlock(WIDTH), ResidualDenseBlock(WIDTH)
        self.rdb_module = nn.ModuleDict({f"0_{j}": ResidualDenseBlock(WIDTH) for j in range(2 * n - 1) if j != n - 1})
        self.downsample_module, self.upsample_module = nn.ModuleDict(), nn.ModuleDict()
        self.skip_module, self.Da_module = nn.ModuleDict(), nn.ModuleDict()
        for level in range(m):
            channels, key = WIDTH << level, f"{level}_{n - 1}"
            self.downsample_module[key] = DownBlock(channels, 1 if paper else 3)
            self.upsample_module[f"{level}_{n}"] = UpBlock(channels, 1 if paper else 3)
            if variant.skip == "conv":
                self.skip_module[key] = create_conv(channels, channels, 1)
            elif variant.skip != "none" and not (paper and level == 0):
                self.rdb_module[key] = ResidualDenseBlock(channels)
        if variant.bottleneck == "rdb":
            self.rdb_module[f"{m}_{n - 1}"] = ResidualDenseBlock(WIDTH << m)
        elif not paper:
            self.Da_module[f"{m}_{n - 1}"] = Attention(WIDTH << m, dropout)
        if variant.skip == "weighted":
            self.coefficient = nn.Parameter(torch.ones(m + 1, 2 * n, 2, WIDTH << m))

    def forward(self, hazy: Tensor) -> list[Tensor]:
        results = [2 * hazy - 1]
        for _ in range(self.stages):
            results.append(self.run_stage(torch.cat([results[-1], results[0]], 1)))
        return results[1:]

    def run_stage(self, x: Tensor) -> Tensor:
        n = self.variant.trunk_pairs
        x = self.rdb_in(self.conv_in(x))
        for j in range(n - 1):
            x = self.rdb_module[f"0_{j}"](x)
        x = self.run_level(x, 0)
        for j in range(n, 2 * n - 1):
            x = self.rdb_module[f"0_{j}"](x)
        return self.conv_out(self.rdb_out(x)).relu_()

    def run_level(self, x: Tensor, level: int) -> Tensor:
        n = self.variant.trunk_pairs
        key = f"{level}_{n - 1}"
        skip_features = x
        for modules in (self.rdb_module, self.skip_module, self.Da_module):
            if key in modules:
                skip_features = modules[key](x)
        if level == self.variant.levels:
            is_parameter_free = self.variant.bottleneck == "attention" and self.variant.form == "paper"
            return (
                (x + attend_positions(x, x, x)) + (x + attend_channels(x, 1.0)) if is_parameter_free else skip_features
            )
        upsampled = self.upsample_module[f"{level}_{n}"](self.run_level(self.downsample_module[key](x), level + 1), x)
        if self.variant.skip == "weighted":
            factors = self.coefficient[level, n, :, : WIDTH << level, None, None].to(upsampled.dtype)
            return factors[0] * skip_features + factors[1] * upsampled
        return upsampled if self.variant.skip == "none" else skip_features + upsampled
