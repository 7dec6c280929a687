//! `inspect`: what an artifact holds, as text, JSON or a web page.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use eitri_ir::artifact::{Artifact, Schedule};

use super::model_flags::parse_tokens;
use crate::inspect::{Report, page, text};

#[derive(Args)]
pub struct Inspect {
    /// The artifact to describe
    pub artifact: PathBuf,
    /// Print JSON, with every launch of every plan
    #[arg(long)]
    json: bool,
    /// Print a web page: each kind of layer before and after fusion, and where a step's bytes go
    #[arg(long, conflicts_with = "json")]
    html: bool,
    /// Write the model's IR, and each kernel's IR, PTX and cubins, into this folder
    #[arg(long, value_name = "DIR")]
    emit: Option<PathBuf>,
    /// The tokens before a step, for its bytes and its modelled time
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = parse_tokens)]
    context: u32,
}

impl Inspect {
    pub fn run(&self, path: &Path) -> Result<()> {
        let artifact = Artifact::open(path)?;
        if let Some(folder) = &self.emit {
            emit(&artifact, folder).with_context(|| format!("cannot write into {}", folder.display()))?;
        }
        let report = Report::of(&artifact, self.context as usize)?;
        let out = &mut io::stdout().lock();
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?
        } else if self.html {
            writeln!(out, "{}", page::render(&artifact, &report)?)?
        } else {
            text::print(&report, out)?
        }
        Ok(())
    }
}

fn emit(artifact: &Artifact, folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("model.ir"), artifact.bytes(artifact.manifest.ir))?;
    if let Some(definition) = artifact.manifest.definition {
        fs::write(folder.join("definition.ir"), artifact.bytes(definition))?;
    }
    for (index, kernel) in artifact.manifest.kernels.iter().enumerate() {
        let path = |extension: &str| folder.join(format!("{index:03}-{}.{extension}", kernel.name));
        fs::write(path("ir"), &kernel.ir)?;
        if let Schedule::Gpu { .. } = kernel.schedule {
            fs::write(path("ptx"), artifact.bytes(kernel.code))?;
        }
        for cubin in &kernel.cubins {
            fs::write(path(&format!("{}.cubin", cubin.architecture)), artifact.bytes(cubin.code))?;
        }
    }
    Ok(())
}
