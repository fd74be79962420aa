"""The stacked hourglass (Newell et al., 2016), as modified by CornerNet."""

from collections.abc import Sequence

from torch import Tensor, nn

from detlab_detectors.contract import Setup
from detlab_detectors.errors import SettingError
from detlab_detectors.networks.backbone import Normalize
from detlab_detectors.networks.layers import build_conv_block, upsample_like

HOURGLASS_STACKS = {"hourglass52": 1, "hourglass104": 2}
HOURGLASS_STRIDE = 128  # of the innermost maps
RELATIVE_WIDTHS = (1, 1, 1.5, 1.5, 1.5, 2)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_block(in_channels, out_channels, "batch", stride=stride),
            build_conv_block(out_channels, out_channels, "batch", relu=False),
        )
        same_shape = in_channels == out_channels and stride == 1
        self.shortcut = (
            nn.Identity() if same_shape else build_conv_block(in_channels, out_channels, "batch", 1, stride, relu=False)
        )

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu()


class Hourglass(nn.Module):
    """Downsamples by 2, applies an inner hourglass, and upsamples. `widths` are from outermost to innermost."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.skip = nn.Sequential(ResidualBlock(outer, outer), ResidualBlock(outer, outer))
        self.detour = nn.Sequential(
            ResidualBlock(outer, inner, stride=2),
            ResidualBlock(inner, inner),
            *([Hourglass(widths[1:])] if len(widths) > 2 else [ResidualBlock(inner, inner) for _ in range(4)]),
            ResidualBlock(inner, inner),
            ResidualBlock(inner, outer),
        )

    def forward(self, features: Tensor) -> Tensor:
        skip_features = self.skip(features)
        return skip_features + upsample_like(self.detour(features), skip_features)


class StackBridge(nn.Module):
    """Combines one hourglass's input and output into the input of the next."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = build_conv_block(width, width, "batch", 1, relu=False)
        self.after = build_conv_block(width, width, "batch", 1, relu=False)
        self.block = ResidualBlock(width, width)

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return self.block((self.before(before) + self.after(after)).relu())


class HourglassNeck(nn.Module):
    """Maps RGB images in [0, 1] to one stride-4 feature map per stack."""

    def __init__(self, setup: Setup, width: int | None) -> None:
        super().__init__()
        if setup.pretrained:
            raise SettingError(
                f"The backbone '{setup.backbone}' has no pretrained weights and trains from scratch. "
                "Set pretrained=false, or choose a backbone such as resnet50."
            )
        self.num_stacks = HOURGLASS_STACKS[setup.backbone]
        self.width = width = width or 256
        widths = [int(width * factor) for factor in RELATIVE_WIDTHS]
        self.stem = nn.Sequential(
            Normalize(),
            build_conv_block(3, width // 2, "batch", 7, stride=2),
            ResidualBlock(width // 2, width, stride=2),
        )
        self.hourglasses = nn.ModuleList(
            nn.Sequential(Hourglass(widths), build_conv_block(width, width, "batch")) for _ in range(self.num_stacks)
        )
        self.bridges = nn.ModuleList(StackBridge(width) for _ in range(self.num_stacks - 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.stem(images)
        outputs = [self.hourglasses[0](features)]
        for stack, bridge in enumerate(self.bridges, start=1):
            features = bridge(features, outputs[-1])
            outputs.append(self.hourglasses[stack](features))
        return outputs
