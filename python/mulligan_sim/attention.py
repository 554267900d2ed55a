"""CUDA's fused attention operators, computed the plain way."""

import hashlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_random_state = (0, 0)


def seed(philox_seed: int, offset: int) -> None:
    """Makes the CPU's random numbers a function of the CUDA generator's state."""
    global _random_state
    _random_state = (philox_seed % 2**64, offset)
    digest = hashlib.blake2b(repr(_random_state).encode(), digest_size=7).digest()
    torch.default_generator.manual_seed(int.from_bytes(digest, "little"))


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    groups = query.size(1) // tensor.size(1)
    return tensor if groups == 1 else tensor.repeat_interleave(groups, 1)


def _weights(
    query: Tensor, key: Tensor, bias: Tensor | None, diagonal: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    scores = (query @ _per_query_head(key, query).mT).mul_(scale)
    if bias is not None:
        scores += bias
    if diagonal is not None:
        scores += torch.full(scores.shape[-2:], -math.inf).triu_(diagonal + 1)
    if bias is None and (diagonal or 0) >= 0:
        return scores.softmax(-1), scores
    return torch.ops.aten._safe_softmax(scores, -1), scores  # a whole row may be masked


def _dropout_factors(weights: Tensor, probability: float) -> Tensor | None:
    if not probability:
        return None
    return (torch.rand(weights.shape) >= probability) / max(1 - probability, 1e-30)


def _forward(
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dropout: float,
    diagonal: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    weights, scores = _weights(query, key, bias, diagonal, query.size(-1) ** -0.5 if scale is None else scale)
    factors = _dropout_factors(weights, dropout)
    kept = weights if factors is None else weights * factors
    log_sum_exp = scores.amax(-1) - weights.amax(-1).clamp_min(1e-30).log()
    return kept @ _per_query_head(value, query), log_sum_exp


def _backward(
    gradient: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dropout: float,
    diagonal: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key, value = inputs
    scale = query.size(-1) ** -0.5 if scale is None else scale
    weights, _ = _weights(query, key, bias, diagonal, scale)
    factors = _dropout_factors(weights, dropout)
    of_weights = gradient @ _per_query_head(value, query).mT
    kept = weights
    if factors is not None:
        kept, of_weights = weights * factors, of_weights * factors
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_query = of_scores @ _per_query_head(key, query) * scale
    of_key, of_value = of_scores.mT @ query * scale, kept.mT @ gradient
    if key.size(1) != query.size(1):
        groups = (key.size(1), query.size(1) // key.size(1))
        of_key, of_value = (torch.unflatten(whole, 1, groups).sum(2) for whole in (of_key, of_value))
    return of_query, of_key, of_value, of_scores


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _keep_sums: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    output, sums = _forward((query, key, value), bias, dropout, 0 if causal else None, scale)
    padded = torch.nn.functional.pad(sums, (0, -sums.size(-1) % 32), value=math.inf)
    return output, padded, *_saved_random_state()


def _efficient_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    _output: Tensor,
    _sums: Tensor,
    philox_seed: Tensor,
    offset: Tensor,
    dropout: float,
    _wanted: list[bool],
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    if dropout:
        seed(int(philox_seed), int(offset))
    return _backward(gradient, (query, key, value), bias, dropout, 0 if causal else None, scale)


def _saved_random_state() -> Tensor:
    return torch.tensor(_random_state, dtype=torch.uint64).view(torch.int64)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if debug_mask:
        raise NotImplementedError("the debug mask is not simulated")
    diagonal = key.size(2) - query.size(2) if causal else None
    output, sums = _forward((query, key, value), None, dropout, diagonal, scale)
    return output, sums, None, None, None, None, _saved_random_state().view(torch.uint64), None, None


def _flash_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Tensor, ...]:
    *_, dropout, causal, random_state, _ = rest
    if dropout:
        seed(*random_state.tolist())
    diagonal = key.size(2) - query.size(2) if causal else None
    return _backward(gradient, (query, key, value), None, dropout, diagonal, scale)[:3]


ADAPTERS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
}
