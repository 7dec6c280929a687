//! Typed wrappers around PTX instructions. All inline PTX lives here.

use crate::emit::{Emitter, Float, Int, Integer, Operand, Ptr, Raw};

pub const WARP: usize = 32;
const SHARED_MEMORY: u16 = 3;

/// Runs an instruction that LLVM must not move across memory accesses.
fn run<'k>(k: Emitter<'k>, text: &str, operands: &[(&str, Raw<'k>)]) {
    let constraints: Vec<&str> =
        operands.iter().map(|(constraint, _)| *constraint).chain(["~{memory}"]).collect();
    let args: Vec<Raw> = operands.iter().map(|(_, value)| *value).collect();
    k.assembly(text, &constraints.join(","), &args, 0);
}

fn word(value: Int<'_>) -> (&'static str, Raw<'_>) {
    ("r", value.truncate(32).raw)
}

fn shared(place: Ptr<'_>) -> (&'static str, Raw<'_>) {
    word(place.address())
}

fn special_register<'k>(k: Emitter<'k>, name: &str) -> Int<'k> {
    k.intrinsic::<Integer>(&format!("llvm.nvvm.read.ptx.sreg.{name}"), &[], &[]).zero_extend(64)
}

pub fn thread_index(k: Emitter<'_>) -> Int<'_> {
    special_register(k, "tid.x")
}

pub fn block_index(k: Emitter<'_>) -> [Int<'_>; 2] {
    ["ctaid.x", "ctaid.y"].map(|name| special_register(k, name))
}

pub fn shared_memory(k: Emitter<'_>) -> Ptr<'_> {
    k.external_memory("shared_memory", SHARED_MEMORY, 128)
}

/// Waits for the whole block, and orders tensor-core work around the wait.
pub fn sync_block(k: Emitter<'_>) {
    run(k, "tcgen05.fence::before_thread_sync;\n\tbar.sync 0;\n\ttcgen05.fence::after_thread_sync;", &[]);
}

/// Makes earlier writes to shared memory visible to bulk copies and tensor cores.
pub fn fence_async(k: Emitter<'_>) {
    run(k, "fence.proxy.async;", &[]);
}

/// Rounds eight floats to E2M1, the first in the lowest nibble.
pub fn pack_e2m1(eight: Float<'_>) -> Int<'_> {
    let convert =
        |pair: usize| format!("cvt.rn.satfinite.e2m1x2.f32 b{pair}, ${}, ${}; ", 2 * pair + 2, 2 * pair + 1);
    let text =
        format!("{{ .reg .b8 b<4>; {}mov.b32 $0, {{b0, b1, b2, b3}}; }}", [0, 1, 2, 3].map(convert).concat());
    let args: Vec<Raw> = (0..8).map(|lane| eight.lane(lane).raw).collect();
    eight.k.assembly(&text, &format!("=r{}", ",f".repeat(8)), &args, 1)[0]
}

/// An mbarrier whose phase ends after one arrival and all expected bytes.
#[derive(Clone, Copy)]
pub struct Barrier<'k>(pub Ptr<'k>);

impl<'k> Barrier<'k> {
    pub const BYTES: usize = 8;

    pub fn init(self) {
        run(self.0.k, "mbarrier.init.shared::cta.b64 [$0], 1;", &[shared(self.0)]);
    }

    pub fn arrive_expecting(self, bytes: usize) {
        run(
            self.0.k,
            &format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
            &[shared(self.0)],
        );
    }

    /// Starts a copy from global to shared memory whose bytes count towards this barrier.
    pub fn bulk_copy(self, to: Ptr<'k>, from: Ptr<'k>, bytes: usize) {
        let text = format!(
            "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [$0], [$1], {bytes}, [$2];"
        );
        run(self.0.k, &text, &[shared(to), ("l", from.address().raw), shared(self.0)]);
    }

    /// Arrives once this thread's earlier tensor-core work is done.
    pub fn arrive_after_mma(self) {
        let text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];";
        run(self.0.k, text, &[shared(self.0)]);
    }

    /// Waits for the end of phase number `phase`.
    pub fn wait(self, phase: impl Operand<'k, Integer>) {
        let text = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; \
                    @!done bra again; }\n\ttcgen05.fence::after_thread_sync;";
        run(self.0.k, text, &[shared(self.0), word(phase.like(self.0.k.index(0)) & 1)]);
    }
}

/// Describes unswizzled, K-major rows in shared memory: 16 bytes a row, in groups of eight rows.
#[derive(Clone, Copy)]
pub struct MatrixDescriptor<'k>(Int<'k>);

impl<'k> MatrixDescriptor<'k> {
    /// A row's second 16 bytes lie `half_stride` after its first.
    pub fn new(start: Ptr<'k>, half_stride: usize) -> Self {
        const GROUP_STRIDE: usize = 8 * 16;
        const VERSION: usize = 1 << 46;
        Self((start.address() & 0x3ffff) >> 4 | (half_stride >> 4 << 16 | GROUP_STRIDE >> 4 << 32 | VERSION))
    }
}

/// An address in tensor memory.
#[derive(Clone, Copy)]
pub struct Tmem<'k>(Int<'k>);

impl<'k> Tmem<'k> {
    /// A whole warp allocates; the address arrives at `mailbox` in shared memory.
    pub fn allocate(mailbox: Ptr<'k>, columns: usize) {
        let text = format!("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {columns};");
        run(mailbox.k, &text, &[shared(mailbox)]);
        run(mailbox.k, "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", &[]);
    }

    pub fn received(mailbox: Ptr<'k>) -> Self {
        Self(mailbox.ints(32, 1).zero_extend(64))
    }

    pub fn free(self, columns: usize) {
        run(
            self.0.k,
            &format!("tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {columns};"),
            &[word(self.0)],
        );
    }

    pub fn column(self, offset: impl Operand<'k, Integer>) -> Self {
        Self(self.0 + offset)
    }

    pub fn lane(self, offset: Int<'k>) -> Self {
        Self(self.0 + (offset << 16))
    }

    /// Copies 128 rows of four block scales here, repeated in each quarter of the lanes.
    pub fn copy_scales(self, chunk: Ptr<'k>) {
        let source = MatrixDescriptor::new(chunk, 0);
        run(
            chunk.k,
            "tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1;",
            &[word(self.0), ("l", source.0.raw)],
        );
    }

    /// `self (+)= a bᵀ` over 64 NVFP4 inputs, for 128 rows of `a` and `n` of `b`.
    pub fn mma_nvfp4(
        self,
        [a, b]: [MatrixDescriptor<'k>; 2],
        scales: [Self; 2],
        n: usize,
        accumulates: Int<'k>,
    ) {
        const E2M1_OPERANDS: usize = 1 << 7 | 1 << 10;
        const M_128: usize = 1 << 27;
        let shape = self.0.k.index(E2M1_OPERANDS | (n / 8) << 17 | M_128);
        let text = "{ .reg .pred adds; setp.ne.u32 adds, $6, 0; \
                    tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [$0], $1, $2, $3, [$4], [$5], adds; }";
        let [d, shape, a_scales, b_scales, adds] =
            [self.0, shape, scales[0].0, scales[1].0, accumulates.zero_extend(64)].map(word);
        run(self.0.k, text, &[d, ("l", a.0.raw), ("l", b.0.raw), shape, a_scales, b_scales, adds]);
    }

    /// Each thread of a warp reads `count` columns of its own lane.
    pub fn load(self, count: usize) -> Vec<Float<'k>> {
        let registers: Vec<String> = (0..count).map(|index| format!("${index}")).collect();
        let text = format!(
            "tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {{{}}}, [${count}];\n\ttcgen05.wait::ld.sync.aligned;",
            registers.join(", ")
        );
        let words = self.0.k.assembly(&text, &format!("{}r", "=r,".repeat(count)), &[word(self.0).1], count);
        words.into_iter().map(Int::as_floats).collect()
    }
}
