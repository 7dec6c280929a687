//! The types of values, and their spelling in IR text.

use std::fmt;
use std::str::FromStr;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};

use crate::image::GROUP_PATCHES;
use crate::number::{BLOCK, GROUP};
use crate::step::MAX_PICKED;

/// The set of numbers that a value may hold. How they lie in memory is up to the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    F32,
    Bf16,
    F16,
    E4m3,
    /// E4M3 elements, and an f32 scale for the tensor, or for each row of a weight.
    Fp8,
    /// A matrix of E4M3 elements, with an f32 scale for each square block.
    #[serde(rename = "block-fp8")]
    BlockFp8,
    /// Integers within ±127, with an f32 scale for each block of activations, or row of a weight.
    Int8,
    /// Activations like `Int8`, with one scale for each group of four blocks.
    Int8x64,
    /// E2M1 elements, an E4M3 scale for each block and an f32 scale for the tensor.
    Nvfp4,
}

impl Format {
    pub fn element_bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::Bf16 | Self::F16 => 16,
            Self::E4m3 | Self::Fp8 | Self::BlockFp8 | Self::Int8 | Self::Int8x64 => 8,
            Self::Nvfp4 => 4,
        }
    }

    /// The size of `count` elements, without their scales.
    pub fn element_bytes(self, count: usize) -> usize {
        count * self.element_bits() / 8
    }

    /// Bits per element, block scales included.
    pub fn bits(self) -> f64 {
        let scale_bits = match self {
            Self::Int8 | Self::Int8x64 => 32.0,
            Self::Nvfp4 => 8.0,
            _ => 0.0,
        };
        self.element_bits() as f64 + scale_bits / self.scaled_run() as f64
    }

    pub fn has_blocks(self) -> bool {
        self.scaled_run() > 1
    }

    /// So many consecutive activations share a scale.
    pub fn scaled_run(self) -> usize {
        match self {
            Self::Int8 | Self::Nvfp4 => BLOCK,
            Self::Int8x64 => GROUP,
            _ => 1,
        }
    }

    /// Whether an op that rounds to this format takes a tensor scale as its last input.
    pub fn has_tensor_scale(self) -> bool {
        matches!(self, Self::Fp8 | Self::Nvfp4)
    }
}

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    /// The value has every row of the step.
    Rows,
    /// The value has only the rows that ask for logits.
    Picked,
    /// The rows are an image's patches, and the value has one row for each group of them.
    Groups,
}

impl Extent {
    /// The most rows that a value has in steps of up to `max_rows`.
    pub fn most_rows(self, max_rows: usize) -> usize {
        self.count(max_rows, max_rows.min(MAX_PICKED))
    }

    /// The rows that a value has in a step of `rows`, of which `picked` ask for logits.
    pub fn count(self, rows: usize, picked: usize) -> usize {
        match self {
            Self::Rows => rows,
            Self::Picked => picked,
            Self::Groups => rows / GROUP_PATCHES,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Type {
    /// The token id of each row.
    Tokens,
    /// Activations: `width` numbers a row.
    Rows { format: Format, extent: Extent, width: usize },
    /// Numbers known at compile time.
    Weight { format: Format, shape: Vec<usize> },
    /// For each picked row, the `k` best tokens with their logits, and the log-sum-exp of all.
    Top { k: usize },
    /// For each row, the `chosen` best of so many experts, with their weights.
    Routes { experts: usize, chosen: usize },
    /// The keys and values of every position so far.
    Kv { format: Format, heads: usize, dim: usize },
    /// The last `taps - 1` inputs of a causal convolution.
    Conv { channels: usize, taps: usize },
    /// One `key_dim` x `value_dim` matrix a head.
    Recurrent { heads: usize, key_dim: usize, value_dim: usize },
}

impl Type {
    /// Unrounded activations for every row.
    pub fn rows(width: usize) -> Self {
        Self::Rows { format: Format::F32, extent: Extent::Rows, width }
    }

    pub fn is_state(&self) -> bool {
        matches!(self, Self::Kv { .. } | Self::Conv { .. } | Self::Recurrent { .. })
    }

    pub fn format(&self) -> Format {
        match *self {
            Self::Rows { format, .. } | Self::Weight { format, .. } | Self::Kv { format, .. } => format,
            _ => Format::F32,
        }
    }

    /// The same shape in another format; types that have no format stay as they are.
    pub fn with_format(&self, new: Format) -> Self {
        let mut ty = self.clone();
        if let Self::Rows { format, .. } | Self::Weight { format, .. } | Self::Kv { format, .. } = &mut ty {
            *format = new;
        }
        ty
    }

    pub fn extent(&self) -> Extent {
        match *self {
            Self::Rows { extent, .. } => extent,
            Self::Top { .. } => Extent::Picked,
            _ => Extent::Rows,
        }
    }

    /// The dimensions that are known at compile time.
    pub fn shape(&self) -> Vec<usize> {
        match *self {
            Self::Tokens => vec![],
            Self::Rows { width, .. } => vec![width],
            Self::Weight { ref shape, .. } => shape.clone(),
            Self::Top { k } => vec![k],
            Self::Routes { experts, chosen } => vec![experts, chosen],
            Self::Kv { heads, dim, .. } => vec![heads, dim],
            Self::Conv { channels, taps } => vec![channels, taps],
            Self::Recurrent { heads, key_dim, value_dim } => vec![heads, key_dim, value_dim],
        }
    }

    /// The last dimension: an activation's width, a matrix's inputs, a head's size.
    pub fn width(&self) -> usize {
        self.shape().last().copied().unwrap_or(1)
    }

    /// The numbers in one row, if this is a type that steps compute anew.
    pub fn row_words(&self) -> Option<usize> {
        match *self {
            Self::Rows { width, .. } => Some(width),
            Self::Top { k } => Some(2 * k + 1),
            Self::Routes { chosen, .. } => Some(2 * chosen),
            _ => None,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = self.shape().iter().map(usize::to_string).collect::<Vec<_>>().join(" x ");
        match self {
            Self::Tokens => write!(f, "tokens"),
            Self::Rows { format, extent, .. } => write!(f, "{format}[{extent} x {shape}]"),
            Self::Weight { format, .. } => write!(f, "{format}[{shape}]"),
            Self::Top { .. } => write!(f, "top[{shape}]"),
            Self::Routes { .. } => write!(f, "routes[{shape}]"),
            Self::Kv { format, .. } => write!(f, "kv.{format}[{shape}]"),
            Self::Conv { .. } => write!(f, "conv[{shape}]"),
            Self::Recurrent { .. } => write!(f, "recurrent[{shape}]"),
        }
    }
}

impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_type(text).ok_or_else(|| {
            format!("`{text}` is not a type; types look like `f32[rows x 64]`, `bf16[128 x 64]` or `kv.f16[2 x 64]`")
        })
    }
}

impl From<Type> for String {
    fn from(ty: Type) -> Self {
        ty.to_string()
    }
}

impl TryFrom<String> for Type {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn parse_type(text: &str) -> Option<Type> {
    fn keyword<'a, T: Deserialize<'a>>(word: &'a str) -> Option<T> {
        T::deserialize(IntoDeserializer::<serde::de::value::Error>::into_deserializer(word)).ok()
    }
    if text == "tokens" {
        return Some(Type::Tokens);
    }
    let (head, dims) = text.strip_suffix(']')?.split_once('[')?;
    let mut dims = dims.split('x').map(str::trim).peekable();
    let extent: Option<Extent> = keyword(dims.peek()?);
    let shape: Vec<usize> =
        dims.skip(extent.iter().len()).map(|dim| dim.parse().ok()).collect::<Option<_>>()?;
    Some(match (head, extent, &shape[..]) {
        (_, Some(extent), &[width]) => Type::Rows { format: keyword(head)?, extent, width },
        (_, Some(_), _) => return None,
        ("top", _, &[k]) => Type::Top { k },
        ("routes", _, &[experts, chosen]) => Type::Routes { experts, chosen },
        ("conv", _, &[channels, taps]) => Type::Conv { channels, taps },
        ("recurrent", _, &[heads, key_dim, value_dim]) => Type::Recurrent { heads, key_dim, value_dim },
        (_, _, &[heads, dim]) if head.starts_with("kv.") => {
            Type::Kv { format: keyword(&head[3..])?, heads, dim }
        }
        _ => Type::Weight { format: keyword(head)?, shape },
    })
}
