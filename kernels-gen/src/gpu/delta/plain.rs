//! The two ops that have a recurrent state and nothing around it: `delta-rule` and `commit`.

use eitri_ir::operands::{commit, delta_rule};
use eitri_ir::{Signature, Type};

use super::log::{Log, Updates};
use super::rule::{Pending, Streams};
use super::state::{Matrices, tiles};
use crate::Checked;
use crate::gpu::ptx::{VECTOR_FLOATS, WARP};
use crate::gpu::{Bucket, Stage};

pub fn stage(signature: &Signature, bucket: Bucket) -> Checked<Stage> {
    use delta_rule::{BETA, DECAY, KEYS, QUERIES, STATE, VALUES};
    let shape = Matrices::of(&signature.inputs[STATE])?;
    let group = shape.heads / (signature.inputs[KEYS].width() / shape.key_dim);
    Ok(Stage::by_segments(shape.threads(), bucket, move |f, segment, thread| {
        let panel = shape.panel(f, STATE, segment, thread / WARP);
        let head = panel.head;
        let [queries, keys] =
            [QUERIES, KEYS].map(|input| f.input(input).floats().starting_at(head / group * shape.key_dim));
        let [values, out] =
            [f.input(VALUES), f.output(0)].map(|x| x.floats().starting_at(head * shape.value_dim));
        let [decays, betas] = [DECAY, BETA].map(|input| f.input(input).floats().starting_at(head));
        let log = Log::of_step(f, STATE, shape);
        let logged = log.updates(head, head);
        let updates = Updates { keys, decays, corrections: logged.corrections };
        let pending = Pending {
            rows: segment.pending(),
            updates: Log::of_step_before(f, STATE, shape).updates(head, head),
        };
        let streams = Streams {
            queries,
            values,
            betas,
            overlaps: None,
            updates,
            out,
            inputs_are_in_shared_memory: false,
        };
        panel.run(streams, pending, |_| {});

        let column = f.lane * VECTOR_FLOATS;
        f.k.when(segment.is_tree() & panel.first_column.eq(0) & column.lt(shape.key_dim), || {
            f.k.each(segment.rows(), |row| {
                logged.keys.at(row, column).store(keys.at(row, column).floats(VECTOR_FLOATS));
                f.k.when(f.lane.eq(0), || log.note(head, row, decays.at(row, 0).floats(1), head));
            });
        });
    }))
}

pub fn commit_stage(state: &Type, bucket: Bucket) -> Checked<Stage> {
    let shape = Matrices::of(state)?;
    Ok(Stage::by_trees(shape.threads(), bucket, move |f, tree, thread| {
        let panel = shape.panel(f, commit::STATE, tree, thread / WARP);
        let log = Log::of_step(f, commit::STATE, shape);
        let updates = log.updates(panel.head, log.key_owner(panel.head, tree.accepted()));
        let state = panel.replay(&panel.load(), f.step.lineage(tree.accepted()), updates);
        panel.store(tree.state_slot(), tiles(&state));
    }))
}
