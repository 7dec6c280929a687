//! Every op, as version 1 of IR text spells it, through the parser and each target's dispatch.

use std::collections::BTreeSet;

use eitri_ir::{Module, Op, Signature, gpu};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_tests::fixtures;

fn text() -> String {
    std::fs::read_to_string(fixtures::path("formats/v1-ops.ir")).unwrap()
}

fn signatures() -> Vec<Signature> {
    let module: Module = text().parse().unwrap();
    let mut all = vec![];
    for function in &module.functions {
        all.extend(function.nodes.iter().map(|node| Signature::of(function, node)));
    }
    all
}

#[test]
fn version_1_text_of_every_op_parses_and_prints_unchanged() {
    let module: Module = text().parse().unwrap();
    module.verify().unwrap();
    assert_eq!(module.to_string(), text());

    // The parser's refusal lists the ops that it knows, so a new op fails here until a file spells it.
    let refusal = text().replace("= silu", "= unknown").parse::<Module>().unwrap_err().to_string();
    let (_, listed) = refusal.split_once("expected one of").unwrap();
    let known: BTreeSet<&str> = listed.split('`').skip(1).step_by(2).collect();
    let spelt: BTreeSet<&str> = signatures().iter().map(|signature| signature.op.name()).collect();
    assert_eq!(spelt, known);
}

#[test]
fn an_op_is_fused_if_it_has_a_definition_and_is_bare_if_it_has_no_attributes() {
    for signature in signatures() {
        let Signature { op, inputs, .. } = &signature;
        assert_eq!(op.is_fused(), op.definition(inputs).is_some(), "{signature}");
        let has_attributes = serde_json::to_value(op).unwrap().as_object().unwrap().len() > 1;
        assert_eq!(Op::without_attributes(op.name()).is_none(), has_attributes, "{signature}");
    }
}

#[test]
fn every_target_lowers_each_op_or_calls_it_not_lowerable() {
    let targets = Isa::ALL.map(Target::Cpu).into_iter().chain(gpu::ALL.map(Target::Gpu));
    for target in targets {
        for signature in signatures() {
            let lowering = target.lower(&signature, target.buckets()[0]);
            if signature.op.is_leaf() || matches!(signature.op, Op::Call { .. }) {
                assert!(lowering.err().unwrap().to_string().contains("not lowerable"), "{signature}");
            } else {
                for stage in lowering.unwrap().stages {
                    assert!(!(stage.generate)().unwrap().bytes.is_empty(), "{signature}");
                }
            }
        }
    }
}
