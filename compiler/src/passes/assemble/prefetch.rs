//! Gives each launch that would leave memory idle a span of later weights to bring into the L2 cache.

use std::collections::HashMap;

use eitri_ir::artifact::{Arg, Launch, Span};
use eitri_kernels_gen::Prefetch;

use super::weights::ALIGNMENT;

/// Stripes go to the largest matrix of this many. Later ones would have to stay in the cache too long.
const MATRICES_AHEAD: usize = 2;

/// `wishes` has one item for each launch.
pub fn assign(launches: &mut [Launch], wishes: &[Option<Prefetch>]) {
    let next_bytes =
        |wish: &Option<Prefetch>| if let Some(Prefetch::Next(bytes)) = *wish { bytes } else { 0 };
    let most_next_bytes = wishes.iter().map(next_bytes).max().unwrap_or(0);
    // For each matrix, how far earlier launches have asked. The matmul before it asks for its start.
    let mut asked: HashMap<usize, usize> = HashMap::new();
    for (index, wish) in wishes.iter().enumerate() {
        let own: Vec<Span> = weights_of(&launches[index..=index]).collect();
        let later = weights_of(&launches[index + 1..]).filter(|span| !own.contains(span));
        let span = match *wish {
            None => continue,
            Some(Prefetch::Next(bytes)) => run_of(later, bytes),
            Some(Prefetch::Stripes(bytes)) => largest_matrix(later, most_next_bytes).map(|matrix| {
                let start = asked.entry(matrix.offset).or_insert(most_next_bytes);
                let span = Span { offset: matrix.offset + *start, len: bytes.min(matrix.len - *start) };
                *start += span.len;
                span
            }),
        };
        launches[index].prefetch = Some(span.unwrap_or(Span { offset: 0, len: 0 }));
    }
}

fn weights_of(launches: &[Launch]) -> impl Iterator<Item = Span> {
    let args = launches.iter().flat_map(|launch| &launch.args);
    args.filter_map(|arg| if let Arg::Weights(span) = *arg { Some(span) } else { None })
}

/// Weights lie in the order of their first use, so those that are needed next are mostly one run. One that is
/// shared, such as a constant, lies elsewhere.
fn run_of(later: impl Iterator<Item = Span>, bytes: usize) -> Option<Span> {
    let mut run: Option<Span> = None;
    for span in later {
        let run = run.get_or_insert(span);
        let end = run.offset + run.len;
        if span.offset == end.next_multiple_of(ALIGNMENT) {
            run.len = span.offset + span.len - run.offset;
        }
        if run.len >= bytes {
            break;
        }
    }
    run.map(|run| Span { len: run.len.min(bytes) / ALIGNMENT * ALIGNMENT, ..run })
}

/// Only weights of more than `least_bytes` count as matrices.
fn largest_matrix(later: impl Iterator<Item = Span>, least_bytes: usize) -> Option<Span> {
    let mut matrices: Vec<Span> = vec![];
    for span in later.filter(|span| span.len > least_bytes) {
        if matrices.len() < MATRICES_AHEAD && !matrices.contains(&span) {
            matrices.push(span);
        }
    }
    matrices.into_iter().max_by_key(|span| span.len)
}
