//! RoPE that is scaled for long contexts.

use eitri_ir::artifact::Artifact;
use eitri_ir::interp::Interpreter;
use eitri_tests::fixtures::{self, Case, SIXTEEN};
use eitri_tests::models::{define, odd_hybrid, rope_of};
use eitri_tests::properties::matches_the_goldens;
use eitri_tests::runners::Compiled;
use serde_json::Value;

const VARIANTS: [&str; 2] = ["yarn", "yarn_256"];

#[test]
fn frequencies_at_real_sizes_are_those_of_transformers() {
    for table in fixtures::json::<Vec<Value>>("golden/yarn/inv_freq.json") {
        let mut config = odd_hybrid();
        config["partial_rotary_factor"] = 1.into();
        config["head_dim"] = table["head_dim"].clone();
        config["rope_parameters"] = table["rope_parameters"].clone();
        let rope = rope_of(&define(&config));
        let expected: Vec<f32> = serde_json::from_value(table["inv_freq"].clone()).unwrap();
        assert_eq!(rope.frequencies().len(), expected.len());
        for (ours, theirs) in rope.frequencies().into_iter().zip(expected) {
            assert!((ours / theirs - 1.0).abs() < 1e-6, "{}: {ours} and {theirs}", table["name"]);
        }
        assert_eq!(rope.gain(), table["attention_factor"].as_f64().unwrap() as f32);
    }
}

#[test]
fn the_interpreter_matches_transformers() {
    for variant in VARIANTS {
        let folder = fixtures::with_yarn(variant);
        let (module, checkpoint) = fixtures::definition(folder.path());
        let fresh =
            |entry: &str| Interpreter::new(&module, module.function(entry).unwrap(), &checkpoint).unwrap();
        matches_the_goldens(&Case::of("yarn", variant), fresh, 1e-3);
    }
}

#[test]
fn an_artifact_matches_transformers_and_takes_the_longer_context() {
    for (variant, context) in VARIANTS.into_iter().zip([4 * 262_144, 262_144]) {
        let artifact = fixtures::compile(fixtures::with_yarn(variant).path(), fixtures::options(SIXTEEN));
        matches_the_goldens(&Case::of("yarn", variant), |entry| Compiled::load(&artifact, entry, 2), 0.02);
        assert_eq!(Artifact::open(&artifact).unwrap().manifest.model.max_context, context);
    }
}
