//! What the simulator reports.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    OutOfBounds,
    Misaligned,
    Unwritten,
    Race,
    NotWaitedFor,
    MissingProxyFence,
    Deadlock,
    SpinsOnAnotherBlock,
    LeakedTensorMemory,
    BeyondLimits,
    /// An operand or a use that the ISA leaves undefined.
    Undefined,
    /// The PTX may be valid, but the simulator does not implement it.
    Unsupported,
    Trap,
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OutOfBounds => "out-of-bounds access",
            Self::Misaligned => "misaligned access",
            Self::Unwritten => "use of memory that nothing wrote",
            Self::Race => "race",
            Self::NotWaitedFor => "asynchronous work not waited for",
            Self::MissingProxyFence => "missing proxy fence",
            Self::Deadlock => "deadlock",
            Self::SpinsOnAnotherBlock => "spin on another block",
            Self::LeakedTensorMemory => "leaked tensor memory",
            Self::BeyondLimits => "launch beyond the limits",
            Self::Undefined => "undefined behaviour",
            Self::Unsupported => "not simulated",
            Self::Trap => "trap",
        })
    }
}

/// What went wrong, before it is known where.
#[derive(Debug, thiserror::Error)]
#[error("{kind}: {detail}")]
pub struct Problem {
    pub kind: FaultKind,
    pub detail: String,
    /// The thread's index in its block. By default it is the instruction's first.
    pub(crate) thread: Option<usize>,
    /// By default this is the line of the instruction that is running.
    pub(crate) line: Option<u32>,
}

/// The problem is boxed, because results are on every hot path.
pub type Checked<T> = Result<T, Box<Problem>>;

impl FaultKind {
    #[cold]
    pub(crate) fn because(self, detail: impl Into<String>) -> Box<Problem> {
        Box::new(Problem { kind: self, detail: detail.into(), thread: None, line: None })
    }
}

impl Problem {
    pub(crate) fn by(mut self: Box<Self>, thread: usize) -> Box<Self> {
        self.thread.get_or_insert(thread);
        self
    }

    pub(crate) fn at(mut self: Box<Self>, line: u32) -> Box<Self> {
        self.line.get_or_insert(line);
        self
    }
}

/// Returns a problem of this kind unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($detail:tt)*) => {
        if !$condition {
            return Err($crate::fault::FaultKind::$kind.because(format!($($detail)*)));
        }
    };
}
pub(crate) use require;

#[derive(Clone, Debug, thiserror::Error)]
pub struct Fault {
    pub kind: FaultKind,
    pub kernel: String,
    pub line: u32,
    /// The text of that line.
    pub source_line: String,
    /// The block and the thread, unless the launch itself was refused.
    pub place: Option<[[u32; 3]; 2]>,
    pub detail: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in kernel `{}` at PTX line {}", self.kind, self.kernel, self.line)?;
        if let Some([[bx, by, bz], [x, y, z]]) = self.place {
            write!(f, ", block ({bx}, {by}, {bz}), thread ({x}, {y}, {z})")?;
        }
        write!(f, ": {}\n  {} | {}", self.detail, self.line, self.source_line)
    }
}
