//! The flags that choose a target and number formats, and their defaults.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use eitri_ir::Format;
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_kernels_gen::gpu::Family;

use crate::quantize::Precision;
use crate::{Options, host_isa};

#[derive(Args, Default)]
pub struct Choices {
    /// The kind of device
    #[arg(long, value_enum, default_value_t)]
    target: Device,
    /// The CPU's instruction set [default: the fastest that this machine has]
    #[arg(long, value_enum)]
    cpu: Option<Cpu>,
    /// The format of the linears' weights
    #[arg(long, value_enum, default_value_t)]
    weights: WeightFormat,
    /// The format of the linears' inputs [default: int8 for NVFP4 weights on a CPU, or else 16]
    #[arg(long, value_enum)]
    activations: Option<ActivationFormat>,
    /// The format of the KV cache [default: 16]
    #[arg(long, value_enum)]
    kv: Option<KvFormat>,
    /// Launch each op on its own
    #[arg(long)]
    no_fuse: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Device {
    /// This machine's cores
    #[default]
    Cpu,
    /// Jetson AGX Thor
    Thor,
    /// Any NVIDIA GPU from Ampere on: Orin, Hopper, Spark, RTX
    Sm80,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cpu {
    Avx2,
    Avx512,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum WeightFormat {
    #[default]
    Nvfp4,
    Fp8,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum ActivationFormat {
    Nvfp4,
    Fp8,
    Int8,
    #[value(name = "16")]
    Sixteen,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvFormat {
    Fp8,
    #[value(name = "16")]
    Sixteen,
}

impl Choices {
    /// MLPerf's recipe changes the defaults to NVFP4 activations and FP8 KV.
    pub fn options(&self, takes_recipe: bool) -> Result<Options> {
        let target = match (self.target, self.cpu) {
            (Device::Cpu, Some(Cpu::Avx2)) => Target::Cpu(Isa::Avx2),
            (Device::Cpu, Some(Cpu::Avx512)) => Target::Cpu(Isa::Avx512),
            (Device::Cpu, None) => Target::Cpu(host_isa()?),
            (Device::Thor, None) => Target::Gpu(Family::Thor),
            (Device::Sm80, None) => Target::Gpu(Family::Sm80),
            (_, Some(_)) => bail!("--cpu goes with --target cpu; leave it out"),
        };
        let weights = match self.weights {
            WeightFormat::Nvfp4 => Format::Nvfp4,
            WeightFormat::Fp8 => Format::Fp8,
            WeightFormat::Bf16 => Format::Bf16,
        };
        let kv = match self.kv {
            Some(KvFormat::Fp8) => Format::E4m3,
            None if takes_recipe => Format::E4m3,
            _ => Format::F16,
        };
        let precision = Precision { weights, activations: self.activations(weights, takes_recipe)?, kv };
        Ok(Options { precision, target, fuse: !self.no_fuse, assembles: true })
    }

    fn activations(&self, weights: Format, takes_recipe: bool) -> Result<Format> {
        let is_cpu = self.target == Device::Cpu;
        let (activations, partner) = match self.activations {
            Some(ActivationFormat::Nvfp4) => (Format::Nvfp4, Format::Nvfp4),
            Some(ActivationFormat::Int8) => (Format::Int8, Format::Nvfp4),
            Some(ActivationFormat::Fp8) => (Format::Fp8, Format::Fp8),
            None if weights == Format::Nvfp4 && takes_recipe => (Format::Nvfp4, weights),
            None if weights == Format::Nvfp4 && is_cpu => (Format::Int8, weights),
            // Tensor cores need the activations of bf16 weights to be bf16 too.
            _ => (if is_cpu { Format::F16 } else { Format::Bf16 }, weights),
        };
        ensure!(
            is_cpu || activations != Format::Int8,
            "int8 activations are for the CPU; pass --activations 16 or nvfp4"
        );
        ensure!(
            weights == partner,
            "{activations} activations do not go with {weights} weights; pass --activations 16, or --weights {partner}"
        );
        Ok(activations)
    }
}
