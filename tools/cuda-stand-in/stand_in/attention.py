"""The values of CUDA's attention kernels, which have no namesakes on the CPU. Dropout is left out."""

from typing import Any

import torch
from torch import Tensor


def padded(given: dict[str, Any]) -> list[Tensor]:
    """For the kernels behind `scaled_dot_product_attention`, from their arguments by name."""
    gradient = given.get("grad_out", given.get("grad_out_"))
    return _attend(given["query"], given["key"], given["value"], gradient, given)


def packed(given: dict[str, Any]) -> list[Tensor]:
    """For FlashAttention over examples that lie end to end."""
    queries, keys = (given[name].diff().tolist() for name in ("cum_seq_q", "cum_seq_k"))
    if max(queries) > given["max_q"] or max(keys) > given["max_k"]:
        raise ValueError("The real kernel would leave out the end of an example that is longer than max_q or max_k.")

    def examples(name: str, lengths: list[int]) -> list[Any]:
        if name not in given:
            return [None] * len(lengths)
        return [rows.transpose(0, 1)[None] for rows in given[name].split(lengths)]

    parts = examples("query", queries), examples("key", keys), examples("value", keys), examples("grad_out", queries)
    results = [_attend(*tensors, given)[:3] for tensors in zip(*parts, strict=True)]
    return [torch.cat([rows[0].transpose(0, 1) for rows in column]) for column in zip(*results, strict=True)]


def _attend(query: Tensor, key: Tensor, value: Tensor, gradient: Tensor | None, given: dict[str, Any]) -> list[Tensor]:
    """The output; or with the output's `gradient`, those of query, key, value and bias."""
    groups, scale = query.shape[1] // key.shape[1], given.get("scale") or query.shape[-1] ** -0.5
    query, key, value = query.float(), *(tensor.float().repeat_interleave(groups, 1) for tensor in (key, value))
    scores = query @ key.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given.get("is_causal"):
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = scores.softmax(-1)
    if gradient is None:
        return [weights @ value]

    def summed_over_groups(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (-1, groups)).sum(2)

    of_weights = gradient.float() @ value.mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ query * scale, weights.mT @ gradient.float()
    return [of_scores @ key * scale, summed_over_groups(of_key), summed_over_groups(of_value), of_scores]
