"""A network with the layers of YOLOv8n, for `export.py`. It has no trained weights."""

import torch
from torch import Tensor, nn

_CLASSES, _BINS, _STRIDES = 80, 16, (8, 16, 32)


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """C2f: half of the channels pass a chain of bottlenecks, and every stage's result is joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, adds: bool = False) -> None:
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.first, self.last = _unit(inputs, outputs), _unit((2 + depth) * half, outputs)
        pairs = (nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(depth))
        self.bottlenecks = nn.ModuleList(pairs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        parts = list(x.split([int(x.shape[1]) // 2] * 2, 1))
        for bottleneck in self.bottlenecks:
            result = bottleneck(parts[-1])
            parts.append(parts[-1] + result if self.adds else result)
        return self.last(torch.cat(parts, 1))


class PoolingPyramid(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _unit(width, width // 2), _unit(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.first(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.last(torch.cat(levels, 1))


class Head(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(
                    _unit(width, count, 3), _unit(count, count, 3), nn.Conv2d(count, count, 1)
                )
                for width in widths
            )
            for count in (4 * _BINS, _CLASSES)
        )
        self.expectation = nn.Conv2d(_BINS, 1, 1, bias=False)

    def forward(self, maps: list[Tensor]) -> Tensor:
        batch, layers = maps[0].shape[0], zip(maps, self.boxes, self.scores, strict=True)
        joined = [torch.cat([boxes(x), scores(x)], 1) for x, boxes, scores in layers]
        rows = torch.cat([x.view(batch, 4 * _BINS + _CLASSES, -1) for x in joined], 2)
        bins, scores = rows.split([4 * _BINS, _CLASSES], 1)
        bins = bins.view(batch, 4, _BINS, -1).transpose(2, 1).softmax(1)
        before, after = self.expectation(bins).view(batch, 4, -1).split([2, 2], 1)
        anchors, strides = _anchors(maps)
        low, high = anchors - before, anchors + after
        boxes = torch.cat([(low + high) / 2, high - low], 1) * strides
        return torch.cat([boxes, scores.sigmoid()], 1)


def _anchors(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The centre of each cell, and its size in pixels."""
    centres, strides = [], []
    for x, stride in zip(maps, _STRIDES, strict=True):
        steps = (torch.arange(size, dtype=x.dtype) + 0.5 for size in x.shape[2:])
        rows, columns = torch.meshgrid(*steps, indexing="ij")
        centres.append(torch.stack([columns, rows], -1).view(-1, 2))
        strides.append(torch.full((x.shape[2] * x.shape[3], 1), stride, dtype=x.dtype))
    return torch.cat(centres).T[None], torch.cat(strides).T


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(_unit(width // 2, width, 3, 2), CrossStage(width, width, depth, True))
            for width, depth in ((32, 1), (64, 2), (128, 2), (256, 1))
        ]
        self.fine = nn.Sequential(_unit(3, 16, 3, 2), *stages[:2])
        self.middle, self.coarse = stages[2], nn.Sequential(stages[3], PoolingPyramid(256))
        self.upward = nn.ModuleList([CrossStage(384, 128), CrossStage(192, 64)])
        self.shrink = nn.ModuleList([_unit(64, 64, 3, 2), _unit(128, 128, 3, 2)])
        self.downward = nn.ModuleList([CrossStage(192, 128), CrossStage(384, 256)])
        self.enlarge, self.head = nn.Upsample(scale_factor=2), Head((64, 128, 256))

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.coarse(middle := self.middle(fine := self.fine(x)))
        middle = self.upward[0](torch.cat([self.enlarge(coarse), middle], 1))
        fine = self.upward[1](torch.cat([self.enlarge(middle), fine], 1))
        middle = self.downward[0](torch.cat([self.shrink[0](fine), middle], 1))
        coarse = self.downward[1](torch.cat([self.shrink[1](middle), coarse], 1))
        return self.head([fine, middle, coarse])
