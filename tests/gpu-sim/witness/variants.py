"""Compile four more witnesses, for layouts and protocols that the first eight leave out.

Usage: python variants.py OUT_DIR. Needs what generate.py needs.
"""

import sys
from dataclasses import replace
from pathlib import Path

import triton
import triton.language as tl
from ml_dtypes import bfloat16, float8_e4m3fn

from generate import Case, attention, dense, nvfp4, store_tile, write


@triton.jit
def specialised(a: tl.tensor, b: tl.tensor, out: tl.tensor, steps: int, N: tl.constexpr, BM: tl.constexpr,
                BN: tl.constexpr, BK: tl.constexpr, B_IS_KN: tl.constexpr) -> None:
    """Warps have roles, and A is stored with M innermost."""
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for k in tl.range(steps, warp_specialize=True):
        w = b.load([k * BK, n]) if B_IS_KN else b.load([n, k * BK]).T
        acc = tl.dot(a.load([k * BK, m]).T, w, acc)
    store_tile(out, acc, N, BM, BN)


def with_roles(case: Case) -> Case:
    inputs, boxes = case.inputs | {"a": case.inputs["a"].T}, case.boxes | {"a": case.boxes["a"][::-1]}
    return replace(case, kernel=specialised, inputs=inputs, boxes=boxes)


def main(folder: Path) -> None:
    write(folder, "bf16_roles_sm110", 110, with_roles(dense(9, bfloat16, 64, 16, 80, 64, 16, 16, b_is_kn=True)))
    write(folder, "fp8_roles_sm120", 120, with_roles(dense(10, float8_e4m3fn, 64, 32, 128, 64, 32, 32, b_is_kn=True)))
    write(folder, "nvfp4_8warps_sm110", 110, nvfp4(11, 128, 32, 256, 128, 32, 64, tma=False), warps=8)
    write(folder, "attention_m64_sm110", 110, attention(12, bfloat16, 64, 64, d=32))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
