"""Compile an NVFP4 witness with the CUTLASS DSL (no GPU needed) and write its test data.

It has the tile that Eitri's prefill uses: N = 192, and operands that are not swizzled. CUTLASS chooses every
layout and descriptor; the kernel only names elements by their row and column.

Usage: python generate_cutlass.py OUT_DIR. Needs nvidia-cutlass-dsl[cu13]==4.9.0, numpy and safetensors.
"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import cutlass
import cutlass.cute as cute
import cutlass.utils as utils
import cutlass.utils.blockscaled_layout as scale_layouts
import numpy as np
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.cute.runtime import make_ptr
from cutlass.memory import SmemAllocator
from safetensors.numpy import save_file

NAME = "nvfp4_cutlass_n192_sm110"
M, N, K = 128, 192, 256
STEP = 64  # The depth of one instruction.
BLOCK = 16  # The numbers that share a scale.
THREADS = 128
SHARED_BYTES = 48 << 10
FP4, SCALE = cutlass.Float4E2M1FN, cutlass.Float8E4M3FN
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def operand_tile(shared: SmemAllocator, shape: cute.Shape) -> cute.Tensor:
    atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_INTER, FP4)
    layout = tcgen05.tile_to_mma_shape(atom, shape)
    return shared.allocate_tensor(FP4, layout.outer, 128, layout.inner)


@cute.jit
def stage(tile: cute.Tensor, scales: cute.Tensor, codes: cute.Pointer, factors: cute.Pointer, rows: cutlass.Constexpr) -> None:
    """Copies a matrix and its scales to shared memory. Rows that only pad the scales repeat the first ones."""
    thread, _, _ = cute.arch.thread_idx()
    tile_bytes = cute.recast_tensor(tile, cutlass.Uint8)
    source = cute.make_tensor(codes, cute.make_layout(rows * K // 2))
    for index in cutlass.range(thread, rows * K // 2, THREADS, unroll=1):
        row, column = index // (K // 2), index % (K // 2)
        tile_bytes[(row, column % (STEP // 2)), 0, column // (STEP // 2)] = source[index]
    scale_bytes = cute.recast_tensor(scales, cutlass.Uint8)
    source = cute.make_tensor(factors, cute.make_layout(rows * K // BLOCK))
    for index in cutlass.range(thread, cute.size(scales, mode=[0, 0]) * K // BLOCK, THREADS, unroll=1):
        row, column = index // (K // BLOCK), index % (K // BLOCK) * BLOCK
        scale_bytes[(row, column % STEP), 0, column // STEP, 0] = source[index % (rows * K // BLOCK)]


def send_scales(source: cute.Tensor, target: cute.Tensor) -> None:
    source, target = cute.filter_zeros(source), cute.filter_zeros(target)
    copy = tcgen05.make_s2t_copy(cute.make_copy_atom(tcgen05.Cp4x32x128bOp(tcgen05.CtaGroup.ONE), SCALE), target)
    descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, copy.get_slice(0).partition_S(source))
    cute.copy(copy, descriptors[None, None, None, None, 0], copy.get_slice(0).partition_D(target))


@cute.kernel
def product(a: cute.Pointer, a_scales: cute.Pointer, b: cute.Pointer, b_scales: cute.Pointer, out: cute.Pointer) -> None:
    thread, _, _ = cute.arch.thread_idx()
    warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
    k_major = OperandMajorMode.K
    mma = utils.sm100.make_blockscaled_trivial_tiled_mma(FP4, FP4, k_major, k_major, SCALE, BLOCK, tcgen05.CtaGroup.ONE, (M, N))
    a_layout = scale_layouts.make_smem_layout_sfa(mma, (M, N, K), BLOCK, 1)
    b_layout = scale_layouts.make_smem_layout_sfb(mma, (M, N, K), BLOCK, 1)

    shared = SmemAllocator()
    done = shared.allocate_array(cutlass.Int64, 1)
    mailbox = shared.allocate_array(cutlass.Int32, 1)
    a_tile = operand_tile(shared, mma.partition_shape_A((M, K)))
    b_tile = operand_tile(shared, mma.partition_shape_B((N, K)))
    a_sheets = shared.allocate_tensor(SCALE, a_layout, 128)
    b_sheets = shared.allocate_tensor(SCALE, b_layout, 128)
    stage(a_tile, a_sheets, a, a_scales, M)
    stage(b_tile, b_sheets, b, b_scales, N)
    if warp == 0:
        cute.arch.alloc_tmem(256, mailbox)
        with cute.arch.elect_one():
            cute.arch.mbarrier_init(done, 1)
    cute.arch.fence_view_async_shared()
    cute.arch.barrier()

    base = cute.arch.retrieve_tmem_ptr(cutlass.Float32, 16, mailbox)
    sums = cute.make_tensor(base, mma.make_fragment_C(mma.partition_shape_C((M, N))).layout)
    one_stage = (None, None, None, 0)
    a_factors = cute.make_tensor(
        cute.recast_ptr(base + N, dtype=SCALE),
        scale_layouts.make_tmem_layout_sfa(mma, (M, N, K), BLOCK, cute.slice_(a_layout, one_stage)),
    )
    b_factors = cute.make_tensor(
        cute.recast_ptr(base + N + tcgen05.find_tmem_tensor_col_offset(a_factors), dtype=SCALE),
        scale_layouts.make_tmem_layout_sfb(mma, (M, N, K), BLOCK, cute.slice_(b_layout, one_stage)),
    )
    if warp == 0:
        send_scales(a_sheets, a_factors)
        send_scales(b_sheets, b_factors)
        for step in cutlass.range_constexpr(K // STEP):
            slab = (None, None, step)
            mma.set(tcgen05.Field.ACCUMULATE, step > 0)
            mma.set(tcgen05.Field.SFA, a_factors[slab].iterator)
            mma.set(tcgen05.Field.SFB, b_factors[slab].iterator)
            cute.gemm(mma, sums, mma.make_fragment_A(a_tile)[slab], mma.make_fragment_B(b_tile)[slab], sums)
        with cute.arch.elect_one():
            tcgen05.commit(done)
    cute.arch.mbarrier_wait(done, 0)

    matrix = sums[(None, None), 0, 0]
    load = tcgen05.make_tmem_copy(cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition.x32), cutlass.Float32), matrix)
    own = load.get_slice(thread).partition_D(cute.make_tensor(out, cute.make_layout((M, N), stride=(N, 1))))
    registers = cute.make_rmem_tensor(own.shape, cutlass.Float32)
    cute.copy(load, load.get_slice(thread).partition_S(matrix), registers)
    cute.arch.fence_view_async_tmem_load()
    cute.autovec_copy(registers, own)
    cute.arch.barrier()
    if warp == 0:
        cute.arch.dealloc_tmem(base, 256)


@cute.jit
def launch(a: cute.Pointer, a_scales: cute.Pointer, b: cute.Pointer, b_scales: cute.Pointer, out: cute.Pointer) -> None:
    product(a, a_scales, b, b_scales, out).launch(grid=(1, 1, 1), block=(THREADS, 1, 1), smem=SHARED_BYTES)


def compile_to_ptx() -> str:
    pointers = [make_ptr(ty, 0, cutlass.AddressSpace.gmem, assumed_align=16) for ty in [cutlass.Uint8] * 4 + [cutlass.Float32]]
    with tempfile.TemporaryDirectory() as folder:
        cute.compile(launch, *pointers, options=f"--gpu-arch sm_110a --keep-ptx --dump-dir {folder}")
        ptx = next(Path(folder).glob("*.ptx")).read_text().rstrip("\0")
    # The kernel uses nothing beyond PTX 9.0, which is the newest that JetPack 7.0 and the simulator read.
    return re.sub(r"\.version \S+", ".version 9.0", ptx, count=1)


def random_matrix(random: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the packed codes, the scales' codes and the numbers. The scales lie in [1/2, 4), so all sums are exact."""
    codes = random.integers(0, 16, (rows, K), dtype=np.uint8)
    scales = random.integers(0x30, 0x48, (rows, K // BLOCK), dtype=np.uint8)
    factors = (1 + (scales & 7) / 8) * 2.0 ** ((scales >> 3).astype(int) - 7)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, E2M1[codes] * factors.repeat(BLOCK, axis=1)


def main(folder: Path) -> None:
    ptx = compile_to_ptx()
    random = np.random.default_rng(0)
    a, a_scales, a_numbers = random_matrix(random, M)
    b, b_scales, b_numbers = random_matrix(random, N)
    inputs = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales}
    description = {
        "compiler": f"CUTLASS DSL {cutlass.__version__}",
        "target": "sm_110a",
        "entry": re.findall(r"\.entry (\w+)", ptx)[0],
        "grid": [1, 1, 1],
        "block": [THREADS, 1, 1],
        "dynamic_shared_bytes": SHARED_BYTES,
        "params": [{"type": "pointer", "tensor": name} for name in [*inputs, "out"]],
        "output": {"tensor": "out", "dtype": "F32", "shape": [M, N], "expected": "expected", "atol": 0},
    }
    (folder / f"{NAME}.ptx").write_text(ptx)
    (folder / f"{NAME}.json").write_text(json.dumps(description, indent=1) + "\n")
    save_file({**inputs, "expected": (a_numbers @ b_numbers.T).astype(np.float32)}, folder / f"{NAME}.safetensors")


if __name__ == "__main__":
    os.environ["CUTE_DSL_ARCH"] = "sm_110a"
    main(Path(sys.argv[1]))
