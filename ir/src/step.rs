//! One step: rows with parents, and the descriptor through which kernels see them.

use bytemuck::{Pod, Zeroable};

use crate::Extent;
use crate::image::ImageSize;
use crate::visits::{self, MAX_VISITS, Visit};

/// The most rows in one step. An artifact's plans may take fewer.
pub const MAX_ROWS: usize = 2048;
/// The most rows in a tree, so that a row's ancestors fit one 64-bit mask.
pub const MAX_TREE_ROWS: usize = 64;
/// The most rows of a step that may ask for logits.
pub const MAX_PICKED: usize = 64;
/// The most sequences in a forest: a step that several share. A forest has no more rows than a tree.
pub const MAX_SEGMENTS: usize = MAX_TREE_ROWS;
/// The longest accepted path that a step applies for the step before it.
pub const MAX_PENDING_ROWS: usize = 32;
pub const MAX_SNAPSHOTS: usize = 4;
/// One page of a KV cache holds this many positions.
pub const PAGE_TOKENS: usize = 64;

/// The results that a model's entry points return before their states, in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    /// The hidden vector of each row, which the MTP layer reads.
    Hidden,
    /// All the logits of each row that asked for them.
    Logits,
    /// The largest logits of each of those rows, with their tokens.
    Top,
}

impl Output {
    /// Its position among an entry point's results.
    pub const fn index(self) -> usize {
        self as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    pub token: u32,
    /// An earlier row of the step, or `None` for a row that follows the committed sequence.
    pub parent: Option<usize>,
    pub wants_logits: bool,
}

/// Asks a chain to leave the conv and recurrent states, as they are after one of its rows, in a slot.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Snapshot {
    pub row: u32,
    pub slot: u32,
}

/// The rows that one pass adds to one sequence. A row's position is `committed` plus its depth.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub rows: Vec<Row>,
    /// How many rows the sequence's state already holds.
    pub committed: usize,
    /// A tree leaves the committed state alone until a path is committed; a chain commits itself.
    pub is_tree: bool,
    pub snapshots: Vec<Snapshot>,
}

impl Step {
    /// A prefill chunk, or one row of plain decoding. At most the last row asks for logits.
    pub fn chain(committed: usize, tokens: &[u32], wants_logits: bool) -> Self {
        let mut step = Self::default();
        step.set_chain(committed, tokens, wants_logits);
        step
    }

    /// Does what [`Step::chain`] does, but reuses this step's storage.
    pub fn set_chain(&mut self, committed: usize, tokens: &[u32], wants_logits: bool) {
        self.rows.clear();
        self.rows.extend(tokens.iter().enumerate().map(|(index, &token)| Row {
            token,
            parent: index.checked_sub(1),
            wants_logits: wants_logits && index + 1 == tokens.len(),
        }));
        self.committed = committed;
        self.is_tree = false;
        self.snapshots.clear();
    }

    /// `row` and its ancestors, nearest first.
    pub fn lineage(&self, row: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(row), |&row| self.rows[row].parent)
    }

    /// The rows that ask for logits.
    pub fn picked(&self) -> impl Iterator<Item = usize> {
        (0..self.rows.len()).filter(|&row| self.rows[row].wants_logits)
    }

    /// The rows that a value has in this step.
    pub fn count(&self, extent: Extent) -> usize {
        extent.count(self.rows.len(), self.picked().count())
    }

    pub fn check(&self) -> Result<(), String> {
        let limit = if self.is_tree { MAX_TREE_ROWS } else { MAX_ROWS };
        if !(1..=limit).contains(&self.rows.len()) {
            return Err(format!("it has {} rows, and must have 1 to {limit}", self.rows.len()));
        }
        if self.picked().count() > MAX_PICKED {
            return Err(format!("at most {MAX_PICKED} rows may ask for logits"));
        }
        let most_snapshots = if self.is_tree { 0 } else { MAX_SNAPSHOTS };
        if self.snapshots.len() > most_snapshots
            || self.snapshots.iter().any(|snapshot| snapshot.row as usize >= self.rows.len())
        {
            return Err(format!(
                "only a chain takes snapshots, after at most {MAX_SNAPSHOTS} of its own rows"
            ));
        }
        for (index, row) in self.rows.iter().enumerate() {
            if row.parent.is_some_and(|parent| parent >= index) {
                return Err(format!("row {index} must come after its parent"));
            }
            if !self.is_tree && row.parent != index.checked_sub(1) {
                return Err(format!("row {index} of a chain must follow the row before it"));
            }
        }
        Ok(())
    }
}

/// A step as kernels read it. Compiled artifacts hold these offsets, so fields may only be appended.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Descriptor {
    pub row_count: u32,
    pub picked_count: u32,
    pub segment_count: u32,
    /// The kernels of format version 1 read [`Segment::accepted`] from here.
    pub accepted: u32,
    /// Byte offset from the descriptor to `segment_count` segments.
    pub segments: u64,
    /// For each row of a tree, a bit for itself and each ancestor.
    pub lineages: [u64; MAX_TREE_ROWS],
    pub tokens: [u32; MAX_ROWS],
    pub positions: [u32; MAX_ROWS],
    /// A row that follows the committed sequence has the parent -1.
    pub parents: [i32; MAX_ROWS],
    pub picked: [u32; MAX_PICKED],
    /// Each row's segment. A step with more rows than these has only one.
    pub segment_of_row: [u32; MAX_TREE_ROWS],
    /// The bytes from one segment to the next.
    pub segment_stride: u32,
    /// A GPU's log has two halves. This step writes this one, and reads pending rows from the other.
    pub log_half: u32,
    /// The order in which a GPU's recurrent kernels take the rows of a step that is no larger than a tree.
    pub visits: [Visit; MAX_VISITS],
    /// Byte offset from the descriptor to each row's [`crate::image::Coordinates`].
    pub coordinates: u32,
    /// In `encode`, the size in tokens of the image whose patches the rows are.
    pub image_height: u32,
    pub image_width: u32,
    pub reserved: u32,
}

// A kernel loads a visit as one vector.
const _: () = assert!(std::mem::offset_of!(Descriptor, visits).is_multiple_of(size_of::<Visit>()));

/// The rows of one sequence. Rows are numbered within the whole step, here and in the descriptor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Segment {
    pub first_row: u32,
    pub row_count: u32,
    pub is_tree: u32,
    /// Which copy of the conv and recurrent states the sequence uses.
    pub state_slot: u32,
    /// The KV index of position 0. Index i lies in the page table's page `i / PAGE_TOKENS`.
    pub first_kv_index: u32,
    /// The KV index of its first row. The others are written after that in their order, in a tree too.
    pub next_kv_index: u32,
    /// Byte offset from the descriptor to the page table, which has one `u32` a page.
    pub page_table: u64,
    pub snapshot_count: u32,
    /// For `commit`, the last row of a tree's accepted path.
    pub accepted: u32,
    pub snapshots: [Snapshot; MAX_SNAPSHOTS],
    /// The rows of the step before that were accepted, and that its slot still lacks.
    pub pending: u64,
    pub first_visit: u32,
    pub visit_count: u32,
    /// A GPU reads the recurrent state from this slot. Only for a chain may it differ from `state_slot`.
    pub source_slot: u32,
    pub reserved: u32,
}

impl Descriptor {
    /// Starts a step with no rows, whose segments will follow the descriptor.
    pub fn clear(&mut self) {
        self.row_count = 0;
        self.picked_count = 0;
        self.segment_count = 0;
        self.segments = size_of::<Self>() as u64;
        self.segment_stride = size_of::<Segment>() as u32;
    }

    /// Makes the rows the patches of an image. They belong to no sequence.
    pub fn describe_image(&mut self, size: ImageSize) {
        self.clear();
        self.row_count = size.patches() as u32;
        self.image_height = size.height as u32;
        self.image_width = size.width as u32;
    }

    /// Adds one sequence's rows, which passed [`Step::check`]. The segment that it returns still lacks
    /// its slot and its page table.
    pub fn push(&mut self, step: &Step, first_kv_index: usize) -> Segment {
        let first_row = self.row_count as usize;
        for (index, row) in (first_row..).zip(&step.rows) {
            let parent = row.parent.map(|parent| first_row + parent);
            self.tokens[index] = row.token;
            self.parents[index] = parent.map_or(-1, |parent| parent as i32);
            self.positions[index] = parent.map_or(step.committed as u32, |parent| self.positions[parent] + 1);
            if step.is_tree {
                self.lineages[index] = 1 << index | parent.map_or(0, |parent| self.lineages[parent]);
            }
            if index < MAX_TREE_ROWS {
                self.segment_of_row[index] = self.segment_count;
            }
            if row.wants_logits {
                self.picked[self.picked_count as usize] = index as u32;
                self.picked_count += 1;
            }
        }
        let first_visit = first_row + self.segment_count as usize;
        let has_visits = first_row + step.rows.len() <= MAX_TREE_ROWS;
        let visit_count =
            if has_visits { visits::plan(step, first_row, &mut self.visits[first_visit..]) } else { 0 };
        self.row_count += step.rows.len() as u32;
        self.segment_count += 1;
        self.accepted = self.row_count - 1;

        let mut segment = Segment {
            first_row: first_row as u32,
            row_count: step.rows.len() as u32,
            is_tree: step.is_tree.into(),
            first_kv_index: first_kv_index as u32,
            next_kv_index: (first_kv_index + step.committed) as u32,
            snapshot_count: step.snapshots.len() as u32,
            accepted: self.accepted,
            first_visit: first_visit as u32,
            visit_count: visit_count as u32,
            ..Segment::zeroed()
        };
        for (described, snapshot) in segment.snapshots.iter_mut().zip(&step.snapshots) {
            *described = Snapshot { row: segment.first_row + snapshot.row, slot: snapshot.slot };
        }
        segment
    }
}

/// One row of a `top` value: `k` token ids from the best down, their logits, then the log-sum-exp.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Top<'a> {
    pub tokens: &'a [u32],
    pub logits: &'a [f32],
    pub log_sum_exp: f32,
}

impl<'a> Top<'a> {
    pub fn from_words(words: &'a [f32]) -> Self {
        let k = words.len() / 2;
        Self {
            tokens: bytemuck::cast_slice(&words[..k]),
            logits: &words[k..2 * k],
            log_sum_exp: words[2 * k],
        }
    }
}
