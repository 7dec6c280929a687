//! Times the vision tower on one image.

use std::fmt;

use anyhow::{Context, Result};
use eitri_chat::image::fitted_size;
use eitri_device::{Device, Encoder};
use eitri_ir::cost::{KernelOp, StepSize};
use eitri_ir::image::{GROUP_PATCHES, MAX_PATCHES};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde::Serialize;

use super::steps::medians;
use crate::printable::on_one_line;

#[derive(Serialize)]
pub struct Report {
    model: String,
    formats: String,
    device: String,
    image_tokens: usize,
    encode_ms: f64,
    kernels: Vec<KernelTime>,
}

#[derive(Serialize)]
struct KernelTime {
    kernel: usize,
    name: String,
    shape: String,
    ms: f64,
    gigaflops: f64,
}

/// `sides` are the image's height and width in pixels.
pub fn run(device: &Device, sides: [usize; 2], profiles: bool) -> Result<Report> {
    let manifest = &device.artifact.manifest;
    let vision = manifest.model.vision.as_ref().context("--image-size needs a model with a vision tower")?;
    let size = fitted_size(sides, vision, MAX_PATCHES / GROUP_PATCHES);
    let mut encoder = device.encoder(size.patches())?;
    let mut random = StdRng::seed_from_u64(0);
    let width = vision.patch_width();
    let patches: Vec<f32> = (0..size.patches() * width).map(|_| random.random_range(-1.0..1.0)).collect();
    let start = |encoder: &mut Encoder| {
        encoder.start(size, |_, patch, numbers| numbers.copy_from_slice(&patches[patch * width..][..width]))
    };
    let mut encode = |_| start(&mut encoder).and_then(|()| encoder.finish());
    // The first run also pays for its memory.
    encode(0)?;
    let [seconds] = medians(encode)?;

    let mut kernels = vec![];
    if profiles {
        start(&mut encoder)?;
        kernels = profile(&mut encoder, &KernelOp::all(&manifest.kernels)?, size.patches())?;
    }
    Ok(Report {
        model: manifest.model.name.clone(),
        formats: manifest.formats.clone(),
        device: device.name(),
        image_tokens: size.tokens(),
        encode_ms: 1e3 * seconds,
        kernels,
    })
}

fn profile(encoder: &mut Encoder, kernels: &[KernelOp], patches: usize) -> Result<Vec<KernelTime>> {
    let times = encoder.time_launches()?;
    let mut profile = vec![];
    for (index, kernel) in kernels.iter().enumerate() {
        let own = encoder.plan().launches.iter().zip(&times).filter(|(launch, _)| launch.kernel == index);
        let seconds: Vec<f64> = own.map(|(_, time)| time.as_secs_f64()).collect();
        if !seconds.is_empty() {
            let total: f64 = seconds.iter().sum();
            let operations = seconds.len() * kernel.work(StepSize::chain(patches, 0)).operations;
            profile.push(KernelTime {
                kernel: index,
                name: kernel.kernel.name.clone(),
                shape: kernel.shape(),
                ms: 1e3 * total,
                gigaflops: operations as f64 / total / 1e9,
            });
        }
    }
    profile.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    Ok(profile)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, formats, device, image_tokens, encode_ms, kernels } = self;
        let model = on_one_line(model);
        writeln!(f, "{model} ({formats}) on {device}")?;
        write!(f, "an image of {image_tokens} tokens is encoded in {encode_ms:.1} ms")?;
        for KernelTime { kernel, name, shape, ms, gigaflops } in kernels {
            write!(f, "\n  {kernel:03} {name:<22} {ms:>9.1} ms {gigaflops:>9.1} GFLOP/s  {shape}")?;
        }
        Ok(())
    }
}
