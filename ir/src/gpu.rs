//! The GPU targets. All that differs between them is in this table, so no code compares their names.

use crate::artifact::{DeviceNeeds, GpuNeeds, Roofline};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct GpuSpec {
    /// The value of `--target`.
    pub target: &'static str,
    /// The `.target` of its PTX.
    pub architecture: &'static str,
    /// Ten times the oldest PTX version that has what the kernels use, so that the most drivers read it.
    pub ptx_version: u32,
    /// The GPUs that get cubins. Drivers compile the PTX for any other.
    pub cubin_architectures: &'static [&'static str],
    pub needs: GpuNeeds,
    /// The CPU architectures that such GPUs are found beside.
    pub hosts: &'static [&'static str],
    /// The most shared memory that a block may have on every GPU of the target.
    pub shared_bytes: usize,
    /// Where the division of work decides a result's bits, it cannot follow the device. It assumes this many
    /// SMs.
    pub nominal_sm_count: usize,
    /// Whether small kernels bring later weights into the L2 cache. That needs bulk prefetches and 32 MiB.
    pub prefetches: bool,
    pub matmul: MatmulKind,
    /// Whether `cvt` converts to and from E4M3 and E2M1.
    pub has_narrow_conversions: bool,
    pub rates: Rates,
}

/// The instructions that a target's matmuls are built on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatmulKind {
    /// Tensor cores multiply NVFP4 and FP8 as they are stored.
    Tcgen05,
    /// Weights are decoded in registers, and tensor cores multiply 16-bit numbers.
    MmaSync,
}

/// The speeds of the device that stands for a target. `docs/performance.md` gives their sources.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Rates {
    pub device: &'static str,
    pub gigabytes_per_second: u32,
    pub launch_microseconds: u32,
    pub mma_sync_teraflops: u32,
}

pub const THOR: &GpuSpec = &GpuSpec {
    target: "thor",
    architecture: "sm_110a",
    ptx_version: 90,
    cubin_architectures: &["sm_110a"],
    // CUDA 13.0 is the first that reads this PTX.
    needs: GpuNeeds { min_sm: 110, max_sm: Some(110), min_driver: 13_000 },
    hosts: &["aarch64"],
    shared_bytes: 227 << 10,
    nominal_sm_count: 20,
    prefetches: true,
    matmul: MatmulKind::Tcgen05,
    has_narrow_conversions: true,
    rates: Rates {
        device: "Jetson AGX Thor",
        gigabytes_per_second: 260,
        launch_microseconds: 3,
        mma_sync_teraflops: 65,
    },
};

/// The target that runs on every GPU that Eitri supports.
pub const SM80: &GpuSpec = &GpuSpec {
    target: "sm80",
    architecture: "sm_80",
    ptx_version: 71,
    // These are Orin, Hopper and Spark.
    cubin_architectures: &["sm_87", "sm_90", "sm_121"],
    // CUDA 11.4 is the first that has the runner's graph calls.
    needs: GpuNeeds { min_sm: 80, max_sm: None, min_driver: 11_040 },
    hosts: &["x86_64", "aarch64"],
    shared_bytes: 99 << 10,
    nominal_sm_count: 48,
    prefetches: false,
    matmul: MatmulKind::MmaSync,
    has_narrow_conversions: false,
    rates: Rates {
        device: "Jetson AGX Orin",
        gigabytes_per_second: 153,
        launch_microseconds: 3,
        mma_sync_teraflops: 32,
    },
};

pub const ALL: [&GpuSpec; 2] = [THOR, SM80];

impl GpuSpec {
    pub fn named(target: &str) -> Option<&'static Self> {
        ALL.into_iter().find(|gpu| gpu.target == target)
    }

    pub fn device_needs(&self) -> DeviceNeeds {
        DeviceNeeds {
            target: self.target.into(),
            architecture: self.architecture.into(),
            features: vec![],
            gpu: Some(self.needs),
        }
    }

    pub fn roofline(&self) -> Roofline {
        let Rates { device, gigabytes_per_second, launch_microseconds, .. } = self.rates;
        Roofline { device: device.into(), gigabytes_per_second, launch_microseconds }
    }
}
