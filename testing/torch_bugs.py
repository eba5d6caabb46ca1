"""Reproduces the known bugs of litert-torch and some of LiteRT, with nothing but PyTorch, litert-torch and LiteRT.

    python testing/torch_bugs.py [NAME ...]

Each bug has an example under its name in docs/generated/known_bugs.md. It is converted and run as written, which fails,
and with the workaround, which must return what PyTorch returns for the example as written. The exit code is 1 while a
bug shows, and 2 if a workaround fails.
"""

import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Example(NamedTuple):
    """A function or module with a bug, and an equivalent one without."""

    inputs: list[torch.Tensor]
    as_written: Callable[..., Any]
    workaround: Callable[..., Any]
    needs_xnnpack: bool = False


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def normal(*shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class RunningSum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.total.add_(x) * 2


def transposed_layers(is_contiguous: bool) -> nn.Module:
    layers = [nn.Linear(16, 16, bias=False) for _ in range(24)]
    for seed, layer in enumerate(layers):
        weight = (normal(16, 16, seed=seed) / 4).t()
        layer.weight.data = weight.contiguous() if is_contiguous else weight
    return nn.Sequential(*layers)


def attention_with_zero_rows(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    seen = mask.any(-1, keepdim=True)
    return F.scaled_dot_product_attention(x, x, x, mask | ~seen) * seen


def pool(x: torch.Tensor) -> torch.Tensor:
    """Stands for any op that litert-torch computes with the channels last."""
    return F.max_pool2d(x, 2)


def largest(x: torch.Tensor, dim: int) -> torch.Tensor:
    """Uses the indices of `topk`, since it does not load otherwise, but hides them, since ties have no fixed order."""
    values, indices = x.topk(2, dim)
    return values + (indices < 0)


def pool_with_indices(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    positions = torch.arange(x.shape[2] * x.shape[3], dtype=torch.float32).reshape(x.shape[2:])
    is_largest = x == F.interpolate(pool(x), scale_factor=2)
    return pool(x), (-pool(torch.where(is_largest, -positions, -1e9))).long()


IMAGE, MATRIX, LARGE = normal(1, 4, 8, 8), normal(3, 4), torch.tensor([123456789, 16777217, 50001], dtype=torch.int32)
ROWS, CHANNELS = torch.tensor([1, 2]), torch.tensor([[0], [3]])
DEPTHWISE, KERNEL = normal(2, 1, 3, seed=1), normal(2, 3, 4, 4, seed=1)
HALVING = F.interpolate(torch.eye(5)[None], scale_factor=0.5, mode="linear")[0].contiguous()
ONE_PLACE = torch.arange(12).reshape(3, 4) == 1
MEAN, VARIANCE = normal(4), normal(4).abs()

# Its workaround has another interface, so it is compared over two calls, and is not among the EXAMPLES.
LOST_STATE = Example([normal(3)], RunningSum(), lambda x, total: ((total + x) * 2, total + x))

EXAMPLES = {
    "torch-nearest-takes-other-pixels": Example(
        [normal(1, 2, 7, 8)],
        lambda x: F.interpolate(x, (13, 4)),
        lambda x: x.index_select(2, torch.arange(13) * 7 // 13)[..., ::2],
    ),
    "torch-attention-masked-row": Example(
        [normal(1, 2, 4, 8), torch.ones(4, 4, dtype=torch.bool).tril(-1)],
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
        attention_with_zero_rows,
    ),
    "torch-operands-swapped-after-transpose": Example(
        [MATRIX, MATRIX.exp()],
        lambda x, y: (1 - x.t(), 2 / y.t()),
        lambda x, y: (-x.t() + 1, 2 * y.t().pow(-1)),
    ),
    "torch-repeat-takes-other-axes": Example(
        [IMAGE], lambda x: pool(x).repeat(1, 2, 1, 1), lambda x: torch.cat([pool(x)] * 2, 1)
    ),
    "torch-transpose-of-broadcast-dropped": Example(
        [normal(1, 4, 4)], lambda x: x.expand(3, 4, 4).transpose(1, 2), lambda x: x.transpose(1, 2).expand(3, 4, 4)
    ),
    "torch-sum-of-broadcast-takes-other-axis": Example(
        [normal(2, 2)], lambda x: x.expand(3, 2, 2).sum(0), lambda x: x[None].expand(3, 2, 2).sum(0)
    ),
    "torch-topk-takes-other-axis": Example(
        [IMAGE], lambda x: largest(pool(x), dim=-1), lambda x: largest(pool(x), dim=3)
    ),
    "torch-index-moves-axes": Example(
        [IMAGE], lambda x: pool(x)[:, CHANNELS, ROWS], lambda x: pool(x).flatten(1, 2)[:, CHANNELS * 4 + ROWS]
    ),
    "torch-cdist-takes-other-axes": Example(
        [IMAGE],
        lambda x: torch.cdist(pool(x), pool(-x)),
        lambda x: torch.cdist(pool(x).flatten(0, 1), pool(-x).flatten(0, 1)).unflatten(0, x.shape[:2]),
    ),
    "torch-transposed-convolution-becomes-resize": Example(
        [normal(1, 2, 4)],
        lambda x: F.conv_transpose1d(x, DEPTHWISE, stride=2, padding=1, groups=2),
        lambda x: F.conv_transpose1d(x, DEPTHWISE, stride=2, groups=2)[..., 1:-1],
    ),
    "torch-output-padding-is-zero": Example(
        [normal(1, 2, 4, 4)],
        lambda x: F.conv_transpose2d(x, KERNEL, stride=2, padding=1, output_padding=1),
        lambda x: F.conv_transpose2d(x, KERNEL, stride=2)[..., 1:, 1:],
    ),
    "torch-pool-indices-are-zero": Example(
        [IMAGE], lambda x: F.max_pool2d(x, 2, return_indices=True), pool_with_indices
    ),
    "torch-bilinear-ignores-scale": Example(
        [normal(1, 2, 5, 5)],
        lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        lambda x: HALVING.T @ x @ HALVING,
    ),
    "torch-average-pool-edge-divisor": Example(
        [normal(1, 2, 5, 5, 5)],
        lambda x: F.avg_pool3d(x, 2, ceil_mode=True),
        lambda x: F.avg_pool3d(x, 2, ceil_mode=True, count_include_pad=False),
    ),
    "torch-infinite-constant-clamped": Example(
        [MATRIX], lambda x: torch.where(x > 0, x, torch.tensor(-torch.inf)), lambda x: x.masked_fill(x <= 0, -torch.inf)
    ),
    "torch-truncation-in-float": Example(
        [LARGE], lambda x: torch.fmod(x, 10), lambda x: torch.where(x < 0, -(-x % 10), x % 10)
    ),
    "torch-64-bits-narrowed": Example(
        [LARGE], lambda x: x.long() * x.long() % 1000, lambda x: (x.long() % 1000) * (x.long() % 1000) % 1000
    ),
    "torch-sum-ignores-dtype": Example(
        [MATRIX.abs() * 5], lambda x: x.sum(1, dtype=torch.int64), lambda x: x.to(torch.int64).sum(1)
    ),
    "torch-empty-dims-reduce-nothing": Example([MATRIX], lambda x: x.mean([]), lambda x: x.mean()),
    "torch-as-strided-ignores-layout": Example(
        [MATRIX], lambda x: x.t().as_strided((2, 2), (1, 2)), lambda x: x.as_strided((2, 2), (1, 2))
    ),
    "torch-arange-rounds-its-bounds": Example(
        [normal(1)],
        lambda x: x + torch.arange(0, 4.5, dtype=torch.int32),
        lambda x: x + torch.arange(0, 4.5).int(),
    ),
    "torch-expm1-loses-small-values": Example(
        [MATRIX * 1e-6], torch.expm1, lambda x: torch.where(x.abs() < 0.01, x + x * x / 2, x.expm1())
    ),
    "torch-log1p-loses-small-values": Example(
        [MATRIX * 1e-6], torch.log1p, lambda x: torch.where(x.abs() < 0.01, x - x * x / 2, x.log1p())
    ),
    "torch-batch-norm-statistics-shape": Example(
        [MATRIX],
        lambda x: torch.native_batch_norm(x, None, None, MEAN, VARIANCE, False, 0.1, 1e-5)[:2],
        lambda x: (F.batch_norm(x, MEAN, VARIANCE), x[0, :0]),
    ),
    "arithmetic-clamps-infinity": Example(
        [MATRIX],
        lambda x: x.masked_fill(x < 0, -torch.inf) + x,
        lambda x: (x + x).masked_fill(x < 0, -torch.inf),
    ),
    "maximum-skips-nan": Example(
        [MATRIX],
        lambda x: x.masked_fill(ONE_PLACE, torch.nan).amax(1),
        lambda x: torch.where(ONE_PLACE.any(1), torch.nan, x.amax(1)),
    ),
    "xnnpack-rsqrt-of-zero": Example(
        [MATRIX],
        lambda x: x.relu().rsqrt(),
        lambda x: torch.where(x.relu() == 0, torch.inf, x.relu().rsqrt()),
        needs_xnnpack=True,
    ),
    "rfft-of-one-value": Example([normal(3, 1)], torch.fft.rfft, torch.clone),
    "torch-strided-constant-replaced": Example([normal(2, 16)], transposed_layers(False), transposed_layers(True)),
    "torch-sort-does-not-load": Example(
        [normal(3, 5)], lambda x: x.sort(1).values, lambda x: x.gather(1, x.topk(5, 1, largest=False).indices)
    ),
    "torch-scatter-add-does-not-load": Example(
        [normal(2, 3), torch.tensor([[0, 1, 0, 2], [2, 2, 1, 0]]), normal(2, 4, seed=1)],
        lambda x, index, source: x.scatter_add(1, index, source),
        lambda x, index, source: x + ((index[..., None] == torch.arange(3)) * source[..., None]).sum(-2),
    ),
}


def arrays(results: Any) -> list[np.ndarray]:
    return [result.detach().numpy() for result in (results if isinstance(results, tuple | list) else [results])]


def converted(
    function: Callable[..., Any], inputs: list[torch.Tensor], with_xnnpack: bool = False
) -> Callable[..., list[np.ndarray]]:
    """Converts a function, and returns one that runs the result on LiteRT's builtin kernels, or with XNNPACK."""
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    model = litert_torch.convert(Call(function).eval(), tuple(value.clone() for value in inputs)).model_content()
    kernels = OpResolverType.AUTO if with_xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    runner = Interpreter(model_content=bytes(model), experimental_op_resolver_type=kernels).get_signature_runner()

    def run(*values: Any) -> list[np.ndarray]:
        details = runner.get_input_details()
        outputs = runner(**{name: np.asarray(values[int(name[5:])], details[name]["dtype"]) for name in details})
        return [outputs[f"output_{index}"] for index in range(len(outputs))]

    return run


def difference(expected: list[np.ndarray], actual: list[np.ndarray]) -> str | None:
    for wanted, got in zip(expected, actual, strict=True):
        if wanted.shape != got.shape:
            return f"PyTorch gives the shape {wanted.shape}, and LiteRT {got.shape}"
        tolerance = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind in "fc" else 0
        if (wrong := ~np.isclose(got, wanted, rtol=0, atol=tolerance, equal_nan=True)).any():
            return f"PyTorch gives {wanted[wrong][:4]} where LiteRT gives {got[wrong][:4]}"
    return None


def failure_of(function: Callable[..., Any], example: Example) -> str | None:
    """Returns how the conversion of a function differs from the example as written, or None if it does not."""
    expected = arrays(example.as_written(*(value.clone() for value in example.inputs)))
    try:
        return difference(expected, converted(function, example.inputs, example.needs_xnnpack)(*example.inputs))
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"


def failures_of_lost_state() -> tuple[str | None, str | None]:
    (x,), module, explicit, _ = LOST_STATE
    as_written, workaround = converted(module, [x]), converted(explicit, [x, x])
    module(x), as_written(x)
    expected, (_, total) = arrays(module(x)), workaround(x, torch.zeros(3))
    return difference(expected, as_written(x)), difference(expected, workaround(x, total)[:1])


def main(names: list[str]) -> int:
    os.environ["LITERT_TORCH_SHOW_PROGRESS"] = "n"
    known, status = ["buffer-update-dropped", *EXAMPLES], 0
    if unknown := set(names) - set(known):
        sys.exit(f"No bug is named {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}")
    for name in names or known:
        if example := EXAMPLES.get(name):
            bug, workaround = failure_of(example.as_written, example), failure_of(example.workaround, example)
        else:
            bug, workaround = failures_of_lost_state()
        print(f"{name}\n  as written: {bug or 'right'}\n  workaround: {workaround or 'right'}", flush=True)
        status = max(status, 2 if workaround else int(bool(bug)))
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
