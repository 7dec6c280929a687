//! `--format 'GLOB=FORMAT'`: formats for the weights whose names match a pattern.

use std::collections::HashMap;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use eitri_ir::Format;
use globset::{Glob, GlobMatcher};

use super::recipe::Matrix;

/// No weight has a name of nearly this length.
const MAX_PATTERN_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct FormatRule {
    pattern: GlobMatcher,
    pub format: Format,
}

impl FromStr for FormatRule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((pattern, format)) = text.rsplit_once('=') else {
            bail!("it must be GLOB=FORMAT, such as '*.down_proj=fp8'");
        };
        let format = match format.trim().to_ascii_lowercase().as_str() {
            "nvfp4" => Format::Nvfp4,
            "int8" => Format::Int8,
            "fp8" => Format::Fp8,
            "bf16" => Format::Bf16,
            _ => bail!("the format must be nvfp4, int8, fp8 or bf16"),
        };
        ensure!(pattern.len() <= MAX_PATTERN_BYTES, "a pattern has at most {MAX_PATTERN_BYTES} bytes");
        Ok(Self { pattern: Glob::new(pattern.trim())?.compile_matcher(), format })
    }
}

impl FormatRule {
    /// Other tools name a weight by its module, so a pattern may leave out the last part.
    fn matches(&self, name: &str) -> bool {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        self.pattern.is_match(name) || self.pattern.is_match(module)
    }
}

/// The format of each matrix that a rule names. Of several rules, the last counts.
pub fn named_formats(rules: &[FormatRule], matrices: &[Matrix]) -> Result<HashMap<String, Format>> {
    let mut formats = HashMap::new();
    for rule in rules {
        let pattern = rule.pattern.glob();
        let matched = matrices.iter().filter(|matrix| rule.matches(&matrix.name));
        let (published, free): (Vec<&Matrix>, Vec<&Matrix>) = matched.partition(|matrix| matrix.is_published);
        match (published.first(), free.is_empty()) {
            (None, true) => bail!(
                "--format '{pattern}' matches no linear or embedding; it must match a whole name, such as {}",
                matrices.get(1).map_or("lm_head.weight", |matrix| &matrix.name)
            ),
            (Some(first), true) => bail!(
                "--format '{pattern}' matches only weights that the checkpoint has quantized, such as {}; \
                 compile the unquantized checkpoint",
                first.name
            ),
            (Some(first), false) => log::warn!(
                "--format '{pattern}' does not change the weights that the checkpoint has quantized, such as {}",
                first.name
            ),
            (None, false) => {}
        }
        formats.extend(free.into_iter().map(|matrix| (matrix.name.clone(), rule.format)));
    }
    Ok(formats)
}
