"""Ten small PyTorch models of the kinds that people ship, with random weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


class InvertedResidual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.expand, self.depthwise = _conv(3, 8, stride=2), _conv(8, 24, 1), _conv(24, 24, groups=24)
        self.squeeze, self.excite, self.project = nn.Conv2d(24, 8, 1), nn.Conv2d(8, 24, 1), _conv(24, 8, 1)
        self.head = nn.Conv2d(8, 10, 1)

    def forward(self, image: Tensor) -> Tensor:
        start = F.hardswish(self.stem(image))
        wide = F.relu(self.depthwise(F.relu(self.expand(start))))
        gate = torch.sigmoid(self.excite(F.relu(self.squeeze(wide.mean((2, 3), keepdim=True)))))
        return self.head(start + self.project(wide * gate))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down, self.middle, self.up = _conv(3, 8), _conv(8, 16), nn.ConvTranspose2d(16, 8, 2, 2)
        self.merge, self.mask = _conv(16, 8), nn.Conv2d(8, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip = F.relu(self.down(image))
        deep = self.up(F.relu(self.middle(F.max_pool2d(skip, 2))))
        return self.mask(F.relu(self.merge(torch.cat([skip, deep], 1))))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        return self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention, self.mlp_norm = nn.LayerNorm(32), Attention(), nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(3, 32, 4, 4), nn.Sequential(Block(), Block())

    def forward(self, image: Tensor) -> Tensor:
        return self.blocks(self.patches(image).flatten(2).transpose(1, 2))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.block, self.tags = nn.Embedding(300, 32), Block(), nn.Linear(32, 9)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.tags(self.block(self.words(ids) * mask.unsqueeze(-1)))


class KeywordSpotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(16, 16, 3, dilation=2**depth) for depth in range(3))
        self.front, self.words = nn.Conv1d(20, 16, 1), nn.Linear(16, 12)

    def forward(self, features: Tensor) -> Tensor:
        x = self.front(features)
        for depth, layer in enumerate(self.layers):
            x = x + F.relu(layer(F.pad(x, (2 * 2**depth, 0))))
        return self.words(x.transpose(1, 2))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project, self.cell, self.head = nn.Linear(12, 16), nn.GRUCell(16, 16), nn.Linear(16, 6)

    def forward(self, frame: Tensor, state: Tensor) -> dict[str, Tensor]:
        state = self.cell(torch.tanh(self.project(frame)), state)
        return {"scores": self.head(state), "new_state": state}


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items, self.dense = nn.Embedding(50, 8), nn.Embedding(200, 8), nn.Linear(6, 8)
        self.tower = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, user: Tensor, item: Tensor, features: Tensor) -> Tensor:
        users, items = self.users(user), self.items(item)
        return self.tower(torch.cat([users - items, users * items, self.dense(features)], -1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse, self.neck = _conv(3, 8, stride=2), _conv(8, 8, stride=2), _conv(16, 16, 1)
        self.boxes, self.classes = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 5, 1)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = F.silu(self.fine(image))
        coarse = F.interpolate(F.silu(self.coarse(fine)), scale_factor=2.0)
        x = F.silu(self.neck(torch.cat([fine, coarse], 1)))
        return self.boxes(x).flatten(2), torch.sigmoid(self.classes(x)).flatten(2)


class Upscaler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.ReLU(), nn.Conv2d(12, 12, 3, padding=1)
        )

    def forward(self, image: Tensor) -> Tensor:
        return F.interpolate(image, scale_factor=2.0, mode="bilinear") - F.pixel_shuffle(self.body(image), 2)


class GatedMixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.norm = nn.Linear(20, 3), nn.LayerNorm(20)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(20, 24), nn.Tanh(), nn.Linear(24, 10)) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        weights = torch.softmax(self.gate(x), -1)
        return (torch.stack([expert(x) for expert in self.experts], -1) * weights.unsqueeze(1)).sum(-1)


_EXAMPLES: dict[type, Callable[[], tuple[Tensor, ...]]] = {
    InvertedResidual: lambda: (torch.randn(1, 3, 24, 24),),
    UNet: lambda: (torch.rand(1, 3, 16, 16),),
    VisionTransformer: lambda: (torch.randn(1, 3, 16, 16),),
    Tagger: lambda: (torch.randint(300, (1, 12)), (torch.arange(12) < 9).long()[None]),
    KeywordSpotter: lambda: (torch.randn(1, 20, 30),),
    Recurrent: lambda: (torch.randn(2, 12), torch.rand(2, 16) * 2 - 1),
    Recommender: lambda: (torch.randint(50, (4,)), torch.randint(200, (4,)), torch.randn(4, 6)),
    Detector: lambda: (torch.rand(1, 3, 32, 32),),
    Upscaler: lambda: (torch.rand(1, 3, 12, 12),),
    GatedMixture: lambda: (torch.randn(3, 20),),
}


def export_all(folder: Path) -> list[Path]:
    """Saves each model as a .pt2 file, with scales and offsets in its norms as training would leave them."""
    paths = []
    for kind, example in _EXAMPLES.items():
        torch.manual_seed(0)
        model = kind().eval()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm | nn.GroupNorm):
                nn.init.uniform_(layer.weight, 1, 3 if isinstance(layer, nn.BatchNorm2d) else 1.5)
                nn.init.uniform_(layer.bias, -0.3, 0.3)
        paths.append(folder / f"{kind.__name__}.pt2")
        torch.export.save(torch.export.export(model, example()), paths[-1])
    return paths
