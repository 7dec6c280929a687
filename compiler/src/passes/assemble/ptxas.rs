//! Assembles PTX with NVIDIA's ptxas, if this machine has one.

use std::path::{Path, PathBuf};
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
    /// `PTXAS` names the program, or if empty asks for none. Else it is looked for on the path and
    /// in the CUDA toolkit. Architectures that it does not know are left to the driver.
    pub fn find(wanted: &[&'static str]) -> Result<Option<Self>> {
        let toolkits =
            ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
        let path = env::var_os("PATH").unwrap_or_default();
        let folders = env::split_paths(&path).chain(toolkits.map(|toolkit| Path::new(&toolkit).join("bin")));
        let program = match env::var_os("PTXAS") {
            Some(named) if named.is_empty() => return Ok(None),
            Some(named) => Some(named.into()),
            None => folders.map(|folder| folder.join("ptxas")).find(|program| program.is_file()),
        };
        let Some(program) = program else {
            eprintln!(
                "note: no ptxas was found, so the driver will compile the kernels at the first start; set PTXAS to avoid that"
            );
            return Ok(None);
        };
        let help = Command::new(&program).arg("--help").output();
        let help = help.with_context(|| {
            format!("cannot run {}; set PTXAS to a working ptxas, or to nothing", program.display())
        })?;
        let help = String::from_utf8_lossy(&help.stdout);
        let (architectures, unknown): (Vec<&str>, Vec<&str>) =
            wanted.iter().partition(|name| help.contains(&format!("'{name}'")));
        if !unknown.is_empty() {
            eprintln!(
                "note: {} is too old for {}, so the driver will compile those kernels",
                program.display(),
                unknown.join(" and ")
            );
        }
        Ok(Some(Self { program, architectures }))
    }

    pub fn assemble(&self, ptx: &[u8], architecture: &str) -> Result<Assembled> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder for ptxas; set TMPDIR")?;
        fs::write(folder.path().join("kernel.ptx"), ptx)?;
        // Relative names keep the folder's out of the cubin.
        let mut command = Command::new(if self.program.is_file() {
            std::path::absolute(&self.program)?
        } else {
            self.program.clone()
        });
        let output = command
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
