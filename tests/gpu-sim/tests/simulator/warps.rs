//! Divergence, exchanges between lanes, and the order in which things run.

use std::collections::HashSet;

use crate::harness::Test;

/// Each thread's `%r0`.
fn per_thread(threads: u32, body: &str) -> Vec<u32> {
    Test::new(threads, &format!("{body}\nst.global.u32 [%my_out], %r0;")).output(threads as usize)
}

fn expected(threads: u32, value: impl Fn(u32) -> u32) -> Vec<u32> {
    (0..threads).map(value).collect()
}

#[test]
fn lanes_take_their_own_branches_and_meet_again() {
    let body = "add.u32 %r1, %t, 1; mov.u32 %r2, 0;
        top: setp.eq.u32 %p0, %r1, 1; @%p0 bra done; add.u32 %r2, %r2, 1;
        and.b32 %r3, %r1, 1; setp.eq.u32 %p0, %r3, 0; @%p0 bra even; mad.lo.u32 %r1, %r1, 3, 1; bra top;
        even: shr.u32 %r1, %r1, 1; bra top;
        done: shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;";
    let collatz = |start: u32| {
        std::iter::successors(Some(start), |&n| (n > 1).then_some(if n % 2 == 0 { n / 2 } else { 3 * n + 1 }))
            .count() as u32
            - 1
    };
    assert_eq!(per_thread(70, body), expected(70, |t| collatz((t ^ 1) + 1)));
}

#[test]
fn a_lane_can_wait_for_another_lane_of_its_warp() {
    let lock = "@%leader st.shared.v2.u32 [%s], {0, 0}; bar.sync 0;
        again: atom.acquire.cta.shared.cas.b32 %r1, [%s], 0, 1; setp.ne.u32 %p0, %r1, 0; @%p0 bra again;
        ld.shared.u32 %r1, [%s+4]; add.u32 %r1, %r1, %t; st.shared.u32 [%s+4], %r1; st.release.cta.shared.u32 [%s], 0;
        bar.sync 0; ld.shared.u32 %r0, [%s+4];";
    assert_eq!(per_thread(64, lock), [63 * 64 / 2; 64]);
}

#[test]
fn shuffles_follow_the_isas_pseudocode() {
    let shuffled =
        |operation: &str| per_thread(32, &format!("shfl.sync.{operation}; @!%p0 add.u32 %r0, %r0, 100;"));
    assert_eq!(
        shuffled("up.b32 %r0|%p0, %t, 3, 0, -1"),
        expected(32, |t| if t < 3 { t + 100 } else { t - 3 })
    );
    assert_eq!(
        shuffled("down.b32 %r0|%p0, %t, 3, 0x181f, -1"),
        expected(32, |t| if t % 8 < 5 { t + 3 } else { t + 100 })
    );
    assert_eq!(
        shuffled("bfly.b32 %r0|%p0, %t, 16, 0x101f, -1"),
        expected(32, |t| if t < 16 { t + 100 } else { t - 16 })
    );
    assert_eq!(shuffled("idx.b32 %r0|%p0, %t, 38, 0x1c1f, -1"), expected(32, |t| t / 4 * 4 + 2));
}

#[test]
fn collectives_see_only_their_members() {
    let halves = "setp.lt.u32 %p0, %t, 20; selp.u32 %r9, 0xfffff, 0xfff00000, %p0; rem.u32 %r8, %t, 10; setp.eq.u32 %p1, %r8, 0;";
    let by_half = |code: &str, low: u32, high: u32| {
        assert_eq!(
            per_thread(32, &format!("{halves} {code};")),
            expected(32, |t| if t < 20 { low } else { high }),
            "{code}"
        );
    };
    by_half("vote.sync.ballot.b32 %r0, %p1, %r9", 1 | 1 << 10, 1 << 20 | 1 << 30);
    by_half("vote.sync.all.pred %p2, !%p0, %r9; selp.u32 %r0, 1, 0, %p2", 0, 1);
    by_half("redux.sync.add.u32 %r0, %t, %r9", 190, 306);
    by_half("elect.sync %r0|%p2, %r9", 0, 20);
    by_half("match.any.sync.b32 %r0, %r9, -1", 0xf_ffff, 0xfff0_0000);
}

#[test]
fn barriers_count_those_that_have_not_exited() {
    let body = "setp.ge.u32 %p0, %t, 70; @%p0 ret; setp.lt.u32 %p1, %t, 41; bar.red.popc.u32 %r0, 0, %p1;";
    assert_eq!(per_thread(128, body), expected(128, |t| if t < 70 { 41 } else { 0 }));
}

#[test]
fn named_barriers_and_warp_barriers_order_memory() {
    let handover =
        "setp.lt.u32 %p0, %t, 32; mov.u32 %r0, 0; @%p0 bra consume; setp.ge.u32 %p0, %t, 64; @%p0 bra end;
        st.shared.u32 [%my_s], %t; bar.arrive 3, 64; bra end;
        consume: bar.sync 3, 64; ld.shared.u32 %r0, [%my_s+128]; end:";
    assert_eq!(per_thread(96, handover), expected(96, |t| if t < 32 { t + 32 } else { 0 }));
    let in_two_places =
        "st.shared.u32 [%my_s], %t; xor.b32 %r1, %my_s, 64; setp.lt.u32 %p0, %t, 16; @%p0 bra low;
        bar.warp.sync -1; ld.shared.u32 %r0, [%r1]; bra end;
        low: bar.warp.sync -1; ld.shared.u32 %r0, [%r1]; end:";
    assert_eq!(per_thread(32, in_two_places), expected(32, |t| t ^ 16));
}

#[test]
fn the_seed_decides_the_order_of_blocks_and_of_warps() {
    let body = "mad.lo.u32 %r1, %b, 1024, %t; atom.global.add.u32 %r0, [%out], 1; mad.wide.u32 %d0, %r0, 4, %out; st.global.u32 [%d0+4], %r1;";
    for (blocks, threads) in [(8, 1), (1, 256)] {
        let test = Test { blocks, ..Test::new(threads, body) };
        let order = |seed| test.run(seed).unwrap().0;
        assert_eq!(order(5), order(5));
        assert!((0..8).map(order).collect::<HashSet<_>>().len() >= 6);
    }
}
