//! Every op, as the version of IR text that brought it spells it, through the parser and each target's dispatch.

use std::collections::BTreeSet;

use eitri_ir::{Module, Op, Signature, gpu};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_tests::fixtures;

fn texts() -> [String; 4] {
    [1, 2, 3, 4].map(|version| {
        std::fs::read_to_string(fixtures::path(&format!("formats/v{version}-ops.ir"))).unwrap()
    })
}

fn signatures() -> Vec<Signature> {
    let modules = texts().map(|text| text.parse::<Module>().unwrap());
    let mut all = vec![];
    for function in modules.iter().flat_map(|module| &module.functions) {
        all.extend(function.nodes.iter().map(|node| Signature::of(function, node)));
    }
    all
}

#[test]
fn the_text_of_every_op_parses_and_prints_unchanged() {
    for text in texts() {
        let module: Module = text.parse().unwrap();
        module.verify().unwrap();
        assert_eq!(module.to_string(), text);
    }

    // The parser's refusal lists the ops that it knows, so a new op fails here until a file spells it.
    let refusal = texts()[0].replace("= silu", "= unknown").parse::<Module>().unwrap_err().to_string();
    let (_, listed) = refusal.split_once("expected one of").unwrap();
    let known: BTreeSet<&str> = listed.split('`').skip(1).step_by(2).collect();
    let spelt: BTreeSet<&str> = signatures().iter().map(|signature| signature.op.name()).collect();
    assert_eq!(spelt, known);
}

/// A runner takes an artifact's format version from its kernels' texts, each of which has one op.
#[test]
fn each_op_prints_with_the_lowest_version_that_has_it() {
    for (text, header) in texts().iter().zip(["eitri-ir 1", "eitri-ir 2", "eitri-ir 3", "eitri-ir 4"]) {
        for function in &text.parse::<Module>().unwrap().functions {
            for node in function.nodes.iter().filter(|node| !node.op.is_leaf()) {
                let printed = Signature::of(function, node).module().to_string();
                assert!(printed.starts_with(header), "{printed}");
            }
        }
    }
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
            } else if matches!(target, Target::Gpu(_)) && signature.module().to_string().contains("int8x64") {
                assert!(lowering.err().unwrap().to_string().contains("for the CPU"), "{signature}");
            } else {
                for stage in lowering.unwrap().stages {
                    assert!(!(stage.generate)().unwrap().bytes.is_empty(), "{signature}");
                }
            }
        }
    }
}
