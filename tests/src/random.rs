//! Seeded weights, inputs and steps.

use std::hash::{DefaultHasher, Hash, Hasher};

use eitri_ir::interp::Rows;
use eitri_ir::step::{MAX_PICKED, Row, Step};
use eitri_ir::tensor::{SourceTensor, WeightError, Weights};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// A matrix with this name is the identity. It lets a test read what an op rounded.
pub const IDENTITY: &str = "identity";

pub fn seeded(seed: impl Hash) -> StdRng {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    StdRng::seed_from_u64(hasher.finish())
}

/// Numbers are mostly within ±1, with a few larger, so that block scales vary.
fn number(random: &mut StdRng) -> f32 {
    random.random_range(-1.0..1.0) * if random.random_bool(0.05) { 4.0 } else { 1.0 }
}

pub fn rows(random: &mut StdRng, count: usize, width: usize) -> Rows {
    (0..count).map(|_| (0..width).map(|_| number(random)).collect()).collect()
}

/// A source that makes up a tensor of any name and shape.
pub struct RandomWeights;

impl Weights for RandomWeights {
    fn find(&self, name: &str, ty: &eitri_ir::Type) -> Result<SourceTensor<'_>, WeightError> {
        let shape = &ty.shape()[..];
        let mut random = seeded(name);
        let len = shape.iter().product::<usize>();
        let values: Vec<f32> = match *shape {
            [size, _] if name.starts_with(IDENTITY) => {
                (0..len).map(|index| f32::from(index % (size + 1) == 0)).collect()
            }
            [_, depth] => (0..len).map(|_| number(&mut random) / (depth as f32).sqrt()).collect(),
            _ => (0..len).map(|_| number(&mut random)).collect(),
        };
        Ok(SourceTensor::from_f32(&values))
    }
}

/// A step in which some rows, always the last, ask for logits. A tree has long and short branches.
pub fn step(random: &mut StdRng, committed: usize, rows: usize, is_tree: bool, vocabulary: u32) -> Step {
    let row = |index: usize| {
        let branches = is_tree && random.random_bool(0.25);
        let parent = if branches { random.random_range(0..=index) } else { index }.checked_sub(1);
        let wants_logits = index + 1 == rows || (index + MAX_PICKED >= rows && random.random_bool(0.5));
        Row { token: random.random_range(0..vocabulary), parent, wants_logits }
    };
    Step { rows: (0..rows).map(row).collect(), committed, is_tree, snapshots: vec![] }
}
