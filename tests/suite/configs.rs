//! `config.json` is read as transformers reads it, or refused by its real cause.

use eitri_tests::api::with;
use eitri_tests::fixtures;
use eitri_tests::models::{odd_hybrid, odd_llama, odd_moe, rope_of, try_define};
use serde_json::{Value, json};

/// Each case has a config, and the same with every field as transformers settled it.
#[test]
fn defaults_and_precedence_are_those_of_transformers() {
    for case in fixtures::json::<Vec<Value>>("golden/configs.json") {
        let name = &case["name"];
        // The type only decides the prefix of the weights' names.
        let resolved = with(case["resolved"].clone(), json!({ "model_type": case["config"]["model_type"] }));
        let [ours, theirs] = [&case["config"], &resolved]
            .map(|config| try_define(config).unwrap_or_else(|error| panic!("{name}: {error}")));
        assert!(ours.module == theirs.module && ours.max_context == theirs.max_context, "{name}");

        let rope = rope_of(&ours.module);
        let expected: Vec<f32> = serde_json::from_value(case["inv_freq"].clone()).unwrap();
        assert_eq!(rope.frequencies().len(), expected.len(), "{name}");
        for (ours, theirs) in rope.frequencies().into_iter().zip(expected) {
            assert!((ours / theirs - 1.0).abs() < 1e-6, "{name}: {ours} and {theirs}");
        }
        assert_eq!(rope.gain(), case["gain"].as_f64().unwrap() as f32, "{name}");
    }
}

#[test]
fn what_would_be_misread_is_refused_by_its_cause() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0 });
    let quantized = |config: Value| json!({ "quantization_config": config });
    let group =
        |group: Value| quantized(json!({ "format": "mixed-precision", "config_groups": { "one": group } }));
    for (base, changes, phrase) in [
        (
            odd_hybrid(),
            json!({ "text_config": odd_hybrid(), "rope_scaling": yarn }),
            "lies beside `text_config`",
        ),
        (
            odd_hybrid(),
            json!({ "rope_parameters": { "rope_theta": 1e7 }, "rope_scaling": yarn }),
            "overrides its `rope_theta`",
        ),
        (
            odd_hybrid(),
            json!({ "rope_parameters": { "full_attention": yarn } }),
            "of their own for `full_attention`",
        ),
        (odd_hybrid(), json!({ "rope_parameters": { "rope_type": "dynamic" } }), "\"dynamic\""),
        (
            odd_hybrid(),
            json!({ "rope_parameters": with(yarn.clone(), json!({ "factor": -1 })) }),
            "must be positive",
        ),
        (odd_hybrid(), json!({ "is_causal": false }), "`is_causal`"),
        (odd_hybrid(), json!({ "per_layer_config": { "1": { "head_dim": 16 } } }), "`per_layer_config`"),
        (odd_llama(), json!({ "partial_rotary_factor": 0.5 }), "`partial_rotary_factor`"),
        (odd_llama(), json!({ "layer_types": ["full_attention", "sliding_attention"] }), "a sliding window"),
        (
            odd_llama(),
            json!({ "model_type": "qwen2", "use_sliding_window": true, "max_window_layers": 1 }),
            "a sliding window",
        ),
        (odd_moe(), json!({ "norm_topk_prob": false }), "`norm_topk_prob`"),
        (odd_moe(), json!({ "num_experts_per_tok": 6 }), "between 1 and 5"),
        (
            odd_moe(),
            json!({ "num_experts": 100_000 }),
            "`num_experts` is 100000, and must be between 1 and 1024",
        ),
        (odd_llama(), json!({ "quantization": { "group_size": 64, "bits": 4 } }), "MLX"),
        (odd_llama(), quantized(json!({ "quant_method": "fp8", "weight_block_size": [64, 64] })), "[64,64]"),
        (odd_llama(), quantized(json!({ "quant_method": "auto-round", "bits": 4 })), "auto-round"),
        (odd_llama(), quantized(json!({ "quant_method": "fp8", "fmt": "e5m2" })), "e5m2"),
        (odd_llama(), quantized(json!({ "kv_cache_quant_algo": "NVFP4" })), "`kv_cache_quant_algo`"),
        (
            odd_llama(),
            quantized(json!({ "quantized_layers": { "lm_head": { "quant_algo": "MXFP8" } } })),
            "MXFP8",
        ),
        (odd_llama(), group(json!({ "format": "pack-quantized" })), "\"pack-quantized\""),
        (odd_llama(), group(json!({ "weights": { "block_structure": [1, 32] } })), "`block_structure`"),
    ] {
        let refusal = try_define(&with(base, changes)).err().expect(phrase).to_string();
        assert!(refusal.contains(phrase), "{phrase} is not in: {refusal}");
    }
}
