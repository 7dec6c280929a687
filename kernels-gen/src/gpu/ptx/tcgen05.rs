//! Thor's asynchronous units: mbarriers, bulk copies, tensor memory and tcgen05.

use eitri_ir::Format;

use super::{access, global, run, shared, word};
use crate::emit::{Emitter, Float, Int, Ptr};

/// Waits for the whole block, and orders tensor-core work around the wait.
pub fn sync_block(k: Emitter<'_>) {
    run(k, "tcgen05.fence::before_thread_sync;\n\tbar.sync 0;\n\ttcgen05.fence::after_thread_sync;", &[]);
}

/// Makes earlier writes to shared memory visible to bulk copies and tensor cores.
pub fn fence_async(k: Emitter<'_>) {
    run(k, "fence.proxy.async;", &[]);
}

/// An mbarrier, whose phase ends after all its arrivals and expected bytes.
#[derive(Clone, Copy)]
pub struct Barrier<'k>(pub Ptr<'k>);

impl<'k> Barrier<'k> {
    pub const BYTES: usize = 8;

    pub fn init(self, arrivals: usize) {
        run(self.0.k, &format!("mbarrier.init.shared::cta.b64 [$0], {arrivals};"), &[shared(self.0)]);
    }

    /// Arrives after this thread's loads from tensor memory.
    pub fn arrive(self) {
        let text = "tcgen05.fence::before_thread_sync;\n\tmbarrier.arrive.shared::cta.b64 _, [$0];";
        run(self.0.k, text, &[shared(self.0)]);
    }

    pub fn arrive_expecting(self, bytes: Int<'k>) {
        run(
            self.0.k,
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;",
            &[shared(self.0), word(bytes)],
        );
    }

    /// Arrives once this thread's earlier tensor-core work is done.
    pub fn arrive_after_mma(self) {
        let text = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];";
        run(self.0.k, text, &[shared(self.0)]);
    }

    /// Starts a copy from global to shared memory whose bytes count towards this barrier. Data that
    /// `is_read_once` is evicted from the L2 cache first, which keeps the activations there.
    pub fn bulk_copy(self, to: Ptr<'k>, from: Ptr<'k>, bytes: Int<'k>, is_read_once: bool) {
        const COPY: &str = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes";
        let text = if is_read_once {
            format!(
                "{{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0; \
                {COPY}.L2::cache_hint [$0], [$1], $2, [$3], once; }}"
            )
        } else {
            format!("{COPY} [$0], [$1], $2, [$3];")
        };
        run(self.0.k, &text, &[shared(to), global(from), word(bytes), shared(self.0)]);
    }

    /// Waits for the end of phase number `phase`. Phase -1 has ended from the start.
    pub fn wait(self, phase: Int<'k>) {
        let text = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; \
            @!done bra again; }\n\ttcgen05.fence::after_thread_sync;";
        run(self.0.k, text, &[shared(self.0), word(phase & 1)]);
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

/// One instruction's product: 32 bytes of each of 128 rows of `a`, times 32 bytes of each of `n` rows of `b`.
pub struct Product<'k> {
    pub format: Format,
    pub a: MatrixDescriptor<'k>,
    pub b: MatrixDescriptor<'k>,
    pub n: Int<'k>,
    /// The block scales of `a` and of `b`, which only NVFP4 reads.
    pub scales: [Tmem<'k>; 2],
    pub accumulates: Int<'k>,
}

impl<'k> Tmem<'k> {
    /// A whole warp allocates; the address arrives at `mailbox` in shared memory.
    pub fn allocate(mailbox: Ptr<'k>, columns: usize) {
        let text = format!("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {columns};");
        run(mailbox.k, &text, &[shared(mailbox)]);
        run(mailbox.k, "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;", &[]);
    }

    pub fn received(mailbox: Ptr<'k>) -> Self {
        Self(mailbox.ints(32, 1))
    }

    pub fn free(self, columns: usize) {
        run(
            self.0.k,
            &format!("tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {columns};"),
            &[word(self.0)],
        );
    }

    pub fn column(self, offset: Int<'k>) -> Self {
        Self(self.0 + offset)
    }

    pub fn lane(self, offset: Int<'k>) -> Self {
        Self(self.0 + (offset << 16))
    }

    /// Copies a sheet of block scales to four columns, repeated in each quarter of the lanes.
    pub fn copy_scales(self, sheet: Ptr<'k>) {
        let source = MatrixDescriptor::new(sheet, 0);
        run(
            sheet.k,
            "tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1;",
            &[word(self.0), ("l", source.0.raw)],
        );
    }

    /// Stores or accumulates `a bᵀ` here, in f32.
    pub fn multiply(self, Product { format, a, b, n, scales, accumulates }: Product<'k>) {
        const F32_SUMS: usize = 1 << 4;
        /// Type 1 is E2M1 in one kind and bf16 in another, and type 0 is E4M3.
        const OPERANDS_OF_TYPE_1: usize = 1 << 7 | 1 << 10;
        const M_128: usize = 1 << 27;
        let (kind, types, scale_operands) = match format {
            Format::Nvfp4 => ("mxf4nvf4.block_scale.block16", OPERANDS_OF_TYPE_1, "[$5], [$6], "),
            Format::Fp8 => ("f8f6f4", F32_SUMS, ""),
            _ => ("f16", F32_SUMS | OPERANDS_OF_TYPE_1, ""),
        };
        let text = format!(
            "{{ .reg .pred adds; setp.ne.u32 adds, $4, 0; \
            tcgen05.mma.cta_group::1.kind::{kind} [$0], $1, $2, $3, {scale_operands}adds; }}"
        );
        let [sums, shape, adds, a_scales, b_scales] =
            [self.0, (n / 8) << 17 | (types | M_128), accumulates.zero_extend(32), scales[0].0, scales[1].0]
                .map(word);
        run(n.k, &text, &[sums, ("l", a.0.raw), ("l", b.0.raw), shape, adds, a_scales, b_scales]);
    }

    /// Each thread of a warp reads `count` columns of its own lane.
    pub fn load(self, count: usize) -> Vec<Float<'k>> {
        let registers: Vec<String> = (0..count).map(|index| format!("${index}")).collect();
        let text = format!(
            "tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {{{}}}, [${count}];\n\ttcgen05.wait::ld.sync.aligned;",
            registers.join(", ")
        );
        access(self.0.k, &text, count, &[word(self.0)]).into_iter().map(Int::as_floats).collect()
    }
}
