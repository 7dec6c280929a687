//! The text form and the verifier.

use eitri_ir::{Builder, Module, Op, RmsNorm, Rope, Slice, Type, Value};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SAMPLE: &str = r#"eitri-ir 1

func @mixer(%x: f32[rows x 32], %cache: kv.f16[1 x 32]) {
  %w = weight {name="proj.weight"} : nvfp4[32 x 32]
  %y = linear(%x, %w) : f32[rows x 32]
  %half = quantize(%y) {to="f16"} : f16[rows x 32]
  %next = kv-append(%cache, %half, %half) : kv.f16[1 x 32]
  %out = fused-attention(%y, %next, %x) {gate={start=0, len=32, period=32}, to="f32"} : f32[rows x 32]
  return(%out, %next)
}

func @step(%x: f32[rows x 32], %cache: kv.f16[1 x 32]) {
  %y, %next = call(%x, %cache) {function="mixer", scope="layers.0."} : f32[rows x 32], kv.f16[1 x 32]
  return(%y, %next)
}
"#;

/// The same in the briefer spellings, twice over.
const BRIEF: &str = r#"eitri-ir 2
let width = 4 * 8  # A comment.

func @mixer(%x: f32[rows x $width]) {
  %y = linear(%x, "proj.weight"[$width x $(64 / 2)])
  %1 = quantize(%y) {to="f16"}
  %cache = state : kv.f16[1 x $width]
  %next = kv-append(%cache, %1, %1)
  %out = attention(%y, %next)
  return(%out)
}

func @step(%x: f32[rows x $width]) {
  %y = repeat i < 2 in "layers.*." (%in = %x) {
    %out = call(%in) {function="mixer", scope=$("even." if i is even else "odd.")}
    return(%out)
  }
  return(%y)
}
"#;

#[test]
fn brief_text_expands_to_what_the_printer_writes() {
    let module: Module = BRIEF.parse().unwrap();
    module.verify().unwrap();
    let names: Vec<String> = module.weights().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["layers.0.even.proj.weight", "layers.1.odd.proj.weight"]);
    let printed = module.to_string();
    for line in [
        "eitri-ir 1",
        "func @mixer(%x: f32[rows x 32], %cache: kv.f16[1 x 32]) {",
        "  %1_ = weight {name=\"proj.weight\"} : f32[32 x 32]",
        "  return(%out, %next)",
        "func @step(%x: f32[rows x 32], %1: kv.f16[1 x 32], %4: kv.f16[1 x 32]) {",
        "  return(%y, %3, %6)",
    ] {
        assert!(printed.lines().any(|own| own == line), "{line} is not in {printed}");
    }
}

#[test]
fn a_text_that_would_grow_without_bound_is_refused() {
    let mut text = String::from("eitri-ir 2 func @f0(%x: f32[rows x 16]) { %y = silu(%x) return(%y) }");
    for depth in 1..40 {
        let call = format!("{{function=\"f{}\", scope=\"\"}}", depth - 1);
        text += &format!(
            "func @f{depth}(%x: f32[rows x 16]) {{ %y = call(%x) {call} %z = call(%y) {call} return(%z) }}"
        );
    }
    assert!(text.parse::<Module>().unwrap_err().cause.contains("over 200000 statements"));
    let nested = BRIEF.replace("call(%in)", "repeat j < 2 in \"\" (%a = %in)");
    assert!(nested.parse::<Module>().unwrap_err().cause.contains("cannot be inside another"));
}

fn complaint(from: &str, to: &str) -> String {
    assert!(SAMPLE.contains(from));
    match SAMPLE.replacen(from, to, 1).parse::<Module>() {
        Ok(module) => module.verify().unwrap_err().to_string(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn text_keeps_its_names_and_ignores_comments_and_spacing() {
    let edited =
        format!("\u{feff}# A note.\r\n{}", SAMPLE.replace('\n', "  # and another\r\n").replace(", ", " ,\t"));
    for text in [SAMPLE, &edited] {
        let module: Module = text.parse().unwrap();
        module.verify().unwrap();
        assert_eq!(module.to_string(), SAMPLE);
    }
}

#[test]
fn syntax_errors_name_the_line() {
    for (from, to, expected) in [
        ("eitri-ir 1", "eitri-ir 5", "line 1: this is version 5"),
        ("linear(%x, %w)", "linear(%x, %v)", "line 5: %v is not defined"),
        ("= linear", "= lineal", "line 5: in `lineal`"),
        ("linear(%x, %w)", "linear(%x, %w) {bias=1}", "line 5: `linear` has no attribute `bias`"),
        ("%half =", "%y =", "line 6: %y is defined twice"),
        ("nvfp4[32", "fp3[32", "line 4: `fp3[32 x 32]` is not a type"),
    ] {
        assert!(complaint(from, to).starts_with(expected), "{}", complaint(from, to));
    }
}

#[test]
fn the_verifier_names_the_node() {
    for (from, to, expected) in [
        (
            "nvfp4[32 x 32]",
            "nvfp4[32 x 48]",
            "in @mixer, `%y = linear(%x, %w)`: the weight nvfp4[32 x 48] does not take",
        ),
        (
            "nvfp4[32 x 32]",
            "nvfp4[32 x 0]",
            "in @mixer, `%w = weight {name=\"proj.weight\"}`: the dimensions",
        ),
        (
            "%half, %half",
            "%half, %y",
            "in @mixer, `%next = kv-append(%cache, %half, %y)`: expected f16[rows x 32]",
        ),
        (
            "%w) : f32[rows x 32]",
            "%w) : f32[rows x 16]",
            "in @mixer, `%y = linear(%x, %w)`: it gives f32[rows x 32], not",
        ),
        (
            "  %out =",
            "  %again = kv-append(%cache, %half, %half) : kv.f16[1 x 32]\n  %out =",
            "in @mixer, `%again = kv-append",
        ),
        ("return(%out, %next)", "return(%out, %cache)", "in @mixer, `return`: it must give the last version"),
        ("function=\"mixer\"", "function=\"step\"", "in @step, `%y, %next = call"),
        ("func @step", "func @mixer", "in @mixer, its header"),
    ] {
        assert!(complaint(from, to).starts_with(expected), "{}", complaint(from, to));
    }
}

fn grow(b: &mut Builder, x: Value, (choice, number, name): &(u8, f64, String)) -> Value {
    let width = b.width(x);
    match choice {
        0 => b.linear(name, x, 16 * (1 + name.len() % 4)),
        1 => b.rms_norm(name, x, 16, RmsNorm { eps: (*number).into(), offset: 1.0.into() }),
        2 => b.rope(x, Rope { dim: 16, rotary: 8, theta: (*number).into(), scaling: None, axes: None }),
        3 => b.slice(x, Slice { start: 0, len: 16, period: width }),
        4 => b.op(Op::Concat, &[x, x]),
        _ => b.call("inner", name, &[x], |b, x| [b.silu(x[0])])[0],
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_module_round_trips(ops in prop::collection::vec((0..6u8, prop::num::f64::NORMAL, any::<String>()), 0..12)) {
        let mut module = Module::default();
        let body = |b: &mut Builder| {
            let x = b.param(Type::rows(32));
            vec![ops.iter().fold(x, |x, op| grow(b, x, op))]
        };
        module.define("step", body).unwrap();
        prop_assert_eq!(module.to_string().parse::<Module>().unwrap(), module);
    }

    #[test]
    fn damaged_brief_text_is_refused_or_verifies_alike(start in 0..BRIEF.len(), cut in 0..8usize, added in "[%$(){}\\[\\]=:,\"#x0-9é \n]{0,3}") {
        let text = format!("{}{added}{}", &BRIEF[..start], &BRIEF[BRIEF.len().min(start + cut)..]);
        match text.parse::<Module>() {
            Ok(module) if module.verify().is_ok() => module.to_string().parse::<Module>().unwrap().verify().unwrap(),
            Ok(_) => {}
            Err(error) => prop_assert!(error.line <= text.lines().count() + 1),
        }
    }

    #[test]
    fn damaged_text_is_refused_or_round_trips(start in 0..SAMPLE.len(), cut in 0..8usize, added in "[%@(){}\\[\\]=:,\"#x0-9é \n]{0,3}") {
        let text = format!("{}{added}{}", &SAMPLE[..start], &SAMPLE[SAMPLE.len().min(start + cut)..]);
        match text.parse::<Module>() {
            Ok(module) => prop_assert_eq!(module.to_string().parse::<Module>().unwrap().verify(), module.verify()),
            Err(error) => prop_assert!(error.line <= text.lines().count() + 1),
        }
    }
}
