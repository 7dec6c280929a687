//! Assembles PTX with NVIDIA's ptxas, if this machine has one.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub struct Ptxas {
    program: PathBuf,
    pub architectures: Vec<&'static str>,
}

pub struct Assembled {
    pub cubin: Vec<u8>,
    pub registers: usize,
    pub spill_bytes: usize,
}

impl Ptxas {
    /// Takes the program that `PTXAS` names, or else `ptxas` from the path. An empty `PTXAS` asks for none.
    /// Architectures that it does not know are left to the driver.
    pub fn find(wanted: &[&'static str], notes_absence: bool) -> Result<Option<Self>> {
        let program = match env::var_os("PTXAS") {
            Some(named) if named.is_empty() => return Ok(None),
            Some(named) => which::which(&named).with_context(|| {
                format!("cannot run {}; set PTXAS to a working ptxas, or to nothing", named.display())
            })?,
            None => {
                let Ok(program) = which::which("ptxas") else {
                    if notes_absence {
                        log::info!(
                            "note: there is no ptxas on the path, so the driver will compile the kernels at the first start; to avoid that, set PTXAS, for example to /usr/local/cuda/bin/ptxas"
                        );
                    }
                    return Ok(None);
                };
                program
            }
        };
        let mut architectures = vec![];
        for &architecture in wanted {
            // It checks the architecture before it prints its version.
            let probe = Command::new(&program).args(["-arch", architecture, "--version"]).output();
            if probe.with_context(|| format!("cannot run {}", program.display()))?.status.success() {
                architectures.push(architecture);
            } else {
                log::info!(
                    "note: {} is too old for {architecture}, so the driver will compile those kernels",
                    program.display()
                );
            }
        }
        Ok(Some(Self { program, architectures }))
    }

    pub fn assemble(&self, ptx: &[u8], architecture: &str) -> Result<Assembled> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder for ptxas; set TMPDIR")?;
        fs::write(folder.path().join("kernel.ptx"), ptx)?;
        // Relative file names keep the temporary folder's name out of the cubin.
        let output = Command::new(&self.program)
            .current_dir(&folder)
            .args(["-v", "-arch", architecture, "kernel.ptx", "-o", "kernel.cubin"])
            .output()?;
        let report = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "ptxas failed for {architecture}; set PTXAS to nothing to go without cubins:\n{report}"
        );
        let number_before =
            |words: &str| report.split_once(words)?.0.split_whitespace().next_back()?.parse().ok();
        Ok(Assembled {
            cubin: fs::read(folder.path().join("kernel.cubin"))?,
            registers: number_before(" registers").context("ptxas did not report its registers")?,
            spill_bytes: number_before(" bytes spill stores").context("ptxas did not report its spills")?,
        })
    }
}
