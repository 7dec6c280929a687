//! Checks a runner without running it, since it may be for another machine.

use anyhow::{Context, Result, ensure};
use eitri_ir::artifact::{Artifact, DeviceNeeds};
use eitri_ir::gpu::GpuSpec;
use object::{Architecture, Object, ObjectSection};

/// `eitri-runner` keeps the newest format version that it reads in this ELF section.
const SECTION: &str = ".eitri.reads";
const REMEDY: &str =
    "take eitri-runner from a release archive, or build it with `cargo build --release -p eitri-runtime`";

/// It gives the version of glibc that the runner needs, if any.
pub fn check(program: &[u8], artifact: &Artifact) -> Result<Option<String>> {
    let program = object::File::parse(program)
        .ok()
        .with_context(|| format!("it is not a whole Linux program; {REMEDY}"))?;
    let found = match program.architecture() {
        Architecture::X86_64 => "x86_64".into(),
        Architecture::Aarch64 => "aarch64".into(),
        other => format!("{other:?}").to_lowercase(),
    };
    let DeviceNeeds { target, architecture, .. } = &artifact.manifest.device;
    let hosts = match GpuSpec::named(target) {
        Some(gpu) => gpu.hosts.to_vec(),
        None => vec![architecture.as_str()],
    };
    ensure!(
        hosts.contains(&found.as_str()),
        "it is for {found}, and this {target} artifact needs a runner for {}; take the one in that architecture's release archive",
        hosts.join(" or ")
    );
    let reads = program.section_by_name(SECTION).and_then(|section| section.data().ok()?.try_into().ok());
    let reads = u32::from_le_bytes(reads.with_context(|| format!("it is another program; {REMEDY}"))?);
    ensure!(
        reads >= artifact.format_version(),
        "it reads artifacts up to format version {reads}, and this one has {}; use a newer runner",
        artifact.format_version()
    );
    Ok(newest_glibc(&program))
}

fn newest_glibc(program: &object::File) -> Option<String> {
    let names = String::from_utf8_lossy(program.section_by_name(".dynstr")?.data().ok()?);
    let minor = |name: &str| name.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    names.split('\0').filter_map(minor).max().map(|minor| format!("2.{minor}"))
}
