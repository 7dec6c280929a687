//! The router: each row chooses its experts, and then one task groups the choices by expert.

use eitri_ir::layout::routes::RouteLayout;
use eitri_ir::number::BLOCK;
use eitri_ir::{Extent, Signature};

use super::frame::{Frame, by_parts, by_rows};
use super::top_k::{first_where, numbered};
use super::{Checked, Stage};
use crate::emit::{Float, Int};
use crate::math::{exp, reordered};
use crate::routes::{Choice, Group, Routes, route_layout};

/// The result's argument follows the logits'.
const ROUTES: usize = 1;

pub fn stages(signature: &Signature, max_rows: usize) -> Checked<(Vec<Stage>, usize)> {
    let layout = route_layout(&signature.outputs[0], max_rows)?;
    let choose = Stage::new(by_rows(Extent::Rows), move |f| f.each_row(|row| choose(f, layout, row)));
    let group = Stage::new(by_parts(1), move |f| group(f, layout));
    let scratch_bytes = layout.experts.next_multiple_of(BLOCK) * size_of::<u32>();
    Ok((vec![choose.with_scratch(scratch_bytes), group.with_scratch(scratch_bytes).named("group")], 0))
}

/// Logits are compared as integers, so that a row has distinct experts even if they are NaN.
fn choose<'k>(f: &Frame<'k>, layout: RouteLayout, row: Int<'k>) {
    let k = f.k;
    let RouteLayout { experts, chosen, .. } = layout;
    let routes = Routes::at(f.pointer(ROUTES), layout);
    let logits = f.input(0);
    let keys = f.scratch;
    let taken = k.int(32, i32::MIN.into());
    k.each_by(0..experts, BLOCK, |first| {
        let own = reordered(logits.load(row, first).as_ints(32)).max(taken + 1);
        keys.words(first).store(numbered(first, BLOCK).lt(experts).select(own, taken));
    });
    k.each(0..chosen, |rank| {
        let best = k.fold(0..experts, BLOCK, &[taken.splat(BLOCK)], |first, best| {
            vec![keys.words(first).ints(32, BLOCK).max(best[0])]
        })[0]
            .reduce(Int::max);
        let expert = k.fold(0..experts, BLOCK, &[k.int(32, experts as i64)], |first, least| {
            let is_best = keys.words(first).ints(32, BLOCK).eq(best);
            vec![first_where(is_best, numbered(first, BLOCK), experts).min(least[0])]
        })[0];
        keys.words(expert.zero_extend(64)).store(taken);
        routes.expert(row, rank).store(expert);
    });

    let logit = |rank: usize| logits.at(row, routes.expert(row, rank).index()).floats(1);
    let powers: Vec<Float> = (0..chosen).map(|rank| exp(logit(rank) - logit(0))).collect();
    let total = powers[1..].iter().fold(powers[0], |total, &power| total + power);
    for (rank, &power) in powers.iter().enumerate() {
        routes.weight(row, rank).store(power / total);
    }
}

/// A counting sort. Scratch holds each expert's count, and then the place of its next choice.
fn group(f: &Frame, layout: RouteLayout) {
    let k = f.k;
    let routes = Routes::at(f.pointer(ROUTES), layout);
    k.each(0..layout.experts, |expert| f.scratch.words(expert).store(k.int(32, 0)));
    count_choices(f, layout, routes, |_, _| ());
    let totals = k.fold(0..layout.experts, 1, &[k.index(0); 2], |expert, totals| {
        let [groups, first] = [totals[0], totals[1]];
        let rows = f.scratch.words(expert).index();
        f.scratch.words(expert).store(first.truncate(32));
        k.when(rows.gt(0), || routes.set_group(groups, Group { expert, first, rows }));
        vec![groups + rows.min(1), first + rows]
    });
    routes.group_count().store(totals[0].truncate(32));
    count_choices(f, layout, routes, |place, choice| routes.set_sorted(place, choice));
}

/// Adds one to its expert's counter for each choice, and has `visit` see the count before.
fn count_choices<'k>(
    f: &Frame<'k>,
    layout: RouteLayout,
    routes: Routes<'k>,
    visit: impl FnOnce(Int<'k>, Choice<'k>),
) {
    f.each_row(|row| {
        f.k.each(0..layout.chosen, |rank| {
            let counter = f.scratch.words(routes.expert(row, rank).index());
            let before = counter.index();
            counter.store((before + 1).truncate(32));
            visit(before, Choice { row, rank });
        });
    });
}
