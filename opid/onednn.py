"""fp32 matrix products on a CPU through oneDNN. PyTorch's default, MKL, runs at half the speed on AMD processors."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CAPABILITY = torch.backends.cpu.get_cpu_capability()
AVAILABLE = torch.backends.mkldnn.is_available() and CAPABILITY in ("AVX2", "AVX512")
# oneDNN takes half a millisecond to prepare for each new shape, which smaller work does not win back.
MIN_PRODUCTS, MIN_ATTENTION, MIN_PACKED = 2**25, 2**24, 2**16

_packed: contextvars.ContextVar[dict[Tensor, Tensor] | None] = contextvars.ContextVar("packed", default=None)


def _suits(first: Tensor, second: Tensor) -> bool:
    return first.is_cpu and AVAILABLE and first.dtype == second.dtype == torch.float32 and first.numel() > 0


def _gains(products: int, least: int) -> bool:
    """Whether weights that are not packed beat MKL. With AVX2 alone, they do not."""
    return CAPABILITY == "AVX512" and products >= least and not torch.is_autocast_enabled("cpu")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted = context.saved_tensors, context.needs_input_grad
        rows = grads[0].flatten(0, -2)
        return (
            _product(grads[0], weight.T) if wanted[0] else None,
            _product(rows.T, inputs.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _Attention(torch.autograd.Function):
    """Scaled queries [group * queries, d] over one head of keys and values. The weights are made twice, not kept."""

    @staticmethod
    def weights(query: Tensor, key: Tensor, bias: Tensor) -> Tensor:
        scores = _product(query, key)
        scores.view(-1, *bias.shape).add_(bias)
        return torch.softmax(scores, -1, out=scores)

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(query, key, value, bias)
        return _product(_Attention.weights(query, key, bias), value.T)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, bias), grad = context.saved_tensors, grads[0].contiguous()
        weights = _Attention.weights(query, key, bias)
        to_scores = torch._softmax_backward_data(_product(grad, value), weights, -1, weights.dtype)
        return _product(to_scores, key.T), _product(query.T, to_scores.T).T, _product(grad.T, weights.T).T, None


def attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor | None:
    """[kv heads, group, queries, d], like `query`. None where PyTorch's fused kernel is the faster."""
    if not _suits(query, key) or not _gains(query[0].numel() * key.shape[1], MIN_ATTENTION):
        return None
    scaled = (query * (scale or query.shape[-1] ** -0.5)).flatten(1, 2)
    heads = [_Attention.apply(*head, bias) for head in zip(scaled, key.contiguous(), value.contiguous())]
    return torch.stack(heads).unflatten(1, query.shape[1:3])


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits(inputs, weight):
        if (packed := _packed.get()) is not None and weight.numel() >= MIN_PACKED:
            if weight not in packed:
                packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
            return _product(inputs, packed[weight], bias)
        if _gains(inputs.numel() * len(weight), MIN_PRODUCTS):
            return _Product.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


@contextlib.contextmanager
def packed_weights(store: dict[Tensor, Tensor]) -> Iterator[None]:
    """For decoding: keep a copy of each weight in the order that the kernel reads it. Drop `store` when they change."""
    token = _packed.set(store)
    try:
        yield
    finally:
        _packed.reset(token)


class Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


def speed_up_linear_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and AVAILABLE:
            layer.__class__ = Linear
