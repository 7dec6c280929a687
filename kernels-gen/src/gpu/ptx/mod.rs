//! Typed wrappers around PTX instructions. All inline PTX lives here, but for the approximate functions in `gpu_math`.

mod convert;
pub mod roles;
pub mod tcgen05;

pub use convert::*;

use eitri_ir::Format;
use eitri_ir::gpu::GpuSpec;

use crate::emit::{Emitter, Float, Int, Integer, Ptr, Raw, Value};

pub const WARP: usize = 32;
/// The widest access of one thread, and a row of the matrices that `ldmatrix` loads.
pub const VECTOR_BYTES: usize = 16;
pub const VECTOR_FLOATS: usize = VECTOR_BYTES / size_of::<f32>();
/// Tensor cores read shared memory in core matrices, which have a chunk of 16 bytes from each of eight rows.
pub const CORE_ROWS: usize = 8;
pub const CORE_BYTES: usize = CORE_ROWS * VECTOR_BYTES;
const SHARED_MEMORY: u16 = 3;

/// An input of inline assembly: its constraint and its value.
type Input<'k> = (&'static str, Raw<'k>);

/// Runs an instruction that has `outputs` 32-bit results, which take the first operand numbers.
fn assemble<'k>(
    k: Emitter<'k>,
    text: &str,
    outputs: usize,
    inputs: &[Input<'k>],
    clobber: Option<&str>,
) -> Vec<Int<'k>> {
    let constraints =
        std::iter::repeat_n("=r", outputs).chain(inputs.iter().map(|input| input.0)).chain(clobber);
    let args: Vec<Raw> = inputs.iter().map(|input| input.1).collect();
    k.assembly(text, &constraints.collect::<Vec<_>>().join(","), &args, outputs)
}

fn compute<'k>(k: Emitter<'k>, text: &str, outputs: usize, inputs: &[Input<'k>]) -> Vec<Int<'k>> {
    assemble(k, text, outputs, inputs, None)
}

/// Runs an instruction that LLVM must not move memory accesses across.
fn access<'k>(k: Emitter<'k>, text: &str, outputs: usize, inputs: &[Input<'k>]) -> Vec<Int<'k>> {
    assemble(k, text, outputs, inputs, Some("~{memory}"))
}

fn run<'k>(k: Emitter<'k>, text: &str, inputs: &[Input<'k>]) {
    access(k, text, 0, inputs);
}

fn word<K>(value: Value<'_, K>) -> Input<'_> {
    ("r", value.as_ints(32).raw)
}

fn shared(place: Ptr<'_>) -> Input<'_> {
    word(place.address().truncate(32))
}

fn global(place: Ptr<'_>) -> Input<'_> {
    ("l", place.address().raw)
}

pub fn special_register<'k>(k: Emitter<'k>, name: &str) -> Int<'k> {
    k.intrinsic::<Integer>(&format!("llvm.nvvm.read.ptx.sreg.{name}"), &[], &[])
}

pub fn shared_memory(k: Emitter<'_>) -> Ptr<'_> {
    k.external_memory("shared_memory", SHARED_MEMORY, 128)
}

pub fn sync_block(k: Emitter<'_>) {
    run(k, "bar.sync 0;", &[]);
}

/// The same for warps that come to it in different places of the code.
pub fn sync_roles(k: Emitter<'_>) {
    run(k, "barrier.sync 0;", &[]);
}

pub fn sync_warp(k: Emitter<'_>) {
    run(k, "bar.warp.sync -1;", &[]);
}

/// Combines a word over each aligned group of `lanes` lanes, all of which get the same bits. Other
/// groups of the warp need not take part.
pub fn across<'k>(
    lane: Int<'k>,
    lanes: usize,
    x: Float<'k>,
    combine: fn(Float<'k>, Float<'k>) -> Float<'k>,
) -> Float<'k> {
    let members = lane.k.index(u32::MAX as usize >> (WARP - lanes)) << (lane & (WARP - lanes));
    (0..lanes.ilog2()).fold(x, |x, bit| combine(x, exchange(x.as_ints(32), 1 << bit, members).as_floats()))
}

/// Combines a float over the four lanes that share a row of an `mma`. The warp must not have diverged.
pub fn across_quad<'k>(x: Float<'k>, combine: fn(Float<'k>, Float<'k>) -> Float<'k>) -> Float<'k> {
    [1, 2]
        .into_iter()
        .fold(x, |x, distance| combine(x, exchange(x.as_ints(32), distance, x.k.int(32, -1)).as_floats()))
}

/// Lane t of a quad gets number t of each of its four lanes. The warp must not have diverged.
pub fn transpose_in_quad<'k>(lane: Int<'k>, mut numbers: [Float<'k>; 4]) -> [Float<'k>; 4] {
    for (low, high) in [(0, 1), (2, 3), (0, 2), (1, 3)] {
        let distance = high - low;
        let is_high = (lane & distance).ne(0);
        let sent = is_high.select(numbers[low], numbers[high]);
        let received = exchange(sent.as_ints(32), distance, lane.k.int(32, -1)).as_floats();
        numbers[low] = is_high.select(received, numbers[low]);
        numbers[high] = is_high.select(numbers[high], received);
    }
    numbers
}

/// The word of the lane whose number differs from ours in the bits of `distance`.
pub fn exchange<'k>(x: Int<'k>, distance: usize, members: Int<'k>) -> Int<'k> {
    compute(x.k, &format!("shfl.sync.bfly.b32 $0, $1, {distance}, 31, $2;"), 1, &[word(x), word(members)])[0]
}

/// Returns the word of lane `source`. The warp must not have diverged.
pub fn of_lane<'k>(x: Int<'k>, source: Int<'k>) -> Int<'k> {
    compute(x.k, "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", 1, &[word(x), word(source)])[0]
}

/// Whether the condition holds in any lane. The warp must not have diverged.
pub fn in_any_lane(condition: Int<'_>) -> Int<'_> {
    let text = "{ .reg .pred holds; setp.ne.u32 holds, $1, 0; vote.sync.ballot.b32 $0, holds, -1; }";
    compute(condition.k, text, 1, &[word(condition.zero_extend(32))])[0].ne(0)
}

/// Adds one to a word of shared memory, atomically, and returns what it held before.
pub fn count_up(counter: Ptr<'_>) -> Int<'_> {
    access(counter.k, "atom.shared.add.u32 $0, [$1], 1;", 1, &[shared(counter)])[0]
}

/// Has a number computed by this point. LLVM would put that off until its use, and keep all its inputs alive.
pub fn settled(x: Float<'_>) -> Float<'_> {
    compute(x.k, "mov.b32 $0, $1;", 1, &[word(x)])[0].as_floats()
}

/// The greater of two numbers in one instruction, where [`Float::max`] takes two. It passes over NaN.
pub fn max<'k>(a: Float<'k>, b: Float<'k>) -> Float<'k> {
    compute(a.k, "max.f32 $0, $1, $2;", 1, &[word(a), word(b)])[0].as_floats()
}

/// Cuts a vector of words into those that one access moves.
pub fn chunks_of(words: Int<'_>) -> impl Iterator<Item = Int<'_>> {
    (0..words.lanes()).step_by(VECTOR_FLOATS).map(move |first| words.shuffle(first..first + VECTOR_FLOATS))
}

/// Declares the cache policy `once`, under which the L2 cache lets a line go before all others.
const ONCE: &str = ".reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;";

/// Loads a vector of global memory that will not be needed again soon. That leaves room for prefetches.
pub fn load_once<'k>(gpu: &GpuSpec, from: Ptr<'k>) -> Float<'k> {
    if !gpu.prefetches() {
        return from.floats(VECTOR_FLOATS);
    }
    let text = format!("{{ {ONCE} ld.global.L2::cache_hint.v4.b32 {{$0, $1, $2, $3}}, [$4], once; }}");
    Int::of_lanes(access(from.k, &text, VECTOR_FLOATS, &[global(from)])).as_floats()
}

/// Stores such a vector.
pub fn store_once<'k>(gpu: &GpuSpec, to: Ptr<'k>, vector: Float<'k>) {
    if !gpu.prefetches() {
        return to.store(vector);
    }
    let text = format!("{{ {ONCE} st.global.L2::cache_hint.v4.b32 [$4], {{$0, $1, $2, $3}}, once; }}");
    run(to.k, &text, &vector.each_lane().map(word).chain([global(to)]).collect::<Vec<_>>());
}

/// Starts to copy 16 bytes to shared memory, or to write zeros there unless `is_valid`.
pub fn copy_async<'k>(to: Ptr<'k>, from: Ptr<'k>, is_valid: Option<Int<'k>>) {
    let all = to.k.index(VECTOR_BYTES);
    let bytes = is_valid.map_or(all, |is_valid| is_valid.select(all, 0));
    run(to.k, "cp.async.cg.shared.global [$0], [$1], 16, $2;", &[shared(to), global(from), word(bytes)]);
}

pub fn commit_copies(k: Emitter<'_>) {
    run(k, "cp.async.commit_group;", &[]);
}

/// Waits until at most `pending` of this thread's groups of copies are not done.
pub fn wait_for_copies(k: Emitter<'_>, pending: usize) {
    run(k, &format!("cp.async.wait_group {pending};"), &[]);
}

/// Loads four 8 x 8 matrices of 16-bit numbers, whose rows the lanes name in turn. Lane `4g + t`
/// gets numbers 2t and 2t + 1 of row g of each, or of column g if `transposes`.
///
/// `offset` is added in the instruction, so that unrolled loads share one register.
pub fn load_matrices(row: Ptr<'_>, offset: usize, transposes: bool) -> [Int<'_>; 4] {
    let modifier = if transposes { ".trans" } else { "" };
    let text =
        format!("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$0, $1, $2, $3}}, [$4+{offset}];");
    let words = access(row.k, &text, 4, &[shared(row)]);
    std::array::from_fn(|index| words[index])
}

/// A lane's share of a 16 x 8 tile: columns 2t and 2t + 1 of row g, then of row g + 8.
pub type Tile<'k> = [Float<'k>; 4];

/// `sums + a bᵀ`, for 16 rows of `a` and 8 of `b`, each of 16 numbers of type `ty`.
///
/// A word holds inputs 2t and 2t + 1, or 2t + 8 and 2t + 9. `a` has the former for rows g and
/// g + 8 and then the latter; `b` has both for row g.
pub fn mma<'k>(ty: Half, a: [Int<'k>; 4], b: [Int<'k>; 2], sums: Tile<'k>) -> Tile<'k> {
    let ty = ty.name();
    let inputs: Vec<Input> = a.into_iter().chain(b).map(word).chain(sums.map(word)).collect();
    multiply(&format!("m16n8k16.row.col.f32.{ty}.{ty}.f32"), "", a[0].k, &inputs)
}

/// The same for 8 numbers of f32, of which tensor cores read as many bits as f16 has. `a` has input t for rows g
/// and g + 8, and then input t + 4 for both; `b` has both for row g.
pub fn mma_tf32<'k>(a: [Float<'k>; 4], b: [Float<'k>; 2], sums: Tile<'k>) -> Tile<'k> {
    let inputs: Vec<Input> = a.into_iter().chain(b).chain(sums).map(word).collect();
    multiply("m16n8k8.row.col.f32.tf32.tf32.f32", "", a[0].k, &inputs)
}

/// A lane's share of an operand that is multiplied as it is stored, with the block scales of a row if it has any.
#[derive(Clone, Copy)]
pub struct Scaled<'k, const WORDS: usize> {
    pub words: [Int<'k>; WORDS],
    pub scales: Option<Int<'k>>,
}

/// The same as [`mma`] for 32 bytes of each row in any format. NVFP4 and FP8 need sm_120.
///
/// Lanes `4g` and `4g + 1` give the scales of rows g and g + 8 of `a`, and lane `4g` those of row g of `b`.
/// FP8 gets scales of one, because GeForce cards run the form without scales at half the rate.
pub fn mma_stored<'k>(format: Format, a: Scaled<'k, 4>, b: Scaled<'k, 2>, sums: Tile<'k>) -> Tile<'k> {
    const UE8M0_ONE: usize = 127;
    let k = a.words[0].k;
    let form = match format {
        Format::Nvfp4 => "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3",
        Format::Fp8 => "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
        _ => return mma(Half::Bf16, a.words, b.words, sums),
    };
    let scales = [a.scales, b.scales].map(|scales| word(scales.unwrap_or(k.index(UE8M0_ONE))));
    let words = a.words.into_iter().chain(b.words).map(word);
    let inputs: Vec<Input> = words.chain(sums.map(word)).chain(scales).collect();
    multiply(form, ", $14, {0, 0}, $15, {0, 0}", k, &inputs)
}

fn multiply<'k>(form: &str, scales: &str, k: Emitter<'k>, inputs: &[Input<'k>]) -> Tile<'k> {
    let operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}";
    let words = compute(k, &format!("mma.sync.aligned.{form} {operands}{scales};"), 4, inputs);
    std::array::from_fn(|index| words[index].as_floats())
}

/// Two neighbouring tiles as the `a` of a further product.
pub fn as_operand<'k>(tiles: &[Tile<'k>]) -> [Int<'k>; 4] {
    std::array::from_fn(|index| {
        let pair = &tiles[index / 2][index % 2 * 2..];
        Half::F16.pack(pair[0], pair[1])
    })
}
