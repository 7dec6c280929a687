//! FP8 and FP4 against the codes of ModelOpt and PyTorch, and the order of nibbles.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;

use crate::harness::{INIT, Test, WAIT, bytes_of};

fn golden(name: &str) -> Vec<u8> {
    let file =
        fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/golden/quant.safetensors")).unwrap();
    SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().into()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

/// Each thread gets a pair of floats, in `%r1` and `%r2`, and gives a word in `%r0`.
fn encode_pairs(input: Vec<u8>, conversion: &str) -> Vec<u32> {
    let body = format!(
        "mad.wide.u32 %d0, %t, 8, %in; ld.global.v2.b32 {{%r1, %r2}}, [%d0]; {conversion} st.global.u32 [%my_out], %r0;"
    );
    let pairs = input.len() / 8;
    Test { input, ..Test::new(pairs as u32, &body) }.output(pairs)
}

/// Each thread turns the codes in its word of input into two halves in `%r1`.
fn decode_pairs(codes: Vec<u32>, conversion: &str) -> Vec<f32> {
    let body = format!(
        "ld.global.u32 %r0, [%my_in]; {conversion} mov.b32 {{%h0, %h1}}, %r1; cvt.f32.f16 %r2, %h0; cvt.f32.f16 %r3, %h1;
         mad.wide.u32 %d0, %t, 8, %out; st.global.v2.b32 [%d0], {{%r2, %r3}};"
    );
    let count = codes.len();
    Test { input: bytes_of(codes), ..Test::new(count as u32, &body) }
        .output(2 * count)
        .into_iter()
        .map(f32::from_bits)
        .collect()
}

#[test]
fn e4m3() {
    let pairs = encode_pairs(
        golden("e4m3.input"),
        "cvt.rn.satfinite.e4m3x2.f32 %h0, %r2, %r1; cvt.u32.u16 %r0, %h0;",
    );
    assert_eq!(
        pairs.into_iter().flat_map(|pair| (pair as u16).to_le_bytes()).collect::<Vec<_>>(),
        golden("e4m3.saturating_codes")
    );

    let all = (0..256).step_by(2).map(|low| low | (low + 1) << 8).collect();
    let bits = |values: Vec<f32>| {
        values.into_iter().map(|x| (!x.is_nan()).then_some(x.to_bits())).collect::<Vec<_>>()
    };
    let decoded = decode_pairs(all, "cvt.u16.u32 %h2, %r0; cvt.rn.f16x2.e4m3x2 %r1, %h2;");
    assert_eq!(bits(decoded), bits(floats(&golden("e4m3.decode_table"))));
}

/// Checkpoints put the even element in the low nibble, which is where `cvt` puts its last operand.
#[test]
fn e2m1() {
    // The first three blocks hold every tie and its neighbours, under scales of 1.
    assert_eq!(golden("nvfp4.ties.modelopt.block_scales")[..3], [0x38; 3]);
    let codes: Vec<u32> = golden("nvfp4.ties.modelopt.codes")[..24].iter().map(|&byte| byte.into()).collect();
    let input = golden("nvfp4.ties.input")[..4 * 48].to_vec();
    assert_eq!(encode_pairs(input, "cvt.rn.satfinite.e2m1x2.f32 %c0, %r2, %r1; cvt.u32.u8 %r0, %c0;"), codes);
    let decoded = decode_pairs(codes, "cvt.u8.u32 %c0, %r0; cvt.rn.f16x2.e2m1x2 %r1, %c0;");
    assert_eq!(decoded, floats(&golden("nvfp4.ties.modelopt.decoded"))[..48]);
}

/// With FP4 on both sides a swap would cancel out, so this multiplies by an FP8 identity.
#[test]
fn a_product_takes_the_low_nibble_first() {
    let codes = golden("nvfp4.ties.modelopt.codes");
    let mut input = vec![0; 8192];
    // A's first row, in two halves of eight bytes and eight of padding; then B, whose row n is 1 at k = n.
    input[..8].copy_from_slice(&codes[..8]);
    input[2048..][..8].copy_from_slice(&codes[8..16]);
    for n in 0..32 {
        input[4096 + n * 16 + n / 16 * 2048 + n % 16] = 0x38;
    }
    let registers = (0..32).map(|index| format!("%v{index}")).collect::<Vec<_>>();
    let stores: String = registers
        .iter()
        .enumerate()
        .map(|(n, register)| format!("@%leader st.global.u32 [%out+{}], {register};", 4 * n))
        .collect();
    let body = format!(
        ".reg .b32 %v<32>; {INIT}
        tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [memory+16380], 32; ld.shared.u32 %r15, [memory+16380];
        @%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 8192;
        @%leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%in], 8192, [barrier]; {WAIT} bar.sync 0;
        shr.u32 %r1, %s, 4; or.b32 %r1, %r1, 0x800000; add.u32 %r2, %r1, 256;
        mov.b64 %d0, {{%r1, 0x4008}}; mov.b64 %d1, {{%r2, 0x4008}}; mov.pred %p0, 0;
        @%leader tcgen05.mma.cta_group::1.kind::f8f6f4 [%r15], %d0, %d1, 0x08080290, %p0;
        @%leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [barrier]; {}
        tcgen05.ld.sync.aligned.32x32b.x32.b32 {{{}}}, [%r15]; tcgen05.wait::ld.sync.aligned; {stores}
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r15, 32;",
        WAIT.replace(", 0;", ", 1;"),
        registers.join(", ")
    );
    assert_eq!(
        floats(&bytes_of(Test { input, ..Test::new(32, &body) }.output(32))),
        floats(&golden("nvfp4.ties.modelopt.decoded"))[..32]
    );
}
