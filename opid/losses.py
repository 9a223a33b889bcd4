"""Per-token losses that several methods share, and how they are averaged."""

import torch
from torch import Tensor

from opid.config import Aggregation, KLEstimator


def clipped_loss(
    logp: Tensor, old_logp: Tensor, advantage: Tensor, clip_low: float, clip_high: float, dual_clip: float
) -> Tensor:
    ratio = (logp - old_logp).clamp(max=20).exp()  # far past every clip; an infinite ratio would give NaN gradients
    loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip_low, 1 + clip_high))
    return torch.where(advantage < 0, torch.minimum(loss, -advantage * dual_clip), loss)


def importance(old_logp: Tensor, sampler_logp: Tensor, cap: float) -> Tensor:
    """Truncated weights for tokens that an engine drew from a slightly different distribution than the trainer's."""
    return (old_logp - sampler_logp).nan_to_num().exp().clamp(max=cap)


def kl_loss(logp: Tensor, reference_logp: Tensor, estimator: KLEstimator) -> Tensor:
    gap = reference_logp - logp
    match estimator:
        case "k1":
            return -gap
        case "k2":
            return gap.square() / 2
        case "abs":
            return gap.abs()
        case "k3":
            gap = gap.clamp(max=20)
            return (gap.exp() - gap - 1).clamp(max=10)


def token_weights(lengths: Tensor, counted: Tensor, aggregation: Aggregation) -> Tensor:
    """[turns]: what each token of a turn weighs in the average over the `counted` turns."""
    weights = counted.double()
    if aggregation == "token_mean":
        return weights / (weights * lengths).sum().clamp(min=1)
    weights = weights / weights.sum().clamp(min=1)
    return weights / lengths if aggregation == "turn_mean_token_mean" else weights
