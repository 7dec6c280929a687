//! Asynchronous copies: boxes, swizzles, and what the counters make of them.

use gpu_sim::{TensorMapFields, Traffic};

use crate::harness::{INIT, Test, WAIT};

const UINT32: u32 = 2;

/// A tensor of words over the input, whose word i is i, or over the output.
fn tensor(buffer: u64, [width, height]: [u64; 2], pitch: u64, box_dims: [u32; 2]) -> TensorMapFields {
    let dims = vec![width, height];
    let strides = vec![4 * pitch];
    let box_dims = box_dims.into();
    let element_strides = vec![1; 2];
    TensorMapFields {
        address: buffer,
        data_type: UINT32,
        dims,
        strides,
        box_dims,
        element_strides,
        ..TensorMapFields::default()
    }
}

/// Shared memory, word by word, after the copy.
fn load_box(map: TensorMapFields, mode: &str, coordinates: &str, words: u32) -> Vec<u32> {
    let body = format!(
        "{INIT} @%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {};
        @%leader cp.async.bulk.tensor.2d.shared::cta.global{mode}.mbarrier::complete_tx::bytes [%s], [%map, {{{coordinates}}}], [barrier];
        {WAIT} ld.shared.u32 %r0, [%my_s]; st.global.u32 [%my_out], %r0;",
        4 * words
    );
    Test { map: Some(map), ..Test::new(words, &body) }.output(words as usize)
}

#[test]
fn a_box_is_filled_where_it_leaves_the_tensor_and_still_counts_whole() {
    let map = tensor(0, [6, 3], 100, [8, 2]);
    assert_eq!(
        load_box(map.clone(), "", "0, 2", 16),
        [200, 201, 202, 203, 204, 205, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
    );
    assert_eq!(load_box(map.clone(), "", "-4, -1", 16), [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3]);
    assert_eq!(
        load_box(map.clone(), "", "4, 1", 16),
        [104, 105, 0, 0, 0, 0, 0, 0, 204, 205, 0, 0, 0, 0, 0, 0]
    );
    assert_eq!(load_box(map.clone(), "", "1000000, 0", 16), [0; 16]);
    let with_nan = load_box(TensorMapFields { data_type: 7, oob_fill: 1, ..map }, "", "0, 2", 16);
    assert!(with_nan[5] == 205 && with_nan[6..].iter().all(|&word| f32::from_bits(word).is_nan()));
}

#[test]
fn gather_takes_four_rows() {
    let rows = load_box(tensor(0, [8, 9], 100, [4, 1]), ".tile::gather4", "4, 7, 0, 50, 2", 16);
    assert_eq!(rows, [704, 705, 706, 707, 4, 5, 6, 7, 0, 0, 0, 0, 204, 205, 206, 207]);
}

#[test]
fn a_stored_box_is_clipped_and_lands_only_when_it_is_waited_for() {
    let body = "add.u32 %r0, %t, 1; st.shared.u32 [%my_s], %r0; fence.proxy.async; bar.sync 0; @!%leader ret;
        cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {4, 1}], [%s]; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0; ld.global.u32 %r1, [%out+48];
        cp.async.bulk.wait_group 0; ld.global.u32 %r2, [%out+48]; st.global.v2.u32 [%out], {%r1, %r2};";
    let output = Test { map: Some(tensor(1, [6, 2], 8, [4, 2])), ..Test::new(8, body) }.output(24);
    assert_eq!(output, [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]);
}

/// The ISA tabulates which 16-byte chunk lands at each place of each 128-byte line.
#[test]
fn swizzles_follow_the_isas_tables() {
    let lines =
        ["01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301", "76543210"];
    for (swizzle, width, period) in [(0, 32, 1), (1, 8, 2), (2, 16, 4), (3, 32, 8)] {
        let map =
            TensorMapFields { swizzle, ..tensor(0, [width.into(), 64], width.into(), [width, 256 / width]) };
        let chunks: Vec<String> = load_box(map, "", "0, 0", 256)
            .chunks(32)
            .map(|line| line.iter().step_by(4).map(|word| (word / 4 % 8).to_string()).collect())
            .collect();
        assert_eq!(chunks, lines[..period].repeat(8 / period));
    }
}

#[test]
fn cp_async_fills_with_zeros_and_can_signal_an_mbarrier() {
    let body = format!(
        "@%leader mbarrier.init.shared.b64 [barrier], 4; bar.sync 0;
        mad.lo.u32 %r0, %t, 16, %s; mul.lo.u32 %r1, %t, 4; cp.async.cg.shared.global [%r0], [%in+16], 16, %r1;
        cp.async.mbarrier.arrive.noinc.shared.b64 [barrier]; {WAIT}
        xor.b32 %r0, %r0, 48; ld.shared.v4.u32 {{%r1, %r2, %r3, %r4}}, [%r0];
        mad.wide.u32 %d0, %t, 16, %out; st.global.v4.u32 [%d0], {{%r1, %r2, %r3, %r4}};"
    );
    assert_eq!(Test::new(4, &body).output(16), [4, 5, 6, 0, 4, 5, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn counters_tell_distinct_bytes_from_all_loads() {
    let body = format!(
        "ld.global.u32 %r0, [%my_in]; ld.global.u8 %r0, [%in+1001];
        setp.eq.u32 %p0, %b, 1; @%p0 st.global.u16 [%my_out], %t;
        {INIT} @%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 512;
        @%leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%in+128], 512, [barrier]; {WAIT}"
    );
    let (_, counters) = Test { blocks: 3, ..Test::new(64, &body) }.run(0).unwrap();
    assert_eq!(
        counters.all,
        Traffic {
            distinct_bytes_read: 640 + 1,
            distinct_bytes_written: 128,
            total_bytes_loaded: 3 * (256 + 64 + 512)
        }
    );
}
