//! Each fault, on a kernel that is broken on purpose.
//!
//! The line marked `HERE` must be blamed under every schedule. Where a kernel has lines marked
//! `FIX`, it is broken by leaving those out, and must run clean with them.

use gpu_sim::FaultKind::{self, *};
use gpu_sim::{Fault, Launch};

use crate::harness::{INIT, Test, WAIT, thor};

#[track_caller]
fn check_with(threads: u32, body: &str, kinds: &[FaultKind], adjust: impl Fn(Test) -> Test) -> Fault {
    let broken: Vec<&str> = body.lines().filter(|line| !line.contains("FIX")).collect();
    if body.contains("FIX") {
        adjust(Test::new(threads, body)).output(0);
    }
    let test = adjust(Test::new(threads, &broken.join("\n")));
    let faults = (0..8).map(|seed| {
        let fault = test.run(seed).expect_err("the kernel ran clean");
        let is_marked = test.ptx.lines().nth(fault.line as usize - 1).unwrap().contains("HERE");
        assert!(kinds.contains(&fault.kind) && is_marked && fault.kernel == "test", "{fault}");
        fault
    });
    faults.reduce(|first, _| first).unwrap()
}

#[track_caller]
fn check(threads: u32, body: &str, kind: FaultKind) -> Fault {
    check_with(threads, body, &[kind], |test| test)
}

#[test]
fn a_report_names_the_kernel_the_line_and_the_thread() {
    let body = "setp.eq.u32 %p0, %t, 37; setp.eq.and.u32 %p0, %b, 2, %p0;\n@%p0 st.global.u32 [%out+16384], %t; // HERE";
    assert_eq!(
        check_with(64, body, &[OutOfBounds], |test| Test { blocks: 3, ..test }).to_string(),
        "out-of-bounds access in kernel `test` at PTX line 17, block (2, 0, 0), thread (37, 0, 0): 4 bytes at offset 16384 of a \
         global allocation of 16384 bytes\n  17 | @%p0 st.global.u32 [%out+16384], %t; // HERE"
    );
}

const ALLOCATE: &str = "setp.lt.u32 %p3, %t, 32; @%p3 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [memory+16380], 32; \
                        bar.sync 0; ld.shared.u32 %r15, [memory+16380];";
const FREE: &str = "bar.sync 0; @%p3 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r15, 32;";

#[test]
fn out_of_bounds() {
    for access in [
        "ld.global.u32 %r0, [%my_in+-4];",
        "mov.u64 %d0, 0; ld.u32 %r0, [%d0];",
        "cvt.u32.u64 %r0, %in; cvt.u64.u32 %d0, %r0; ld.global.u32 %r0, [%d0];",
        "st.shared.u32 [%my_s+16300], %t;",
        ".local .b32 few[2]; st.local.u32 [few+8], %t;",
        "cp.async.cg.shared.global [%s], [%in+16384], 16;",
    ] {
        check(32, &format!("{access} // HERE"), OutOfBounds);
    }
    let store = |address: &str| {
        format!("{ALLOCATE}\ntcgen05.st.sync.aligned.32x32b.x1.b32 [{address}], {{%t}}; // HERE")
    };
    check(32, &store("%r15+32"), OutOfBounds);
    assert!(check(32, &store("%r15+0x200000"), OutOfBounds).detail.contains("warp 0 cannot reach"));
}

#[test]
fn use_after_free() {
    let mut gpu = thor(0);
    let (launch, out) = Test::new(32, "st.global.u32 [%my_out], %t;").launch(&mut gpu);
    assert!(gpu.memory.free(out));
    assert!(gpu.run(&launch).unwrap_err().detail.contains("was freed"));
}

#[test]
fn misaligned() {
    for access in [
        "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%my_in];",
        "st.shared.u32 [%my_s+2], %t;",
        "atom.global.add.u32 %r0, [%out+1], 1;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];",
        "cp.async.cg.shared.global [%s], [%in+4], 16;",
        "cp.async.bulk.prefetch.L2.global [%in+8], 16;",
        "mov.u32 %r0, 24; cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%in], %r0, [barrier];",
    ] {
        check(32, &format!("{access} // HERE"), Misaligned);
    }
}

#[test]
fn memory_that_nothing_wrote() {
    check(
        32,
        "st.shared.u16 [%my_s], 1;\nst.shared.u16 [%my_s+2], 1; // FIX\nld.shared.u32 %r0, [%my_s]; // HERE",
        Unwritten,
    );
    check(
        32,
        ".local .b32 few[2];\nst.local.u32 [few], %t; // FIX\nld.local.u32 %r0, [few]; // HERE",
        Unwritten,
    );
    let tensor = format!(
        "{ALLOCATE}
        tcgen05.st.sync.aligned.32x32b.x1.b32 [%r15], {{%t}}; tcgen05.wait::st.sync.aligned; // FIX
        tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r0}}, [%r15]; // HERE
        tcgen05.wait::ld.sync.aligned; {FREE}"
    );
    check(32, &tensor, Unwritten);

    let mut gpu = thor(0);
    let (mut launch, _) = Test::new(32, "ld.global.u32 %r0, [%my_in];").launch(&mut gpu);
    let partly_written = gpu.memory.allocate(128).unwrap();
    gpu.memory.write(partly_written, &[0; 127]).unwrap();
    launch.params[..8].copy_from_slice(&partly_written.to_le_bytes());
    let fault = gpu.run(&launch).unwrap_err();
    assert_eq!((fault.kind, fault.place), (Unwritten, Some([[0, 0, 0], [31, 0, 0]])));
}

#[test]
fn races() {
    let start = "st.shared.u32 [%my_s], %t; bar.sync 0; xor.b32 %r1, %my_s, 128; xor.b32 %r2, %my_s, 4;";
    let between = |first: &str, barrier: &str, second: &str| {
        format!("{start}\n{first} // HERE\n{barrier} // FIX\n{second} // HERE")
    };
    let write = "st.shared.u32 [%my_s], 777;";
    let across_warps = "bar.sync 0;";
    check(64, &between(write, across_warps, "ld.shared.u32 %r0, [%r1];"), Race);
    check(64, &between("ld.shared.u32 %r0, [%r1];", across_warps, write), Race);
    check(64, &between(write, across_warps, "st.shared.u8 [%r1+3], 5;"), Race);
    check(64, &between(write, across_warps, "atom.shared.add.u32 %r0, [%r1], 1;"), Race);
    // Lanes of one warp are not in lockstep either.
    check(32, &between(write, "bar.warp.sync -1;", "ld.shared.u32 %r0, [%r2];"), Race);
}

#[test]
fn a_race_with_just_one_of_many_readers_is_found() {
    let body = format!(
        "@%leader st.shared.u32 [%s], 1; @%leader mbarrier.init.shared.b64 [barrier], 128; bar.sync 0;
        setp.eq.u32 %p0, %t, 77; @%p0 mbarrier.arrive.shared.b64 _, [barrier]; @%p0 bra late;
        ld.shared.u32 %r0, [%s]; mbarrier.arrive.shared.b64 _, [barrier];
        {WAIT}
        @%leader st.shared.u32 [%s], 2; // HERE
        ret;
        late:
        ret; // FIX
        ld.shared.u32 %r0, [%s]; // HERE"
    );
    check(128, &body, Race);
}

#[test]
fn harmless_sharing_is_not_a_race() {
    let body = "add.u32 %r0, %s, %t; st.shared.u8 [%r0], %t; st.shared.u32 [%s+512], 0; bar.sync 0;
                atom.shared.add.u32 %r1, [%s+512], 1; bar.sync 0; ld.shared.u32 %r1, [%s+512]; st.global.u32 [%my_out], %r1;";
    assert_eq!(Test::new(96, body).output(2), [96, 96]);
}

#[test]
fn copies_must_be_waited_for() {
    let group = "cp.async.ca.shared.global [%my_s], [%my_in], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%my_s+128], [%my_in], 4; cp.async.commit_group; cp.async.wait_group 1; ld.shared.u32 %r0, [%my_s];
        cp.async.wait_group 0; // FIX
        bar.sync 0; ld.shared.u32 %r0, [%my_s+128]; // HERE";
    check(32, group, NotWaitedFor);

    let load = "@%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 256; \
                @%leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%in], 256, [barrier];";
    check(
        64,
        &format!("{INIT} {load} bar.sync 0;\n{WAIT} // FIX\nld.shared.u32 %r0, [%my_s]; // HERE"),
        NotWaitedFor,
    );
    check(64, &format!("{INIT} {load} // HERE\n{WAIT} // FIX"), NotWaitedFor);

    let store = "st.shared.u32 [%my_s], %t; fence.proxy.async; bar.sync 0;
        @%leader cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 128; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0; // FIX
        bar.sync 0; st.shared.u32 [%my_s], 99; // HERE";
    check(32, store, NotWaitedFor);
}

/// Zeros times zeros, 64 x 8 x 16, from shared memory that all 128 threads filled.
fn product(fence: &str, wait: &str) -> String {
    format!(
        "{INIT} {ALLOCATE} mad.lo.u32 %r0, %t, 16, %s; st.shared.v4.u32 [%r0], {{0, 0, 0, 0}};
        {fence}
        bar.sync 0; shr.u32 %r1, %s, 4; or.b32 %r1, %r1, 0x400000; mov.b64 %d0, {{%r1, 0x4008}}; mov.pred %p0, 0;
        @%leader tcgen05.mma.cta_group::1.kind::f16 [%r15], %d0, %d0, 0x04020010, %p0; // HERE
        @%leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [barrier]; bar.sync 0;
        {wait}
        shr.u32 %r2, %t, 5; shl.b32 %r2, %r2, 21; add.u32 %r2, %r2, %r15;
        tcgen05.ld.sync.aligned.16x64b.x1.b32 {{%r0}}, [%r2]; // HERE
        tcgen05.wait::ld.sync.aligned; {FREE}"
    )
}

#[test]
fn a_product_must_be_waited_for() {
    check(128, &product("fence.proxy.async;", &format!("{WAIT} // FIX")), NotWaitedFor);
}

#[test]
fn missing_proxy_fence() {
    check(128, &product("fence.proxy.async; // FIX", WAIT), MissingProxyFence);
    // A fence before the barrier covers only the thread's own writes; after it, all that it has learnt of.
    check(128, &product("@%leader fence.proxy.async;", WAIT), MissingProxyFence);
    Test::new(128, &product("bar.sync 0; @%leader fence.proxy.async;", WAIT)).output(0);
    let store = "st.shared.u32 [%my_s], %t;
        fence.proxy.async.shared::cta; // FIX
        bar.sync 0; @%leader cp.async.bulk.global.shared::cta.bulk_group [%out], [%s], 128; // HERE
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    check(32, store, MissingProxyFence);
}

#[test]
fn deadlocks() {
    let fault = check(
        64,
        "setp.lt.u32 %p0, %t, 32; @%p0 bra other;\nbar.sync 1; // HERE\nret; other:\nbar.sync 2; // HERE",
        Deadlock,
    );
    assert!(fault.detail.contains("barrier 1") && fault.detail.contains("barrier 2"), "{fault}");
    let too_few_bytes = format!(
        "{INIT} @%leader mbarrier.arrive.expect_tx.shared.b64 _, [barrier], 32;
        @%leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s], [%in], 16, [barrier];
        @%leader cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s+16], [%in], 16, [barrier]; // FIX
        {WAIT} // HERE"
    );
    check(64, &too_few_bytes, Deadlock);
    check(
        32,
        "again: ld.volatile.global.u32 %r0, [%out]; // HERE\nsetp.eq.u32 %p0, %r0, 0; @%p0 bra again;",
        Deadlock,
    );
    check(32, "again: add.u32 %r0, %r0, 1; bra again; // HERE", Deadlock);
}

#[test]
fn leaked_tensor_memory() {
    check(32, &format!("{ALLOCATE} // HERE\n{FREE} // FIX"), LeakedTensorMemory);
}

#[test]
fn a_spin_on_another_block_needs_a_cooperative_launch() {
    let flag = "setp.eq.u32 %p0, %b, 0; @%p0 st.release.gpu.global.u32 [%out], 1; @%p0 ret;
        again: ld.acquire.gpu.global.u32 %r0, [%out]; // HERE
        setp.eq.u32 %p0, %r0, 0; @%p0 bra again;";
    let grid_barrier = "@%leader red.release.gpu.global.add.u32 [%out], 1; mov.u32 %r1, %nctaid.x;
        again: @%leader atom.acquire.gpu.global.add.u32 %r0, [%out], 0; // HERE
        @%leader st.shared.u32 [%s], %r0; bar.sync 0; ld.shared.u32 %r2, [%s]; bar.sync 0;
        setp.lt.u32 %p0, %r2, %r1; @%p0 bra again;";
    for (body, blocks) in [(flag, 2), (flag, 9), (grid_barrier, 2), (grid_barrier, 20)] {
        check_with(64, body, &[SpinsOnAnotherBlock], |test| Test { blocks, ..test });
        assert_ne!(Test { blocks, is_cooperative: true, ..Test::new(64, body) }.output(1), [0]);
    }
}

#[test]
fn blocks_race_in_global_memory() {
    let own_word = "mad.wide.u32 %d0, %b, 4, %out;";
    for body in [
        "st.global.u32 [%out], 7; // HERE",
        // Each block's last byte is the next one's first.
        "mad.wide.u32 %d0, %b, 1, %out; st.global.u8 [%d0], 1; st.global.u8 [%d0+1], 1; // HERE",
        &format!("{own_word} ld.global.u32 %r0, [%d0+4];\nst.global.u32 [%d0], %r0; // HERE"),
    ] {
        check_with(1, body, &[Race], |test| Test { blocks: 9, ..test });
    }
    let in_place = "mad.wide.u32 %d0, %b, 1, %out; ld.global.u8 %r0, [%d0]; ld.global.u32 %r1, [%in+4];
        add.u32 %r0, %r0, %r1; st.global.u8 [%d0], %r0; st.global.u8 [%d0], %r0;";
    assert_eq!(Test { blocks: 4, ..Test::new(1, in_place) }.output(1), [0x0101_0101]);
}

#[test]
fn the_last_block_to_finish_may_read_the_others_results() {
    let body = "mad.wide.u32 %d0, %b, 4, %out; st.global.u32 [%d0+8], %b; fence.acq_rel.gpu;
        atom.global.add.u32 %r0, [%out+4], 1; setp.ne.u32 %p0, %r0, 9; @%p0 ret;
        mov.u32 %r1, 0; mov.u32 %r2, 0;
        next: mad.wide.u32 %d0, %r2, 4, %out; ld.global.u32 %r3, [%d0+8]; add.u32 %r1, %r1, %r3;
        add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r2, 10; @%p0 bra next;
        st.global.u32 [%out], %r1;";
    assert_eq!(Test { blocks: 10, ..Test::new(1, body) }.output(1), [45]);
}

#[test]
fn a_launch_beyond_the_limits() {
    let mut gpu = thor(0);
    let (launch, _) = Test::new(128, "st.shared.u32 [%my_s], %t;").launch(&mut gpu);
    let dynamic_limit = 232_448 - 16_392;
    gpu.run(&Launch {
        dynamic_shared_bytes: dynamic_limit,
        grid: [20, 1, 1],
        is_cooperative: true,
        ..launch.clone()
    })
    .unwrap();
    for (launch, reason) in [
        (Launch { dynamic_shared_bytes: dynamic_limit + 1, ..launch.clone() }, "sm_110 gives a block 232448"),
        (
            Launch {
                dynamic_shared_bytes: dynamic_limit,
                grid: [21, 1, 1],
                is_cooperative: true,
                ..launch.clone()
            },
            "only 20",
        ),
        (Launch { block: [33, 32, 1], ..launch.clone() }, "1024 threads"),
        (Launch { block: [1, 1, 65], ..launch.clone() }, "the block is"),
        (Launch { grid: [1, 65_536, 1], ..launch.clone() }, "the grid is"),
        (Launch { grid: [0, 1, 1], ..launch.clone() }, "the grid is"),
    ] {
        let fault = gpu.run(&launch).unwrap_err();
        assert!(fault.kind == BeyondLimits && fault.to_string().contains(reason), "{fault}");
    }
}

#[test]
fn undefined_behaviour() {
    for body in [
        "setp.lt.u32 %p0, %t, 16; @%p0 bar.sync 0;".into(),
        "shfl.sync.idx.b32 %r0, %t, 0, 31, 0xffff;".into(),
        "setp.ge.u32 %p0, %t, 16; @%p0 ret; shfl.sync.bfly.b32 %r0, %t, 16, 31, -1;".into(),
        "@%leader ret; st.shared.u32 [%my_s], %t; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];"
            .into(),
        format!("{INIT} @%leader st.shared.u64 [barrier], 0; bar.sync 0; {WAIT}"),
        format!("{INIT} @%leader mbarrier.arrive.shared.b64 _, [barrier], 2;"),
        format!("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {ALLOCATE}"),
    ] {
        check(32, &format!("{body} // HERE"), Undefined);
    }
    check(32, "trap; // HERE", Trap);
}
