//! Loops and conditions that run in the kernel. Rust's own loops unroll at generation time.

use std::ops::Range;

use inkwell::basic_block::BasicBlock;

use super::value::Integer;
use super::{Emitter, Int, Operand, Raw, Value, built};

impl<'k> Emitter<'k> {
    /// Runs `body` for `start`, `start + step` and so on below `end`, threading `init` through it.
    pub fn fold<K>(
        self,
        range: Range<impl Operand<'k, Integer>>,
        step: impl Operand<'k, Integer>,
        init: &[Value<'k, K>],
        body: impl FnOnce(Int<'k>, &[Value<'k, K>]) -> Vec<Value<'k, K>>,
    ) -> Vec<Value<'k, K>> {
        let [start, end] = [range.start, range.end].map(|bound| bound.like(self.index(0)));
        self.repeat(start, |index| index.lt(end), |index| index + step, init, body)
    }

    pub fn each_by(
        self,
        range: Range<impl Operand<'k, Integer>>,
        step: impl Operand<'k, Integer>,
        body: impl FnOnce(Int<'k>),
    ) {
        self.fold::<Integer>(range, step, &[], without_state(body));
    }

    pub fn each(self, range: Range<impl Operand<'k, Integer>>, body: impl FnOnce(Int<'k>)) {
        self.each_by(range, 1, body);
    }

    /// Runs `body` with the index of each set bit, lowest first.
    pub fn each_bit(self, mask: Int<'k>, body: impl FnOnce(Int<'k>)) {
        self.fold_bits::<Integer>(mask, &[], without_state(body));
    }

    pub fn fold_bits<K>(
        self,
        mask: Int<'k>,
        init: &[Value<'k, K>],
        body: impl FnOnce(Int<'k>, &[Value<'k, K>]) -> Vec<Value<'k, K>>,
    ) -> Vec<Value<'k, K>> {
        self.repeat(
            mask,
            |rest| rest.ne(0),
            |rest| rest & (rest - 1),
            init,
            |rest, state| body(rest.lowest_bit(), state),
        )
    }

    /// Covers `range` with tiles: as many of `sizes[0]` as fit, then of `sizes[1]`, and so on.
    /// The last size should be 1.
    pub fn each_tile(self, range: Range<Int<'k>>, sizes: &[usize], body: impl Fn(Int<'k>, usize)) {
        let mut start = range.start;
        for &size in sizes {
            let end = range.end - (range.end - start) % size;
            self.each_by(start..end, size, |first| body(first, size));
            start = end;
        }
    }

    pub fn when(self, condition: Int<'k>, body: impl FnOnce()) {
        self.update_when::<Integer>(condition, &[], || {
            body();
            vec![]
        });
    }

    /// What `body` gives if the condition holds, or else `state`.
    pub fn update_when<K>(
        self,
        condition: Int<'k>,
        state: &[Value<'k, K>],
        body: impl FnOnce() -> Vec<Value<'k, K>>,
    ) -> Vec<Value<'k, K>> {
        let [then, after] =
            ["then", "after"].map(|name| self.context.append_basic_block(self.function, name));
        let before = self.builder.get_insert_block().expect("the builder is inside the kernel");
        built(self.builder.build_conditional_branch(condition.raw.into_int_value(), then, after));
        self.builder.position_at_end(then);
        let updated = body();
        let last = self.jump(after);
        self.builder.position_at_end(after);
        let join = |(old, new): (&Value<'k, K>, Value<'k, K>)| {
            let phi = built(self.builder.build_phi(old.raw.get_type(), ""));
            phi.add_incoming(&[(&old.raw, before), (&new.raw, last)]);
            self.wrap(phi.as_basic_value())
        };
        state.iter().zip(updated).map(join).collect()
    }

    fn repeat<K>(
        self,
        start: Int<'k>,
        goes_on: impl FnOnce(Int<'k>) -> Int<'k>,
        advance: impl FnOnce(Int<'k>) -> Int<'k>,
        init: &[Value<'k, K>],
        body: impl FnOnce(Int<'k>, &[Value<'k, K>]) -> Vec<Value<'k, K>>,
    ) -> Vec<Value<'k, K>> {
        let flatten = |counter: Int<'k>, state: &[Value<'k, K>]| -> Vec<Raw<'k>> {
            [counter.raw].into_iter().chain(state.iter().map(|value| value.raw)).collect()
        };
        let [head, inside, after] =
            ["loop", "body", "done"].map(|name| self.context.append_basic_block(self.function, name));
        let entry = self.jump(head);

        self.builder.position_at_end(head);
        let first = flatten(start, init);
        let phis: Vec<_> =
            first.iter().map(|value| built(self.builder.build_phi(value.get_type(), ""))).collect();
        let counter = self.wrap(phis[0].as_basic_value());
        let state: Vec<Value<K>> = phis[1..].iter().map(|phi| self.wrap(phi.as_basic_value())).collect();
        built(self.builder.build_conditional_branch(goes_on(counter).raw.into_int_value(), inside, after));

        self.builder.position_at_end(inside);
        let next_state = body(counter, &state);
        let next = flatten(advance(counter), &next_state);
        let latch = self.jump(head);
        for (index, phi) in phis.iter().enumerate() {
            phi.add_incoming(&[(&first[index], entry), (&next[index], latch)]);
        }

        self.builder.position_at_end(after);
        state
    }

    /// Ends the current block, and returns it.
    fn jump(self, to: BasicBlock<'k>) -> BasicBlock<'k> {
        built(self.builder.build_unconditional_branch(to));
        self.builder.get_insert_block().expect("the builder is inside the kernel")
    }
}

fn without_state<'k>(body: impl FnOnce(Int<'k>)) -> impl FnOnce(Int<'k>, &[Int<'k>]) -> Vec<Int<'k>> {
    |index, _| {
        body(index);
        vec![]
    }
}
