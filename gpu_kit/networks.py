"""ResNet-50 and AlexNet in plain PyTorch, with the tensors' names that Paceline's files have."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

CLASSES = 1000


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        middle = outputs // 4
        self.conv1, self.bn1 = convolution(inputs, middle, 1), nn.BatchNorm2d(middle)
        self.conv2, self.bn2 = convolution(middle, middle, 3, stride), nn.BatchNorm2d(middle)
        self.conv3, self.bn3 = convolution(middle, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if inputs != outputs:
            self.downsample.append(convolution(inputs, outputs, 1, stride))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = self.bn1(self.conv1(x)).relu_()
        branch = self.bn2(self.conv2(branch)).relu_()
        return self.bn3(self.conv3(branch)).add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    """`blocks` has the length of each stage. The first is `width` wide, and each next doubles."""

    def __init__(self, blocks: tuple[int, ...], width: int, classes: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = convolution(3, width, 7, 2), nn.BatchNorm2d(width)
        self.blocks: list[nn.Module] = []
        inputs = width
        for stage, count in enumerate(blocks):
            outputs = 4 * (width << stage)
            layer = [Bottleneck(inputs, outputs, 2 if stage > 0 else 1)]
            layer += [Bottleneck(outputs, outputs, 1) for _ in range(count - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*layer))
            self.blocks += layer
            inputs = outputs
        self.fc = nn.Linear(inputs, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        for block in self.blocks:
            # To keep the activations of 256 images in float64 would take over 40 GB.
            recomputes = x.dtype == torch.float64
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class AlexNet(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs, size, stride, padding, pools in (
            (3, 64, 11, 4, 2, True),
            (64, 192, 5, 1, 2, True),
            (192, 384, 3, 1, 1, False),
            (384, 256, 3, 1, 1, False),
            (256, 256, 3, 1, 1, True),
        ):
            self.features.extend([nn.Conv2d(inputs, outputs, size, stride, padding), nn.ReLU(True)])
            if pools:
                self.features.append(nn.MaxPool2d(3, 2))
        self.classifier = nn.Sequential()
        for inputs in (256 * 6 * 6, 4096):
            self.classifier.extend([nn.Dropout(dropout), nn.Linear(inputs, 4096), nn.ReLU(True)])
        self.classifier.append(nn.Linear(4096, CLASSES))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.classifier(functional.adaptive_avg_pool2d(self.features(x), 6).flatten(1))


def build_network(name: str, dropout: float = 0.5) -> nn.Module:
    """`name` is Paceline's."""
    return ResNet((3, 4, 6, 3), 64, CLASSES) if name == "resnet50" else AlexNet(dropout)
