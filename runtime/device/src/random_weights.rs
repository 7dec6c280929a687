//! Random weights for an artifact that has none, so that its steps can be timed.
//!
//! The host packs one tile of each kind of weight, and the device repeats it. Every matrix then has valid numbers
//! of the usual size, at its own addresses.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use eitri_ir::artifact::{Arg, Launch, Manifest, Span};
use eitri_ir::layout::Packed;
use eitri_ir::tensor::RandomWeights;

pub struct RandomFills {
    pub len: usize,
    /// They are done in order.
    pub fills: Vec<Fill>,
}

pub enum Fill {
    Bytes { to: usize, bytes: Vec<u8> },
    Copy { to: usize, from: usize, len: usize },
}

/// A kernel, and the position of one of its arguments.
type Parameter = (usize, usize);

impl RandomFills {
    pub fn of(manifest: &Manifest) -> Result<Self> {
        let packings = packings(manifest);
        let mut spans: BTreeMap<usize, &Packed> = BTreeMap::new();
        for (parameter, span) in manifest.launches().flat_map(weight_arguments) {
            let packed = packings.get(&parameter).filter(|packed| packed.bytes() == span.len);
            spans.insert(
                span.offset,
                packed.context("the artifact does not say how to pack its weights; compile it again")?,
            );
        }
        let mut weights = Self { len: manifest.weight_bytes(), fills: vec![] };
        let mut first_offsets: HashMap<&Packed, usize> = HashMap::new();
        for (to, packed) in spans {
            match *first_offsets.entry(packed).or_insert(to) {
                from if from == to => weights.make(to, packed)?,
                from => weights.fills.push(Fill::Copy { to, from, len: packed.bytes() }),
            }
        }
        Ok(weights)
    }

    fn make(&mut self, offset: usize, packed: &Packed) -> Result<()> {
        let sample = packed.parts()[0].sample();
        let mut bytes = vec![];
        sample.layout.write(&sample.tensors(&RandomWeights(offset as u64))?, &mut bytes)?;
        let (header, rest) = bytes.split_at(sample.layout.header_bytes());
        let header_bytes = packed.layout.header_bytes();
        self.repeat(header, Span { offset, len: header_bytes });
        self.repeat(rest, Span { offset: offset + header_bytes, len: packed.layout.bytes() - header_bytes });
        self.extend(Span { offset, len: packed.bytes() }, packed.layout.bytes());
        Ok(())
    }

    fn repeat(&mut self, pattern: &[u8], span: Span) {
        let done = pattern.len().min(span.len);
        self.fills.push(Fill::Bytes { to: span.offset, bytes: pattern[..done].to_vec() });
        self.extend(span, done);
    }

    /// Repeats the first `done` bytes of a span over the rest. Each copy doubles what has been filled.
    fn extend(&mut self, Span { offset, len }: Span, mut done: usize) {
        while done < len {
            self.fills.push(Fill::Copy { to: offset + done, from: offset, len: done.min(len - done) });
            done *= 2;
        }
    }
}

/// The checks launch the same kernels as the model, and say how their weights are packed.
fn packings(manifest: &Manifest) -> HashMap<Parameter, &Packed> {
    let mut packings = HashMap::new();
    for check in &manifest.checks {
        for (parameter, span) in check.entry.launches().flat_map(weight_arguments) {
            if let Some((_, packed)) = check.weights.iter().find(|(own, _)| *own == span) {
                packings.insert(parameter, packed);
            }
        }
    }
    packings
}

fn weight_arguments(launch: &Launch) -> impl Iterator<Item = (Parameter, Span)> {
    launch.args.iter().enumerate().filter_map(|(position, arg)| match *arg {
        Arg::Weights(span) => Some(((launch.kernel, position), span)),
        _ => None,
    })
}
