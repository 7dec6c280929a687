//! The router: a warp chooses each row's experts, and then one block groups the choices by expert.
//!
//! The order within a group depends on timing. No result does, since a matmul's rows do not meet.

use eitri_ir::Signature;
use eitri_ir::layout::routes::RouteLayout;

use super::frame::Frame;
use super::ptx::{self, WARP};
use super::top_k::Rank;
use super::{Bucket, Stage, Stages};
use crate::Checked;
use crate::emit::{Int, Ptr};
use crate::math::exp;
use crate::routes::{Choice, Group, Routes, route_layout};

const THREADS: usize = 512;
const WARPS: usize = THREADS / WARP;
/// The result's argument follows the logits'.
const ROUTES: usize = 1;

pub fn stages(signature: &Signature, bucket: Bucket) -> Checked<Stages> {
    let layout = route_layout(&signature.outputs[0], bucket.max_rows)?;
    let counter_bytes = layout.experts.next_multiple_of(WARP) * size_of::<u32>();
    // With few rows, a second launch would take longer than one block does over all of them.
    if !bucket.is_prefill() {
        let whole = Stage::new(1, THREADS, move |f| {
            f.each_task(1, |_| {
                f.spread_warps(f.rows, |row| choose(f, layout, row));
                group(f, layout);
            });
        });
        return Ok((vec![whole.with_shared(counter_bytes)], 0));
    }
    let choose = Stage::new(bucket.max_rows / WARPS, THREADS, move |f| {
        f.k.each_by(f.block * WARPS + f.warp..f.rows, f.blocks * WARPS, |row| choose(f, layout, row));
    });
    let group = Stage::new(1, THREADS, move |f| f.each_task(1, |_| group(f, layout)));
    Ok((vec![choose, group.with_shared(counter_bytes).named("group")], 0))
}

/// Each lane keeps its share of the logits in registers, and ends with the choice of its own rank.
fn choose<'k>(f: &Frame<'k>, layout: RouteLayout, row: Int<'k>) {
    let k = f.k;
    let RouteLayout { experts, chosen, .. } = layout;
    let lowest = Rank::lowest(f).0;
    let load = |first: usize| {
        let expert = f.lane + first;
        let logit = f.input(0).numbers(row, expert.min(experts - 1), 1);
        expert.lt(experts).select(Rank::of(logit, expert).0, lowest)
    };
    let start: Vec<Int> = [lowest].into_iter().chain((0..experts).step_by(WARP).map(load)).collect();
    let own = Rank(
        k.fold(0..chosen, 1, &start, |rank, state| {
            let (own, left) = (state[0], &state[1..]);
            let best = Rank(left.iter().copied().fold(lowest, Int::max)).greatest_in_warp().0;
            let still_left = left.iter().map(|&candidate| candidate.eq(best).select(lowest, candidate));
            [f.lane.eq(rank).select(best, own)].into_iter().chain(still_left).collect()
        })[0],
    );

    let is_chosen = f.lane.lt(chosen);
    let greatest = ptx::of_lane(own.logit().as_ints(32), k.index(0)).as_floats();
    let power = is_chosen.select(exp(own.logit() - greatest), 0.0);
    let total = ptx::across(f.lane, WARP, power, |a, b| a + b);
    let routes = Routes::at(f.pointer(ROUTES), layout);
    k.when(is_chosen, || {
        routes.expert(row, f.lane).store(own.id());
        routes.weight(row, f.lane).store(power / total);
    });
    ptx::sync_warp(k);
}

/// A counting sort. Shared memory holds each expert's count, and then the place of its next choice.
fn group(f: &Frame, layout: RouteLayout) {
    let routes = Routes::at(f.pointer(ROUTES), layout);
    f.spread(layout.experts.next_multiple_of(WARP), |expert| f.shared.words(expert).store(f.k.index(0)));
    f.sync();
    count_choices(f, layout, |_, _| ());
    f.sync();
    f.k.when(f.warp.eq(0), || list_groups(f, layout));
    f.sync();
    count_choices(f, layout, |place, choice| routes.set_sorted(place, choice));
}

/// Adds one to its expert's counter for each choice, and has `visit` see the count before.
fn count_choices<'k>(f: &Frame<'k>, layout: RouteLayout, visit: impl FnOnce(Int<'k>, Choice<'k>)) {
    f.spread(f.rows * layout.chosen, |index| {
        let choice = Choice { row: index / layout.chosen, rank: index % layout.chosen };
        let expert = Routes::at(f.pointer(ROUTES), layout).expert(choice.row, choice.rank).index();
        visit(ptx::count_up(f.shared.words(expert)), choice);
    });
}

/// Each lane of one warp takes a run of experts. One with more rows than a matmul's tile gets several groups.
fn list_groups<'k>(f: &Frame<'k>, layout: RouteLayout) {
    let k = f.k;
    let routes = Routes::at(f.pointer(ROUTES), layout);
    let most_rows = layout.gpu_group_rows();
    let run = layout.experts.div_ceil(WARP);
    let own = f.lane * run..(f.lane + 1) * run;
    let counter = |expert: Int<'k>| -> Ptr<'k> { f.shared.words(expert) };
    let totals = k.fold(own.clone(), 1, &[k.index(0); 2], |expert, totals| {
        let rows = counter(expert).index();
        vec![totals[0] + rows.div_ceil(most_rows), totals[1] + rows]
    });
    let starts = [totals[0], totals[1]].map(|total| sum_of_lower_lanes(f, total));
    let ends = k.fold(own, 1, &starts, |expert, starts| {
        let [first_group, first] = [starts[0], starts[1]];
        let rows = counter(expert).index();
        counter(expert).store(first);
        k.each_by(k.index(0)..rows, most_rows, |done| {
            let group = Group { expert, first: first + done, rows: (rows - done).min(most_rows) };
            routes.set_group(first_group + done / most_rows, group);
        });
        vec![first_group + rows.div_ceil(most_rows), first + rows]
    });
    k.when(f.lane.eq(WARP - 1), || routes.group_count().store(ends[0]));
}

fn sum_of_lower_lanes<'k>(f: &Frame<'k>, own: Int<'k>) -> Int<'k> {
    let with_own = (0..WARP.ilog2()).fold(own, |sum, bit| {
        let distance: usize = 1 << bit;
        let lower = ptx::of_lane(sum, (f.lane - distance).max(0));
        f.lane.ge(distance).select(sum + lower, sum)
    });
    with_own - own
}
