//! What instructions act on: the state of a warp, of its block and of the whole grid.

mod barriers;
mod block;
mod context;
mod grid;
mod groups;
mod mbarriers;

pub use barriers::{Arrival, Reduction, Tally};
pub use block::BlockState;
pub use context::{COOPERATE, Context, Flow, Lanes, Register, Wait};
pub use grid::GridState;
pub use mbarriers::{Mbarrier, Signal};
