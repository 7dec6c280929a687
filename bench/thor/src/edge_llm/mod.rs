//! TensorRT Edge-LLM under the same constants. NVIDIA has measured it on Thor, so this is the model's test.

mod launches;
mod mlperf;

use launches::{Engine, Pass, QWEN_27B, Recipe, SIZES};
pub use mlperf::{MEASURED_TURN, Record};

use crate::constants::Constants;
use crate::library::Precision;
use crate::residual::Residual;

/// The figures are from release 0.10.0's `performance-benchmarks.md`, for the sizes in their order.
const DECODED_TOKENS_A_SECOND: [f64; 5] = [14.7, 40.1, 67.9, 122.4, 229.6];
const PREFILL_MS: [f64; 5] = [448.7, 134.7, 96.1, 42.9, 32.7];
const SHORT_PREFILLS: [(u64, f64); 2] = [(296, 117.5), (62, 93.2)];
const INT4_PREFILL_MS: f64 = 2353.0;
const CHAIN_ROUND_MS: f64 = 80.6;
const CHAIN_ROUND_CONTEXT: u64 = 296;
const TOKENS: u64 = 2048;

/// That page gives the format of the layers alone. Edge-LLM's quantizer leaves the head and the KV cache in f16 unless it is
/// told otherwise. The page calls the MTP layer NVFP4, and reading an f16 head takes longer than its whole pass does.
const BENCHMARKED: Recipe =
    Recipe { layers: Precision::Nvfp4, head: Precision::F16, draft_head: Precision::Nvfp4, kv_bytes: 2 };

fn decoding(recipe: Recipe, constants: Constants) -> impl Iterator<Item = Residual> {
    SIZES.into_iter().zip(DECODED_TOKENS_A_SECOND).map(move |(shape, measured)| {
        let seconds =
            Engine { shape, recipe, constants }.pass(Pass { rows: 1, context: TOKENS, is_tree: false });
        Residual::new(
            format!("Decoding, {}, tokens a second", shape.name),
            measured,
            (seconds + constants.host_wait).recip(),
        )
    })
}

/// The round of a draft that follows its likeliest guesses for `depth` passes, and verifies `rows`.
fn round(engine: Engine, depth: u64, rows: u64, context: u64) -> f64 {
    let drafting = engine.draft(depth / 2 + 1, context) + (depth - 1) as f64 * engine.draft(1, context);
    let verifying = engine.pass(Pass { rows, context, is_tree: true });
    drafting + verifying + engine.moving_the_states() + engine.constants.host_wait
}

/// The rows that need no dataset.
pub fn held_out(constants: Constants) -> Vec<Residual> {
    let prefill = |shape, recipe, rows| {
        1e3 * Engine { shape, recipe, constants }.pass(Pass { rows, context: 0, is_tree: false })
    };
    let mut rows: Vec<Residual> = decoding(BENCHMARKED, constants).map(|row| row.within(0.05)).collect();
    for (shape, measured) in SIZES.into_iter().zip(PREFILL_MS) {
        let name = format!("Prefill of {TOKENS}, {}, ms", shape.name);
        rows.push(Residual::new(name, measured, prefill(shape, BENCHMARKED, TOKENS)).within(0.1));
    }
    for (tokens, measured) in SHORT_PREFILLS {
        rows.push(
            Residual::new(
                format!("Prefill of {tokens}, 27B, ms"),
                measured,
                prefill(QWEN_27B, BENCHMARKED, tokens),
            )
            .within(0.1),
        );
    }
    let int4 = Recipe { layers: Precision::Int4, ..BENCHMARKED };
    rows.push(
        Residual::new("Prefill of 2048, 27B in INT4, ms", INT4_PREFILL_MS, prefill(QWEN_27B, int4, TOKENS))
            .within(0.1),
    );
    let engine = Engine { shape: QWEN_27B, recipe: BENCHMARKED, constants };
    let chain = 1e3 * round(engine, 3, 4, CHAIN_ROUND_CONTEXT);
    rows.push(Residual::new("A round with an MTP chain of 3, 27B, ms", CHAIN_ROUND_MS, chain).within(0.05));
    rows
}

/// What decoding would come to if the benchmarked models had NVFP4 heads after all.
pub fn with_narrow_heads(constants: Constants) -> Vec<Residual> {
    decoding(Recipe { head: Precision::Nvfp4, ..BENCHMARKED }, constants).collect()
}
