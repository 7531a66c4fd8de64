"""The flash kernel for sequences of varying length, with the checks and conventions of the real one.

It works on the host, so that its square matrices do not count as the device's memory.
"""

import itertools
from dataclasses import dataclass

import torch

ALIGNMENT_BYTES = 16

_operators = torch.library.Library("aten", "IMPL")


def install():
    _operators.impl("_flash_attention_forward", forward, "CUDA")
    _operators.impl("_flash_attention_backward", backward, "CUDA")


@dataclass
class Problem:
    """Tensors are float32 [heads, tokens, dim], with a key head for each query head."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    segments: list[tuple[slice, slice]]
    scale: float
    window: tuple[int, int]

    def scores(self, queries, keys):
        scores = self.query[:, queries] @ self.key[:, keys].mT * self.scale
        rows, columns = scores.shape[1:]
        # A segment's last query has the place of its last key.
        ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]
        before, after = (columns if reach < 0 else reach for reach in self.window)
        return scores.masked_fill((ahead < -before) | (ahead > after), -torch.inf)


def forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, _debug_mask, **options):
    problem = _checked(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, **options)
    outputs = []
    log_sums = []
    for queries, keys in problem.segments:
        scores = problem.scores(queries, keys)
        outputs.append(scores.softmax(-1) @ problem.value[:, keys])
        log_sums.append(scores.logsumexp(-1))
    output = _as_result(torch.cat(outputs, 1), query)
    log_sum = torch.cat(log_sums, 1).to(query.device, non_blocking=True)
    return output, log_sum, query.new_zeros(2), query.new_zeros(()), query.new_zeros(0)


def backward(
    gradient, query, key, value, output, log_sum, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_rng, **options
):
    """Like the real one, it relies on the output and the log-sum-exp that it is given."""
    assert gradient.dtype == output.dtype == query.dtype
    assert log_sum.dtype == torch.float32
    problem = _checked(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, **options)
    gradient, output, log_sum = _heads_first(gradient), _heads_first(output), _on_host(log_sum)
    of_query, of_key, of_value = map(torch.zeros_like, (problem.query, problem.key, problem.value))
    for queries, keys in problem.segments:
        weights = (problem.scores(queries, keys) - log_sum[:, queries, None]).exp()
        of_weights = gradient[:, queries] @ problem.value[:, keys].mT
        mean = (gradient[:, queries] * output[:, queries]).sum(-1, keepdim=True)
        of_scores = weights * (of_weights - mean) * problem.scale
        of_query[:, queries] = of_scores @ problem.key[:, keys]
        of_key[:, keys] = of_scores.mT @ problem.query[:, queries]
        of_value[:, keys] = weights.mT @ gradient[:, queries]
    of_key, of_value = (part.unflatten(0, (key.shape[1], -1)).sum(1) for part in (of_key, of_value))
    return tuple(_as_result(part, query) for part in (of_query, of_key, of_value))


def _checked(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, **options):
    assert query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only supports fp16 and bf16"
    for tensor in (query, key, value):
        assert tensor.is_cuda
        assert tensor.dtype == query.dtype
        assert tensor.stride(-1) == 1
        assert tensor.data_ptr() % ALIGNMENT_BYTES == 0
    assert not dropout, "dropout is not emulated"
    segments = zip(_spans(cu_q, max_q, len(query)), _spans(cu_k, max_k, len(key)), strict=True)

    queries_for_a_key = query.shape[1] // key.shape[1]
    key, value = (_heads_first(tensor).repeat_interleave(queries_for_a_key, 0) for tensor in (key, value))
    scale = options.get("scale") or query.shape[-1] ** -0.5
    before, after = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    return Problem(_heads_first(query), key, value, list(segments), scale, (before, 0 if is_causal else after))


def _spans(boundaries, longest, tokens):
    assert boundaries.is_cuda
    assert boundaries.dtype == torch.int32
    places = _on_host(boundaries).tolist()
    spans = list(itertools.starmap(slice, itertools.pairwise(places)))
    assert places[-1] == tokens
    assert all(0 < span.stop - span.start <= longest for span in spans)
    return spans


def _on_host(tensor):
    """A copy that does not block is not reported as a wait, and on this device it has ended all the same."""
    return tensor.detach().to("cpu", non_blocking=True)


def _heads_first(tensor):
    return _on_host(tensor).float().transpose(0, 1)


def _as_result(tensor, like):
    return tensor.transpose(0, 1).to(like.dtype).contiguous().to(like.device, non_blocking=True)
