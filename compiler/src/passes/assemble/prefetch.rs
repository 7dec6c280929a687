//! Gives each launch that would leave memory idle a span of later weights to bring into the L2 cache.

use std::collections::HashMap;

use eitri_ir::artifact::{Launch, Span};
use eitri_kernels_gen::Prefetch;

use super::weights::ALIGNMENT;

/// Stripes go to the largest matrix of this many. Later ones would have to stay in the cache too long.
const MATRICES_AHEAD: usize = 2;

/// `wishes` has one item for each launch. Nothing asks for `stacks`, since it is not known which experts are needed.
pub fn assign(launches: &mut [Launch], wishes: &[Option<Prefetch>], stacks: &[Span], is_prefill: bool) {
    // A prefill's activations would push out weights that had to wait for another matmul.
    let matrices_ahead = if is_prefill { 1 } else { MATRICES_AHEAD };
    let next_bytes =
        |wish: &Option<Prefetch>| if let Some(Prefetch::Next(bytes)) = *wish { bytes } else { 0 };
    let most_next_bytes = wishes.iter().map(next_bytes).max().unwrap_or(0);
    // For each matrix, how far earlier launches have asked. The matmul before it asks for its start.
    let mut asked: HashMap<usize, usize> = HashMap::new();
    for (index, wish) in wishes.iter().enumerate() {
        let own: Vec<Span> = launches[index].weights().collect();
        let later = launches[index + 1..].iter().flat_map(Launch::weights);
        let later = later.filter(|span| !own.contains(span) && !stacks.contains(span));
        let span = match *wish {
            None => continue,
            // A mixer's first loads would wait behind a long request, and it has time for its own.
            Some(Prefetch::Next(bytes)) if fills_the_cache(&wishes[index + 1..], bytes) => {
                run_of(later, bytes / 2)
            }
            Some(Prefetch::Next(bytes)) => run_of(later, bytes),
            Some(Prefetch::Stripes(bytes)) => {
                largest_matrix(later, matrices_ahead, most_next_bytes).map(|matrix| {
                    let start = asked.entry(matrix.offset).or_insert(most_next_bytes);
                    let span = Span { offset: matrix.offset + *start, len: bytes.min(matrix.len - *start) };
                    *start += span.len;
                    span
                })
            }
        };
        launches[index].prefetch = Some(span.unwrap_or(Span { offset: 0, len: 0 }));
    }
}

/// Whether the launches up to the next matmul ask for much more than `bytes` by themselves.
fn fills_the_cache(wishes: &[Option<Prefetch>], bytes: usize) -> bool {
    let stripes = |wish: &Prefetch| if let Prefetch::Stripes(bytes) = *wish { Some(bytes) } else { None };
    wishes.iter().flatten().map_while(stripes).sum::<usize>() > 2 * bytes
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

/// The largest of the first `count`. Only weights of more than `least_bytes` count as matrices.
fn largest_matrix(later: impl Iterator<Item = Span>, count: usize, least_bytes: usize) -> Option<Span> {
    let mut matrices: Vec<Span> = vec![];
    for span in later.filter(|span| span.len > least_bytes) {
        if matrices.len() < count && !matrices.contains(&span) {
            matrices.push(span);
        }
    }
    matrices.into_iter().max_by_key(|span| span.len)
}
