"""3D UX-Net (Lee et al., 2023), built from its description."""

from monai.networks.blocks import UnetOutBlock, UnetrBasicBlock, UnetrUpBlock
from torch import Tensor, nn, ones


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each voxel, decomposed into primitives as in ConvNeXt."""

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(1, keepdim=True)
        normed = centered / (centered.pow(2).mean(1, keepdim=True) + self.eps).sqrt()
        return self.weight[:, None, None, None] * normed + self.bias[:, None, None, None]


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv3d(channels, channels, 7, padding=3, groups=channels)
        self.norm = nn.LayerNorm(channels, 1e-6)
        self.mix = nn.Sequential(
            nn.Conv3d(channels, 4 * channels, 1, groups=channels),
            nn.GELU(),
            nn.Conv3d(4 * channels, channels, 1, groups=channels),
        )
        self.gamma = nn.Parameter(0.5 * ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(self.depthwise(x).movedim(1, 4)).movedim(4, 1)
        return x + (self.gamma * self.mix(normed).movedim(1, 4)).movedim(4, 1)


class UXNet(nn.Module):
    def __init__(self, in_channels: int, class_count: int, channels: int = 48) -> None:
        super().__init__()
        stage_channels = [channels * 2**level for level in range(5)]
        stem = [nn.Conv3d(in_channels, channels, 7, 2, 3), ChannelNorm(channels, 1e-6)]
        downsamplers = [
            [ChannelNorm(w, 1e-6), nn.Conv3d(w, 2 * w, 2, 2)] for w in stage_channels[:3]
        ]
        self.stages = nn.ModuleList(
            nn.Sequential(*downsampler, Block(w), Block(w))
            for downsampler, w in zip([stem, *downsamplers], stage_channels[:4], strict=True)
        )

        def create_residual_block(in_channels: int, out_channels: int) -> nn.Module:
            return UnetrBasicBlock(3, in_channels, out_channels, 3, 1, "instance", res_block=True)

        self.first = create_residual_block(in_channels, channels)
        self.skip_projections = nn.ModuleList(
            nn.Sequential(ChannelNorm(w, 1e-6), create_residual_block(w, 2 * w))
            for w in stage_channels[:4]
        )
        self.ups = nn.ModuleList(
            UnetrUpBlock(3, 2 * w, w, 3, 2, "instance", res_block=True)
            for w in stage_channels[3::-1]
        )
        self.last = nn.Sequential(
            create_residual_block(channels, channels), UnetOutBlock(3, channels, class_count)
        )

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.first(x)]
        for stage, projection in zip(self.stages, self.skip_projections, strict=True):
            x = stage(x)
            skips.append(projection(x))
        x = skips.pop()
        for up in self.ups:
            x = up(x, skips.pop())
        return self.last(x)
