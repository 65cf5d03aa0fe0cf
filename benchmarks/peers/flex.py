"""PyTorch's FlexAttention on a tree row, forward and backward."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def prepare(
    arrays: Sequence[Float[np.ndarray, "tokens _heads width"]], subtree_end: Int[np.ndarray, "tokens"], device: str
) -> Callable[[], list[torch.Tensor]]:
    """From q, k, v and the output's gradient, to a function that gives the output and three gradients, in bfloat16.

    The block mask and PyTorch's own layout are made here, and so are not timed: a model makes one mask for all layers.
    """
    *qkv, d_out = (torch.tensor(x.swapaxes(0, 1)[None], device=device).bfloat16().contiguous() for x in arrays)
    qkv, ends = [x.requires_grad_() for x in qkv], torch.tensor(subtree_end, device=device)
    mask = create_block_mask(lambda _, __, q, k: (k <= q) & (q < ends[k]), None, None, len(ends), len(ends), device)
    torch.compiler.reset()  # After eight shapes it would stop compiling.
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True) if device == "cuda" else flex_attention

    def forward_and_backward() -> list[torch.Tensor]:
        out = attend(*qkv, block_mask=mask, enable_gqa=True)
        gradients = torch.autograd.grad(out, qkv, d_out)
        if device == "cuda":
            torch.cuda.synchronize()
        return [x.detach()[0].transpose(0, 1) for x in (out, *gradients)]

    return forward_and_backward
