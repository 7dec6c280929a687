//! All that the model takes as given. **These are frozen:** only a new measurement of Thor may change them, and
//! never a result of the model. `docs/time-model.md` gives their sources.

/// What NVIDIA publishes of Jetson AGX Thor, at its highest power mode.
pub const CLOCK_HERTZ: f64 = 1575e6;
pub const SMS: usize = 20;
pub const SCHEDULERS: usize = 4;
pub const THREADS_PER_SM: usize = 1536;
pub const BLOCKS_PER_SM: usize = 24;
pub const REGISTERS_PER_SM: usize = 64 << 10;
pub const SHARED_BYTES_PER_SM: usize = 228 << 10;
pub const RESERVED_SHARED_BYTES: usize = 1 << 10;
pub const L1_AND_SHARED_BYTES: usize = 256 << 10;
pub const L2_BYTES: u64 = 32 << 20;
/// The operations a cycle of one SM's tcgen05 on 16-bit numbers. Halving their bits doubles it.
pub const TCGEN05_OPERATIONS_PER_CYCLE: f64 = 8192.0;

/// These are assumed, since nobody has measured them on Thor.
pub const TENSOR_MEMORY_BYTES_PER_CYCLE: f64 = 256.0;
/// Rendering, tokenizing and matching a turn's prompt, a little above what an x86-64 core takes.
pub const SERVER_SECONDS: f64 = 8e-3;
/// What one of the host's cores copies.
pub const HOST_BYTES_PER_SECOND: f64 = 12e9;

/// Cycles within an SM, as microbenchmarks of other recent GPUs give them.
pub mod latency {
    use crate::memory::Cycle;

    pub const OPERANDS: Cycle = 6;
    /// Conversions, transcendental functions, constants and special registers.
    pub const OTHER: Cycle = 24;
    /// Shared memory, the L1 cache, shuffles and mbarriers.
    pub const SHARED: Cycle = 30;
    pub const L2: Cycle = 260;
    pub const BARRIER: Cycle = 24;
    /// What a jump adds to its stall.
    pub const JUMP: Cycle = 6;
    /// From the end of a tcgen05 product to the arrival that says so.
    pub const TENSOR_CORE: Cycle = 100;
}

/// Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Constants {
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub memory_latency: f64,
    /// What one SM can take from the L2 cache, and give to it.
    pub l2_bytes_per_cycle: f64,
    /// The share of its nominal rate that tcgen05 keeps up.
    pub tcgen05_share: f64,
    /// The operations a second of a library's kernel on `mma.sync`. Our own kernels are replayed instead.
    pub library_mma_sync_rate: f64,
    /// From one kernel's end to the next one's start, in a graph.
    pub launch_gap: f64,
    /// How long the GPU idles when the host waits for it and then starts more work.
    pub host_wait: f64,
}

/// The first six are what `fit` gives. The gap lies midway between B200's and H100's, and the wait is assumed.
pub const FITTED: Constants = Constants {
    read_bytes_per_second: 264.4e9,
    write_bytes_per_second: 216.4e9,
    memory_latency: 1.24e-6,
    l2_bytes_per_cycle: 44.5,
    tcgen05_share: 0.567,
    library_mma_sync_rate: 50.5e12,
    launch_gap: 1.05e-6,
    host_wait: 130e-6,
};

/// These two take the ends of the measurements' spread, and halve or double what is assumed.
pub const FAST: Constants = Constants {
    read_bytes_per_second: 270e9,
    l2_bytes_per_cycle: 53.4,
    launch_gap: 0.8e-6,
    host_wait: 65e-6,
    ..FITTED
};
pub const SLOW: Constants = Constants {
    read_bytes_per_second: 230e9,
    l2_bytes_per_cycle: 38.3,
    tcgen05_share: 0.44,
    launch_gap: 1.3e-6,
    host_wait: 260e-6,
    ..FITTED
};

impl Constants {
    /// What passes between a kernel's end and the next one's first instruction: the gap, and one trip to memory
    /// for that kernel's code and parameters.
    pub fn between_launches(self) -> f64 {
        self.launch_gap + self.memory_latency
    }

    /// The time of a wait during which the GPU reads so many bytes. Later work starts once both have ended.
    pub fn waiting(self, bytes: usize) -> f64 {
        self.host_wait
            .max(self.between_launches() + self.memory_latency + bytes as f64 / self.read_bytes_per_second)
    }

    /// The time of a copy within memory that the host starts.
    pub fn copying(self, bytes: usize) -> f64 {
        self.between_launches()
            + bytes as f64 * (self.read_bytes_per_second.recip() + self.write_bytes_per_second.recip())
    }
}
