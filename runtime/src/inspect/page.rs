//! The figures of `inspect --html`. The page has no scripts, and loads nothing.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use eitri_ir::artifact::{Artifact, Plan};
use eitri_ir::human_bytes;
use eitri_ir::{DRAFT, Function, Module, Op, STEP, Signature, Type};
use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::diagram::{Diagram, weight_names};
use super::report::Report;
use eitri_ir::cost::{KernelOp, StepSize, bytes_moved};

/// The bytes are divided into weights, state and activations.
const KINDS: [fn(&Type) -> bool; 3] = [
    |ty| matches!(ty, Type::Weight { .. }),
    Type::is_state,
    |ty| !ty.is_state() && !matches!(ty, Type::Weight { .. }),
];

#[derive(Serialize)]
struct Traffic {
    title: String,
    launches: usize,
    modelled_ms: Option<f64>,
    total: Flow,
    /// The op that moves the most bytes comes first.
    ops: Vec<Flow>,
}

#[derive(Default, Serialize)]
struct Flow {
    op: String,
    weights: String,
    count: usize,
    bytes: usize,
    kinds: [usize; KINDS.len()],
}

#[derive(Serialize)]
struct Layer {
    name: String,
    uses: usize,
    diagram: Diagram,
}

pub fn render(artifact: &Artifact, report: &Report) -> Result<String> {
    let manifest = &artifact.manifest;
    let module = artifact.text(manifest.ir).parse::<Module>()?;
    let kernels = KernelOp::all(&manifest.kernels)?;
    module.verify()?;
    let plans = manifest.entry(STEP).map_or(&[][..], |step| &step.plans);
    let meter = Meter { module: &module, kernels: &kernels, report };
    let mut steps = vec![];
    if let Some((few, many)) = plans.first().zip(plans.last()) {
        let context = report.context;
        let verifying = format!("Verifying a tree of {} tokens", few.max_rows);
        let prefilling = format!("Prefilling {} tokens", many.max_rows);
        steps.push(meter.traffic("Decoding one token".into(), few, StepSize::chain(1, context)));
        steps.push(meter.traffic(verifying, few, StepSize::tree(few.max_rows, context)));
        steps.push(meter.traffic(prefilling, many, StepSize::chain(many.max_rows, context)));
    }

    let mut jinja = Environment::new();
    jinja.add_filter("size", human_bytes);
    // The name's `.html` turns escaping on.
    jinja.add_template("page.html", include_str!("page.html"))?;
    let figures = context! { report => Serde(report), steps => Serde(steps), layers => Serde(layers(&module, &kernels)) };
    Ok(jinja.get_template("page.html")?.render(figures)?)
}

/// The functions that call no other, the most used first.
fn layers(module: &Module, kernels: &[KernelOp]) -> Vec<Layer> {
    let mut uses: HashMap<&str, usize> = module.entries().map(|entry| (entry.name.as_str(), 1)).collect();
    let mut layers = vec![];
    // Callers come after their callees.
    for function in module.functions.iter().rev() {
        let own = uses[function.name.as_str()];
        for callee in callees(function) {
            *uses.entry(callee).or_default() += own;
        }
        if callees(function).next().is_none() {
            layers.push(Layer {
                name: function.name.clone(),
                uses: own,
                diagram: Diagram::of(function, kernels),
            });
        }
    }
    layers.sort_by_key(|layer| layer.uses * layer.diagram.before.blocks.len());
    layers.reverse();
    layers
}

fn callees(function: &Function) -> impl Iterator<Item = &str> {
    function.nodes.iter().filter_map(|node| match &node.op {
        Op::Call { function, .. } => Some(function.as_str()),
        _ => None,
    })
}

struct Meter<'a> {
    module: &'a Module,
    kernels: &'a [KernelOp<'a>],
    report: &'a Report,
}

impl Meter<'_> {
    fn traffic(&self, title: String, plan: &Plan, step: StepSize) -> Traffic {
        let launched = || plan.launches.iter().map(|launch| &self.kernels[launch.kernel]);
        let mut total = Flow::default();
        let mut by_op = BTreeMap::<_, Flow>::new();
        for kernel in launched().filter(|kernel| kernel.is_main_stage()) {
            let op = kernel.signature.op.name().to_string();
            let weights = self.weights_of(&kernel.signature);
            let own =
                by_op.entry((op.clone(), weights.clone())).or_insert(Flow { op, weights, ..Flow::default() });
            for flow in [own, &mut total] {
                for (bytes, is_of_kind) in flow.kinds.iter_mut().zip(KINDS) {
                    *bytes += bytes_moved(&kernel.signature, step, is_of_kind);
                }
                flow.count += 1;
                flow.bytes = flow.kinds.iter().sum();
            }
        }
        let mut ops: Vec<Flow> = by_op.into_values().collect();
        ops.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
        let time =
            |roofline| 1e3 * launched().map(|kernel| kernel.modelled_seconds(step, roofline)).sum::<f64>();
        Traffic {
            title,
            launches: plan.launches.len(),
            modelled_ms: self.report.roofline.as_ref().map(time),
            total,
            ops,
        }
    }

    /// The names of the matrices that ops of this signature read.
    fn weights_of(&self, signature: &Signature) -> String {
        let mut names = vec![];
        for function in self.module.functions.iter().filter(|function| function.name != DRAFT) {
            for node in function.nodes.iter().filter(|node| Signature::of(function, node) == *signature) {
                names.extend(weight_names(function, &node.inputs));
            }
        }
        names.sort();
        names.dedup();
        names.join(", ")
    }
}
