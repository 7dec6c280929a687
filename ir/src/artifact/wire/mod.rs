//! The manifest as files hold it. All versions so far share the frozen types of `v1`, and only add fields.
//!
//! Any other change needs a module of its own with its conversions, a higher `FORMAT_VERSION` and an arm in
//! [`decode`]. [`encode`] should write the lowest version that can hold the manifest, so that older
//! runners keep opening what they are able to run.
//!
//! Version 2 has the manifest of version 1. Its kernels take forests, and so read a longer descriptor.
//! Version 3 only adds to it: deferred commits, prefetches and the shortlist.
//! Version 4 may have IR text of version 2, and so stacks of experts and the format `block_fp8`.
//! Version 5 may have IR text of version 3, and so a vision tower, with its `vision` and the extent `groups`.
//! A GPU's matrices may be padded.
//! Version 6 may have IR text of version 4, and so the format `int8x64`.

mod convert;
mod v1;

use convert::Convert;
use serde::Deserialize;
use serde_json::error::Category;

use super::{Entry, Manifest};
use crate::layout::WeightLayout;
use crate::layout::fragments::DEPTH;
use crate::text::version_of;

/// The features that an artifact may name in `requires`. No kernel needs one so far.
///
/// Eitri 0.1.0 did not read `requires` or `limits`. So an artifact that needs a feature, or has other
/// limits than version 1's, must have a later format version.
const KNOWN_FEATURES: [&str; 0] = [];

pub(super) enum Undecodable {
    /// It is not JSON.
    Malformed(serde_json::Error),
    /// It is well formed, and has something that this Eitri does not know.
    Unknown { compiler: String, what: String },
}

/// The fields that every version has. They are read first, so that a refusal can name its cause.
#[derive(Deserialize)]
struct Preamble {
    compiler: String,
    #[serde(default)]
    requires: Vec<String>,
}

/// The format version and the JSON of a manifest.
pub(super) fn encode(manifest: &Manifest) -> serde_json::Result<(u32, Vec<u8>)> {
    let frozen: v1::Manifest = manifest.clone().convert();
    Ok((lowest_version(manifest), serde_json::to_vec(&frozen)?))
}

fn lowest_version(manifest: &Manifest) -> u32 {
    let mut entries = manifest.entries.iter().chain(manifest.checks.iter().map(|check| &check.entry));
    let is_of_version_3 = |entry: &Entry| {
        !entry.deferred_commit.is_empty() || entry.launches().any(|launch| launch.prefetch.is_some())
    };
    let text_version = manifest.kernels.iter().filter_map(|kernel| version_of(&kernel.ir)).max();
    if text_version >= Some(4) {
        6
    } else if text_version == Some(3) || has_padded_weights(manifest) {
        5
    } else if text_version == Some(2) {
        4
    } else if manifest.shortlist.is_some() || entries.any(is_of_version_3) {
        3
    } else if manifest.limits.max_segments > 1 {
        2
    } else {
        1
    }
}

fn has_padded_weights(manifest: &Manifest) -> bool {
    manifest.checks.iter().flat_map(|check| &check.weights).any(|(_, packed)| match &packed.layout {
        WeightLayout::Slabs(strips) | WeightLayout::Fragments(strips) => !strips.depth.is_multiple_of(DEPTH),
        _ => false,
    })
}

pub(super) fn decode(version: u32, json: &[u8]) -> Result<Manifest, Undecodable> {
    let Preamble { compiler, requires } = serde_json::from_slice(json).map_err(Undecodable::Malformed)?;
    if let Some(feature) = requires.iter().find(|feature| !KNOWN_FEATURES.contains(&feature.as_str())) {
        return Err(Undecodable::Unknown { compiler, what: format!("the feature `{feature}`") });
    }
    let decoded = match version {
        1..=6 => serde_json::from_slice(json).map(v1::Manifest::upgrade),
        _ => return Err(Undecodable::Unknown { compiler, what: format!("format version {version}") }),
    };
    decoded.map_err(|error| match error.classify() {
        Category::Data => Undecodable::Unknown { compiler, what: format!("a kind of manifest ({error})") },
        Category::Io | Category::Syntax | Category::Eof => Undecodable::Malformed(error),
    })
}
