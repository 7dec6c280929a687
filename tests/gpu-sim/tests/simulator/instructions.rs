//! Scalar instructions at their edges. Each expected value was worked out from the ISA's text.

use crate::harness::Test;

/// Each row leaves its result in `%r0`.
#[track_caller]
fn check(rows: &[(&str, u32)]) {
    let store = |(index, (code, _)): (usize, &(&str, u32))| {
        format!("{code}; st.global.u32 [%out+{}], %r0;\n", 4 * index)
    };
    let output = Test::new(1, &rows.iter().enumerate().map(store).collect::<String>()).output(rows.len());
    for ((code, expected), actual) in rows.iter().zip(output) {
        assert!(actual == *expected, "`{code}` gave {actual:#x}, not {expected:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("add.sat.s32 %r0, 0x7fffffff, 1", 0x7fff_ffff),
        ("sub.u32 %r0, 1, 2", u32::MAX),
        ("mul.hi.s32 %r0, -2, 0x40000000", u32::MAX),
        ("mul.hi.u32 %r0, -2, 0x40000000", 0x3fff_ffff),
        ("mul.wide.s16 %r0, -3, 20000", -60_000i32 as u32),
        ("mad.wide.s32 %d0, -1, 2, 0x500000000; mov.b64 {%r1, %r0}, %d0", 4),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", 0xffff_fffe),
        ("div.s32 %r0, -7, 2", -3i32 as u32),
        ("rem.s32 %r0, -7, 2", u32::MAX),
        ("min.s32 %r0, -1, 1", u32::MAX),
        ("min.u32 %r0, -1, 1", 1),
        ("min.relu.s32 %r0, -1, 1", 0),
        ("abs.s32 %r0, -5", 5),
        ("dp4a.u32.s32 %r0, 0x010203ff, 0xff0101fe, 1000", 1000 - 1 + 2 + 3 - 510),
        ("setp.lt.s32 %p0, -1, 1; selp.u32 %r0, 7, 8, %p0", 7),
        ("setp.lo.u32 %p0|%p1, -1, 1; selp.u32 %r0, 7, 8, %p1", 7),
        ("setp.eq.xor.u32 %p0, 1, 1, !%leader; selp.u32 %r0, 7, 8, %p0", 7),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 40", u32::MAX),
        ("shr.u32 %r0, -8, 28", 15),
        ("shf.l.wrap.b32 %r0, 0xf0000000, 1, 36", 0x1f),
        ("shf.r.clamp.b32 %r0, 5, 9, 99", 9),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1e", 0x1e),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfe.s32 %r0, -1, 3, 0", 0),
        ("bfi.b32 %r0, 0x1ff, 0xabcd0000, 12, 8", 0xabcf_f000),
        ("prmt.b32 %r0, 0x03820100, 0x07060504, 0x7a24", 0x07ff_8204),
        ("popc.b32 %r0, 0xf0f1", 9),
        ("clz.b32 %r0, 0", 32),
        ("brev.b32 %r0, 6", 0x6000_0000),
        ("bfind.u32 %r0, 0", u32::MAX),
        ("bfind.shiftamt.s32 %r0, -16", 28),
        ("mov.b16 %h0, 0x1234; mov.b16 %h1, 0xabcd; mov.b32 %r0, {%h0, %h1}", 0xabcd_1234),
        ("st.global.u32 [%out+4000], 0x80; ld.global.s8 %r0, [%out+4000]", 0xffff_ff80),
    ]);
}

#[test]
fn floats() {
    check(&[
        // (1 + 2^-23)² - (1 + 2^-22) is 2^-46 only if it is rounded once.
        ("fma.rn.f32 %r0, 0f3f800001, 0f3f800001, 0fbf800002", (127 - 46) << 23),
        ("add.rp.f32 %r0, 1.0, 0f00000001", 0x3f80_0001),
        ("add.rz.f32 %r0, 1.0, 0f80000001", 0x3f7f_ffff),
        ("mul.rz.f32 %r0, 0f7f000000, 4.0", 0x7f7f_ffff),
        ("mul.f32 %r0, 0f00800000, 0.5", 0x0040_0000),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", 0x8000_0000),
        ("add.sat.f32 %r0, 0.75, 0.75", 0x3f80_0000),
        ("max.f32 %r0, 0f7fc00000, -2.0", 0xc000_0000),
        ("max.NaN.f32 %r0, 0f7fc00000, -2.0", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, 0f80000000", 0x8000_0000),
        ("max.abs.f32 %r0, 1.0, -4.0, 2.0", 0x4080_0000),
        ("copysign.f32 %r0, -1.0, 2.0", 0xc000_0000),
        ("ex2.approx.f32 %r0, 0fff800000", 0),
        ("rsqrt.approx.f32 %r0, 0.25", 0x4000_0000),
        ("setp.ne.f32 %p0, 0f7fc00000, 1.0; selp.u32 %r0, 1, 0, %p0", 0),
        ("setp.neu.f32 %p0, 0f7fc00000, 1.0; selp.u32 %r0, 1, 0, %p0", 1),
        ("mov.b32 %r1, 0x40003c00; fma.rn.f16x2 %r0, %r1, %r1, %r1", 0x4600_4000),
        ("mov.b32 %r1, 0x40003f80; add.rn.bf16x2 %r0, %r1, %r1", 0x4080_4000),
        ("mov.b64 %d0, 0x4040000040000000; mul.f32x2 %d0, %d0, %d0; mov.b64 {%r1, %r0}, %d0", 0x4110_0000),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rmi.s32.f32 %r0, -2.5", -3i32 as u32),
        ("cvt.rzi.u32.f32 %r0, -2.5", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7f800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7fc00000", 0),
        ("cvt.rni.f32.f32 %r0, 3.5", 0x4080_0000),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("mov.u32 %r1, 0x1f0; cvt.s32.s8 %r0, %r1", 0xffff_fff0),
        ("cvt.rn.f32.s32 %r0, 16777217", 0x4b80_0000),
        ("cvt.rp.f32.s32 %r0, 16777217", 0x4b80_0001),
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001", 0x5f00_0001),
        // The first operand goes to the high half.
        ("cvt.rn.f16x2.f32 %r0, 1.0, -2.0", 0x3c00_c000),
        ("cvt.rn.bf16x2.f32 %r0, 0f3f808000, 0f3f818000", 0x3f80_3f82),
        ("cvt.rn.f16x2.f32 %r0, 65520.0, 65519.0", 0x7c00_7bff),
        ("cvt.rn.satfinite.f16x2.f32 %r0, 0f7f800000, 0f7fc00000", 0x7bff_7fff),
        ("cvt.rn.relu.f16x2.f32 %r0, -1.0, 0f33800000", 1),
        ("cvt.rna.tf32.f32 %r0, 0f3f801000", 0x3f80_2000),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7fc00000, -1000.0; cvt.u32.u16 %r0, %h0", 0x7ffe),
        ("cvt.rn.satfinite.e5m2x2.f32 %h0, 1.0, 0f7f800000; cvt.u32.u16 %r0, %h0", 0x3c7b),
        ("cvt.rn.satfinite.e2m1x2.f32 %c0, 0f7fc00000, -0.5; cvt.u32.u8 %r0, %c0", 0x79),
    ]);
}

#[test]
fn atomics() {
    let after =
        |update: &str| format!("st.global.u32 [%out+4000], 5; {update}; ld.global.u32 %r0, [%out+4000]");
    let rows = [
        ("atom.global.inc.u32 %r1, [%out+4000], 5", 0),
        ("atom.global.dec.u32 %r1, [%out+4000], 3", 3),
        ("atom.global.cas.b32 %r1, [%out+4000], 4, 9", 5),
        ("atom.global.cas.b32 %r1, [%out+4000], 5, 9", 9),
        ("red.global.min.s32 [%out+4000], -1", u32::MAX),
        ("atom.exch.b32 %r1, [%out+4000], 8; red.xor.b32 [%out+4000], %r1", 13),
        ("red.global.add.f32 [%out+4000], 1.5", 0x3fc0_0000),
    ];
    let rows = rows.map(|(update, expected)| (after(update), expected));
    check(&rows.each_ref().map(|(code, expected)| (code.as_str(), *expected)));
}

#[test]
fn mixed_precision() {
    check(&[
        ("mov.b16 %h0, 0x3e00; mov.b32 %r1, 0f40000000; add.rn.f32.f16 %r0, %h0, %r1", 3.5f32.to_bits()),
        ("mov.b16 %h0, 0x3fc0; sub.rn.f32.bf16 %r0, %h0, %r1", (-0.5f32).to_bits()),
        ("fma.rn.f32.bf16 %r0, %h0, %h0, %r1", 4.25f32.to_bits()),
    ]);
}
