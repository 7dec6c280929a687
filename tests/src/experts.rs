//! What must hold for a mixture of experts on every target.

use std::path::Path;

use eitri_ir::artifact::{Artifact, ModelInfo};
use eitri_ir::experts::Choices;
use eitri_ir::interp::Rows;
use eitri_ir::step::Step;
use eitri_ir::{Builder, Module, Op, STEP, Value};
use eitri_kernels_gen::Target;
use tempfile::{NamedTempFile, TempPath};

use crate::compare::assert_within;
use crate::fixtures::{self, Case};
use crate::regions::{input, region};
use crate::runners::{CHUNK, Compiled, LOGITS, Runner};

/// A model's own results come before the routes.
const FIRST_ROUTES: usize = 3;
/// The fixtures of the `moe` goldens, with their variants.
pub const FIXTURES: [(&str, &str); 2] = [("tiny-moe", "bf16"), ("tiny-moe-nvfp4", "nvfp4")];

/// The model's step, changed to return each layer's routes too.
pub fn showing_routes(module: &Module) -> Module {
    let mut step = module.inline(module.function(STEP).unwrap());
    let routers = step.nodes.iter().filter(|node| matches!(node.op, Op::Route { .. }));
    let routes: Vec<Value> = routers.map(|node| node.results[0]).collect();
    step.results.splice(FIRST_ROUTES..FIRST_ROUTES, routes);
    Module { functions: vec![step] }
}

/// The model's step, changed to take an input for each router, which is added to its logits.
pub fn steered(module: &Module) -> Module {
    let mut step = module.inline(module.function(STEP).unwrap());
    for mut node in std::mem::take(&mut step.nodes) {
        if let Op::Route { .. } = node.op {
            let ty = step.ty(node.inputs[0]).clone();
            let steering = step.add_param(ty.clone());
            node.inputs = step.push(Op::Add, vec![node.inputs[0], steering], vec![ty]);
        }
        step.nodes.push(node);
    }
    Module { functions: vec![step] }
}

/// Compiles an artifact's graph again, after one of those changes.
pub fn compile_changed(
    artifact: &Path,
    fixture: &str,
    target: Target,
    change: fn(&Module) -> Module,
) -> TempPath {
    let artifact = Artifact::open(artifact).unwrap();
    let module = change(&artifact.text(artifact.manifest.ir).parse().unwrap());
    let (_, checkpoint) = fixtures::definition(&fixtures::path(fixture));
    let model = ModelInfo { vocabulary: artifact.manifest.model.vocabulary, ..ModelInfo::default() };
    let path = NamedTempFile::new().unwrap().into_temp_path();
    eitri::compile_module(&module, Some(&checkpoint), model, target, &path).unwrap();
    path
}

/// Holds a [`steered`] model to the experts that transformers chose, so that no near tie can move its logits.
pub fn matches_with_the_golden_choices(case: &Case, runner: &mut Compiled, tolerance: f32) {
    const BARRED: f32 = -1e4;
    let golden = case.golden();
    let tokens = case.sequence();
    let chosen: Vec<u8> = golden.flat(&format!("{}.router.experts.{}", case.name, case.variant));
    let ports = runner.program.plan().inputs.clone();
    let bar_the_others = |chosen: &[u8]| {
        (0..ports[0].words as u8).map(|expert| if chosen.contains(&expert) { 0.0 } else { BARRED }).collect()
    };
    let rows: Rows = chosen.chunks(chosen.len() / ports.len() / tokens.len()).map(bar_the_others).collect();

    let mut step = Step::chain(0, &tokens, false);
    for &position in &case.logit_positions {
        step.rows[position].wants_logits = true;
    }
    let steering: Vec<Rows> = rows.chunks(tokens.len()).map(<[_]>::to_vec).collect();
    let name = format!("{}.logits.{}", case.name, case.variant);
    assert_within(
        &runner.step(&step, &steering)[LOGITS],
        &golden.rows(&name),
        tolerance,
        &format!("steered {name}"),
    );
}

/// A row may choose another set of experts than transformers did only where the last of those led by less than
/// `margin`. It returns the share of the rows that did.
pub fn chooses_as_the_goldens<R: Runner>(cases: &[Case], fresh: impl Fn() -> R, margin: f32) -> f32 {
    let mut rows = 0;
    let mut swapped = 0;
    for case in cases {
        let golden = case.golden();
        let margins: Vec<f32> = golden.flat(&format!("{}.router.margins.{}", case.name, case.variant));
        let experts: Vec<u8> = golden.flat(&format!("{}.router.experts.{}", case.name, case.variant));
        let actual = routes_of(&mut fresh(), &case.sequence()).concat();
        assert_eq!(actual.len(), margins.len());
        let expected = experts.chunks(experts.len() / margins.len());
        for (index, (words, expected)) in actual.iter().zip(expected).enumerate() {
            let ours = Choices::from_words(words).experts;
            let is_same = expected.iter().all(|&expert| ours.contains(&expert.into()));
            let lead = margins[index];
            assert!(
                is_same || lead < margin,
                "{}, row {index}: {ours:?}, not {expected:?} by {lead}",
                case.name
            );
            swapped += usize::from(!is_same);
        }
        rows += margins.len();
    }
    println!("{swapped} of {rows} rows chose other experts");
    swapped as f32 / rows as f32
}

/// Each layer's routes. The reply is decoded row by row, so that every plan has its turn.
fn routes_of(runner: &mut dyn Runner, tokens: &[u32]) -> Vec<Rows> {
    let (prompt, reply) = tokens.split_at(tokens.len() - 4);
    let mut layers = Vec::<Rows>::new();
    let mut done = 0;
    for chunk in prompt.chunks(CHUNK).chain(reply.chunks(1)) {
        let routes = runner.step(&Step::chain(done, chunk, false), &[]).split_off(FIRST_ROUTES);
        layers.resize(routes.len(), vec![]);
        for (all, rows) in layers.iter_mut().zip(routes) {
            all.extend(rows);
        }
        done += chunk.len();
    }
    layers
}

/// A sparse block whose router's logits are an input, so that no rounding can change a choice.
pub fn block(b: &mut Builder, [experts, chosen]: [usize; 2], [hidden, width]: [usize; 2]) -> Value {
    let [x, shared, residual] = [hidden; 3].map(|width| input(b, width));
    let [logits, gate] = [experts, 1].map(|width| input(b, width));
    let routes = b.op(Op::Route { chosen }, &[logits]);
    let [inner_gate, up] = ["gate.*", "up.*"].map(|name| b.expert_linear(name, x, routes, [width, hidden]));
    let inner_gate = b.silu(inner_gate);
    let inner = b.mul(inner_gate, up);
    let results = b.expert_linear("down.*", inner, routes, [hidden, width]);
    let routed = b.op(Op::Combine, &[results, routes]);
    let gate = b.sigmoid(gate);
    let shared = b.op(Op::MulRows, &[shared, gate]);
    let sum = b.add(routed, shared);
    b.add(residual, sum)
}

pub fn a_router_breaks_ties_by_number_and_survives_nan(target: Target) {
    const EXPERTS: u32 = 70;
    let module = region(|b| {
        let logits = input(b, EXPERTS as usize);
        vec![b.op(Op::Route { chosen: 5 }, &[logits])]
    });
    let tied =
        (0..EXPERTS).map(|expert| if [69, 3, 35].contains(&expert) { 2f32.ln() } else { 0.0 }).collect();
    let broken = [f32::NAN, -f32::NAN, f32::from_bits(u32::MAX), f32::NEG_INFINITY];
    let logits: Rows = [tied].into_iter().chain(broken.map(|logit| vec![logit; EXPERTS as usize])).collect();
    let routes =
        Compiled::of_module(&module, target).step(&Step::chain(0, &[0; 5], false), &[logits]).remove(0);

    let Choices { experts, weights } = Choices::from_words(&routes[0]);
    assert_eq!(experts, [3, 35, 69, 0, 1]);
    assert!(
        weights.iter().zip([0.25, 0.25, 0.25, 0.125, 0.125]).all(|(a, b)| (a - b).abs() < 1e-6),
        "{weights:?}"
    );
    for row in &routes[1..] {
        assert_eq!(Choices::from_words(row).experts, [0, 1, 2, 3, 4]);
    }
}
