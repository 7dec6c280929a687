//! What a device says of itself.

use cudarc::driver::sys::CUdevice_attribute_enum::*;

use crate::arch::*;

/// The number of attributes in CUDA 13.0. Those not listed below are features that the simulator lacks, and read 0.
const COUNT: u32 = CU_DEVICE_ATTRIBUTE_MAX as u32;

pub fn device_attribute(arch: Arch, attribute: u32) -> Option<i32> {
    let known = [
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, arch.sm as usize / 10),
        (CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, arch.sm as usize % 10),
        (CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, arch.sm_count),
        (CU_DEVICE_ATTRIBUTE_WARP_SIZE, WARP),
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, MAX_BLOCK_THREADS),
        (CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, arch.threads_per_sm),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, arch.blocks_per_sm),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, MAX_BLOCK[0] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, MAX_BLOCK[1] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, MAX_BLOCK[2] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, MAX_GRID[0] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, MAX_GRID[1] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, MAX_GRID[2] as usize),
        (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, REGISTERS_PER_SM),
        (CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, REGISTERS_PER_SM),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, DEFAULT_SHARED_BYTES),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, arch.shared_bytes_per_block()),
        (CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, arch.shared_bytes_per_sm),
        (CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, RESERVED_SHARED_BYTES),
        (CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 64 << 10),
        (CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, arch.l2_bytes),
        (CU_DEVICE_ATTRIBUTE_CLOCK_RATE, arch.clock_mhz * 1000),
        (CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, arch.memory_clock_mhz * 1000),
        (CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, arch.memory_bus_bits),
        (CU_DEVICE_ATTRIBUTE_INTEGRATED, arch.is_integrated.into()),
        (CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED, (arch.sm >= 90).into()),
        (CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1),
        (CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, 1),
        (CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1),
        (CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS, 1),
    ];
    let value =
        known.into_iter().find(|&(name, _)| name as u32 == attribute).map_or(0, |(_, value)| value as i32);
    (1..COUNT).contains(&attribute).then_some(value)
}
