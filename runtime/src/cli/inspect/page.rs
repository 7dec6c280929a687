//! The figures of `inspect --html`. The page has no scripts, and loads nothing.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use eitri_ir::artifact::{Artifact, Plan};
use eitri_ir::{DRAFT, Function, Module, Op, STEP, Signature, Type};
use minijinja::value::Serde;
use minijinja::{Environment, context};
use serde::Serialize;

use super::diagram::{Diagram, weight_names};
use super::report::Report;
use crate::cost::{Costed, Load};
use crate::messages::size;

/// Weights, state and activations.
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
    /// The largest first.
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
    let (module, kernels) = (artifact.text(manifest.ir).parse::<Module>()?, Costed::all(&manifest.kernels)?);
    module.verify()?;
    let plans = manifest.entries.iter().find(|entry| entry.name == STEP).map_or(&[][..], |step| &step.plans);
    let meter = Meter { module: &module, kernels: &kernels, report };
    let mut steps = vec![];
    if let Some((few, many)) = plans.first().zip(plans.last()) {
        steps.push(meter.traffic("Decoding one token".into(), few, 1, false));
        steps.push(meter.traffic(
            format!("Verifying a tree of {} tokens", few.max_rows),
            few,
            few.max_rows,
            true,
        ));
        steps.push(meter.traffic(format!("Prefilling {} tokens", many.max_rows), many, many.max_rows, false));
    }

    let mut jinja = Environment::new();
    jinja.add_filter("size", size);
    // The name turns escaping on.
    jinja.add_template("page.html", include_str!("page.html"))?;
    let figures = context! { report => Serde(report), steps => Serde(steps), layers => Serde(layers(&module, &kernels)) };
    Ok(jinja.get_template("page.html")?.render(figures)?)
}

/// The functions that call no other, the most used first.
fn layers(module: &Module, kernels: &[Costed]) -> Vec<Layer> {
    let mut uses: HashMap<&str, usize> = module.entries().map(|entry| (entry.name.as_str(), 1)).collect();
    let mut layers = vec![];
    // Callers come after their callees.
    for function in module.functions.iter().rev() {
        let own = uses[function.name.as_str()];
        callees(function).for_each(|callee| *uses.entry(callee).or_default() += own);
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
    kernels: &'a [Costed<'a>],
    report: &'a Report,
}

impl Meter<'_> {
    fn traffic(&self, title: String, plan: &Plan, rows: usize, is_tree: bool) -> Traffic {
        let load =
            Load { rows, picked: if is_tree { rows } else { 1 }, committed: self.report.context, is_tree };
        let launched = || plan.launches.iter().map(|launch| &self.kernels[launch.kernel]);
        let (mut total, mut by_op) = (Flow::default(), BTreeMap::<_, Flow>::new());
        for kernel in launched().filter(|kernel| kernel.is_main_stage()) {
            let (op, weights) = (kernel.signature.op.name().to_string(), self.weights_of(&kernel.signature));
            let own =
                by_op.entry((op.clone(), weights.clone())).or_insert(Flow { op, weights, ..Flow::default() });
            for flow in [own, &mut total] {
                (0..KINDS.len()).for_each(|kind| flow.kinds[kind] += kernel.bytes_of(load, KINDS[kind]));
                (flow.count, flow.bytes) = (flow.count + 1, flow.kinds.iter().sum());
            }
        }
        let mut ops: Vec<Flow> = by_op.into_values().collect();
        ops.sort_by_key(|flow| std::cmp::Reverse(flow.bytes));
        let time =
            |roofline| 1e3 * launched().map(|kernel| kernel.modelled_seconds(load, roofline)).sum::<f64>();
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
