//! Checks that this machine can run an artifact's code.

use std::env::consts::ARCH;

use anyhow::{Result, ensure};
use eitri_ir::artifact::DeviceNeeds;

pub fn check_host(needs: &DeviceNeeds) -> Result<()> {
    let DeviceNeeds { architecture, features, .. } = needs;
    let portable = if ARCH == "aarch64" { "neon" } else { "avx2" };
    ensure!(
        architecture == ARCH,
        "the artifact is for {architecture} CPUs, and this one is {ARCH}; compile it with --cpu {portable}"
    );
    let missing: Vec<&str> =
        features.iter().map(String::as_str).filter(|feature| !has_feature(feature)).collect();
    ensure!(
        missing.is_empty(),
        "the artifact needs CPU features that this machine lacks ({}); compile it here, or with --cpu {portable}",
        missing.join(", ")
    );
    Ok(())
}

#[cfg(target_arch = "x86_64")]
fn has_feature(name: &str) -> bool {
    macro_rules! any_of {
        ($($feature:tt)*) => { $(name == $feature && is_x86_feature_detected!($feature))||* };
    }
    any_of!("avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe" "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512vnni")
}

#[cfg(target_arch = "aarch64")]
fn has_feature(name: &str) -> bool {
    match name {
        "dotprod" => std::arch::is_aarch64_feature_detected!("dotprod"),
        "i8mm" => std::arch::is_aarch64_feature_detected!("i8mm"),
        _ => false,
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn has_feature(_: &str) -> bool {
    false
}
