"""A drop-in for `nn.MultiheadAttention` whose heads need not add up to the width of its input."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from sentei.channels.subclasses import variant_of, vary


def run_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward` without its check of the widths. A `TorchFunctionMode` sees one operator."""
    if not torch.compiler.is_dynamo_compiling() and has_torch_function(args[:3]):
        return handle_torch_function(run_attention, args[:3], *args, **kwargs)
    return _attend(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`query` is [L, N, E] and `key` and `value` are [S, N, E], or all lack the batch axis."""
    if is_causal and attn_mask is None:
        raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
    batched = query.dim() == 3
    weights = (q_proj_weight, k_proj_weight, v_proj_weight) if in_proj_weight is None else in_proj_weight.chunk(3)
    biases = (None, None, None) if in_proj_bias is None else in_proj_bias.chunk(3)
    q, k, v = (
        F.linear(x if batched else x.unsqueeze(1), weight, bias)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    batch = q.shape[1]
    if bias_k is not None and bias_v is not None:
        k, v = torch.cat([k, bias_k.expand(1, batch, -1)]), torch.cat([v, bias_v.expand(1, batch, -1)])
    if add_zero_attn:
        k, v = (torch.cat([x, torch.zeros_like(x[:1])]) for x in (k, v))
    q, k, v = (x.unflatten(2, (num_heads, -1)).permute(1, 2, 0, 3) for x in (q, k, v))  # [N, heads, L or S, size]

    mask = None
    if attn_mask is not None:
        mask = (
            _additive(attn_mask, q).unflatten(0, (batch, num_heads))
            if attn_mask.dim() == 3
            else _additive(attn_mask, q)
        )
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q).reshape(batch, 1, 1, -1)
        mask = padding if mask is None else mask + padding
    if mask is not None and (extra := (bias_k is not None) + add_zero_attn):
        mask = F.pad(mask, (0, extra))

    dropout_p = dropout_p if training else 0.0
    attention = None
    if need_weights:
        scores = (q * (1 / math.sqrt(q.shape[-1]))) @ k.transpose(-2, -1)
        attention = (scores if mask is None else scores + mask).softmax(-1)
        attention = F.dropout(attention, dropout_p) if dropout_p else attention
        heads = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
        attention = attention if batched else attention.squeeze(0)
    elif is_causal and key_padding_mask is None:  # as in torch, the hint then stands for the mask
        heads = F.scaled_dot_product_attention(q, k, v, None, dropout_p, is_causal=True)
    else:
        heads = F.scaled_dot_product_attention(q, k, v, mask, dropout_p)
    output = F.linear(heads.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return output if batched else output.squeeze(1), attention


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


class MultiheadAttention(nn.MultiheadAttention):
    """Stands in for `nn.MultiheadAttention`, with `num_heads` heads of the original `head_dim`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:  # nn.TransformerEncoder drops the padding this way, and returns zeros in its place
            sequences = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
            outputs = [MultiheadAttention.forward(self, q, k, v, need_weights=False)[0] for q, k, v in sequences]
            return torch.nested.as_nested_tensor(outputs, layout=query.layout), None
        transposed = self.batch_first and query.dim() == 3
        if transposed:
            query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        output, attention = run_attention(
            query,
            key,
            value,
            self.embed_dim,
            self.num_heads,
            self.in_proj_weight,
            self.in_proj_bias,
            self.bias_k,
            self.bias_v,
            self.add_zero_attn,
            self.dropout,
            self.out_proj.weight,
            self.out_proj.bias,
            training=self.training,
            key_padding_mask=key_padding_mask,
            need_weights=need_weights,
            attn_mask=attn_mask,
            use_separate_proj_weight=self.in_proj_weight is None,
            q_proj_weight=self.q_proj_weight,
            k_proj_weight=self.k_proj_weight,
            v_proj_weight=self.v_proj_weight,
            average_attn_weights=average_attn_weights,
            is_causal=is_causal,
        )
        return output.transpose(0, 1).contiguous() if transposed else output, attention


def sync_attention(layer: nn.MultiheadAttention) -> None:
    """Read the sizes from the weights, and switch to the drop-in once any of them has changed."""
    if layer.in_proj_weight is None:
        embed_dim, kdim, vdim = (w.shape[1] for w in (layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight))
    else:
        embed_dim = kdim = vdim = layer.in_proj_weight.shape[1]
    out_features, inner = layer.out_proj.weight.shape
    heads = inner // layer.head_dim
    if variant_of(layer).drop_in or heads != layer.num_heads or not embed_dim == inner == out_features:
        vary(layer, drop_in=MultiheadAttention)
        # This keeps nn.TransformerEncoderLayer off its fused kernel, which assumes that the heads fill the width.
        layer._qkv_same_embed_dim = False
    layer.embed_dim, layer.kdim, layer.vdim, layer.num_heads = embed_dim, kdim, vdim, heads
