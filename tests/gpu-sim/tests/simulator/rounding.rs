//! Loose rounding errs as hardware may, and no further.

use std::collections::BTreeSet;

use crate::harness::Test;

fn exact_and_loose(threads: u32, body: &str) -> [Vec<u32>; 2] {
    let test = Test::new(threads, &format!("{body} st.global.u32 [%my_out], %r0;"));
    [false, true].map(|rounds_loosely| Test { rounds_loosely, ..test.clone() }.output(threads as usize))
}

#[test]
fn approximate_instructions_use_all_of_their_allowed_error() {
    for (instruction, ulps) in [("ex2.approx.ftz.f32", 2), ("rcp.approx.ftz.f32", 1), ("rcp.rn.f32", 0)] {
        let body = format!("cvt.rn.f32.u32 %r0, %t; mul.f32 %r0, %r0, 0.013; {instruction} %r0, %r0;");
        let [exact, loose] = exact_and_loose(256, &body);
        let errors: BTreeSet<i32> =
            exact.iter().zip(&loose).map(|(a, b)| b.wrapping_sub(*a) as i32).collect();
        assert_eq!(errors, (-ulps..=ulps).collect(), "{instruction}");
        assert_eq!(exact[0], loose[0], "the ISA fixes the result for zero");
    }
}

/// The result of adding sixteen equal products to 1, when each is 2^-13 times an f16.
fn sixteen_products_and_one(factor: u16) -> [f32; 2] {
    let body = format!(
        "mov.b32 %r1, 0x08000800; mov.b32 %r2, 0x{factor:04x}{factor:04x}; mov.f32 %r3, 1.0;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {{%r0, %r5, %r6, %r7}}, {{%r1, %r1, %r1, %r1}}, {{%r2, %r2}},
            {{%r3, %r3, %r3, %r3}};"
    );
    exact_and_loose(32, &body).map(|words| f32::from_bits(words[0]))
}

#[test]
fn tensor_cores_drop_what_lies_below_the_largest_term() {
    // These are f16's 2^-11, 2^-10 and 1.5 times that, so a product is 0.5, 1 or 1.5 units of the last place.
    let units = |count: f32| 1.0 + count * f32::EPSILON;
    assert_eq!(sixteen_products_and_one(0x1000), [units(8.0), 1.0]);
    assert_eq!(sixteen_products_and_one(0x1400), [units(16.0); 2]);
    assert_eq!(sixteen_products_and_one(0x1600), [units(24.0), units(16.0)]);
    assert_eq!(sixteen_products_and_one(0x7c00), [f32::INFINITY; 2]);
    assert_eq!(sixteen_products_and_one(0), [1.0; 2]);
}
