"""LambdaRank as it is usually written in PyTorch: over all pairs of padded lists."""

import torch


def padded_lambdarank(scores: torch.Tensor, gains: torch.Tensor, is_real: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        ranks = scores.masked_fill(~is_real, -torch.inf).argsort(1, descending=True).argsort(1)
        discounts = 1 / torch.log2(ranks + 2.0)
        ideal = (gains.sort(1, descending=True).values / torch.log2(torch.arange(gains.shape[1]) + 2.0)).sum(
            1
        )
        gaps = (gains[:, :, None] - gains[:, None]).relu() * (is_real[:, :, None] & is_real[:, None])
        swaps = gaps * (discounts[:, :, None] - discounts[:, None]).abs() / ideal.clamp(1e-9)[:, None, None]
    return (swaps * torch.nn.functional.softplus(scores[:, None] - scores[:, :, None])).sum() / len(scores)
