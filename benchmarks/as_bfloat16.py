"""Run a command with bfloat16's rounding on a CPU that lacks it, to see its effect on accuracy.

    python benchmarks/as_bfloat16.py compare DATA... --precision bfloat16 ...

Hardware multiplies bfloat16 values, accumulates in float32 and rounds the result. This does the
same with float32 kernels, where torch's own fallback would take days. Its timings are not valid.
"""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from everlearn.cli import main

aten = torch.ops.aten
MATMUL_OPERATIONS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu
ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward


class Bfloat16RoundingMode(TorchDispatchMode):
    """Runs bfloat16 matmuls, convolutions and attention in float32, and rounds the result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operation, kwargs = func.overloadpacket, kwargs or {}
        is_slow = operation in {*MATMUL_OPERATIONS, ATTENTION, ATTENTION_BACKWARD}
        if not (is_slow and args[0].dtype == torch.bfloat16):
            return func(*args, **kwargs)
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
        if operation is ATTENTION:  # Its second result is float32 at any precision.
            return result[0].bfloat16(), result[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


if __name__ == "__main__":
    with Bfloat16RoundingMode():
        sys.exit(main())
