//! The flags that choose a target and number formats, and their defaults.

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use eitri_ir::gpu::{self, GpuSpec};
use eitri_ir::{Format, Module, experts};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_models::Checkpoint;

use crate::commands::native;
use crate::compile::{download, sixteen_bits};
use crate::passes::quantize::{Precision, head_of};
use crate::source::Loaded;
use crate::source::ir_text::is_plain;
use crate::tune::SELF_CALIBRATION_VARIABLE;
use crate::{Options, Source, WeightSource, host_isa};

/// Four bits cost the LM head nearly as much quality as they cost all the other weights together. Eight bits
/// are worth their time unless the LM head has a larger share of the parameters than this.
const MAX_HEAD_SHARE: f64 = 0.25;
const MAX_SELF_CALIBRATED_PARAMETERS: usize = 600_000_000;

#[derive(Args, Clone, Copy, Default)]
pub struct Choices {
    /// The kind of device
    #[arg(long, value_enum, default_value_t)]
    target: Device,
    /// The CPU's instruction set [default: the fastest that this machine has]
    #[arg(long, value_enum)]
    cpu: Option<Cpu>,
    /// The format of linears that are not quantized already [default: nvfp4, or bf16 in a quantized checkpoint]
    #[arg(long, value_enum)]
    weights: Option<WeightFormat>,
    /// The format of the LM head, if it is not quantized already [default: eight bits where that pays, or as the
    /// others]
    #[arg(long, value_enum)]
    head: Option<HeadFormat>,
    /// The format of the linears' inputs [default: int8 for NVFP4 weights on a CPU; the weights' on thor and sm120, given scales; or else 16]
    #[arg(long, value_enum)]
    activations: Option<ActivationFormat>,
    /// The format of the KV cache [default: fp8 if the checkpoint or --calibration provides for it, or else 16]
    #[arg(long, value_enum)]
    kv: Option<KvFormat>,
    /// Round the weights for text that the model writes [default: on for up to 600 million
    /// parameters outside the LM head, except on thor]
    #[arg(long, value_enum, conflicts_with = "calibration")]
    self_calibration: Option<Switch>,
    /// Launch each op on its own
    #[arg(long)]
    no_fuse: bool,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Device {
    /// This machine's cores, or those that --cpu names
    #[default]
    Cpu,
    /// The fastest that this machine has for the model
    Native,
    /// Jetson AGX Thor
    Thor,
    /// DGX Spark, RTX 50 and RTX PRO
    Sm120,
    /// Hopper and the Blackwells of data centres
    Sm90,
    /// Any NVIDIA GPU from Ampere on, such as Orin and RTX 30 and 40
    Sm80,
    /// Other engines have one target for all GPUs. Its name is taken only to point to ours.
    #[value(hide = true, aliases = ["gpu", "nvidia"])]
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Cpu {
    /// Nearly any x86-64
    Avx2,
    /// x86-64 with AVX-512 VNNI
    Avx512,
    /// aarch64 with dot products, such as a Jetson's cores
    Neon,
    /// aarch64 that also has i8mm, such as the cores of Thor and Spark
    NeonI8mm,
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightFormat {
    Nvfp4,
    Fp8,
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum HeadFormat {
    Nvfp4,
    Fp8,
    Int8,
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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

impl Device {
    fn gpu(self) -> Option<&'static GpuSpec> {
        match self {
            Self::Cpu | Self::Native => None,
            Self::Thor => Some(gpu::THOR),
            Self::Sm120 => Some(gpu::SM120),
            Self::Sm90 => Some(gpu::SM90),
            Self::Sm80 | Self::Cuda => Some(gpu::SM80),
        }
    }

    fn is_cpu(self) -> bool {
        self.gpu().is_none()
    }

    /// Whether it multiplies NVFP4 and FP8 faster than it would their 16-bit values.
    fn multiplies_small_floats(self) -> bool {
        self.gpu().is_some_and(|gpu| gpu.matmul.multiplies_small_floats())
    }
}

impl From<WeightFormat> for Format {
    fn from(format: WeightFormat) -> Self {
        match format {
            WeightFormat::Nvfp4 => Self::Nvfp4,
            WeightFormat::Fp8 => Self::Fp8,
            WeightFormat::Bf16 => Self::Bf16,
        }
    }
}

impl Choices {
    /// What a `MODEL` gets that is to run on this machine.
    pub fn native() -> Self {
        Self { target: Device::Native, ..Self::default() }
    }

    /// Replaces `--target native` by a target.
    pub fn resolved(self, source: &Source) -> Result<Self> {
        if self.target == Device::Native { native::resolve(self, source) } else { Ok(self) }
    }

    pub fn with_gpu(self, gpu: Option<&GpuSpec>) -> Self {
        let target = Device::value_variants().iter().find(|device| device.gpu() == gpu);
        Self { target: *target.expect("every target has a flag"), ..self }
    }

    pub fn target(&self) -> Result<Target> {
        ensure!(
            !matches!(self.target, Device::Cuda),
            "an artifact is made for one kind of GPU; pass --target native for this machine's, --target thor for a Jetson AGX Thor, --target sm120 for Spark and RTX 50, or --target sm80 for any NVIDIA GPU from Ampere on"
        );
        ensure!(
            self.target == Device::Cpu || self.cpu.is_none(),
            "--cpu goes with --target cpu; leave it out"
        );
        Ok(match (self.target.gpu(), self.cpu) {
            (None, Some(Cpu::Avx2)) => Target::Cpu(Isa::Avx2),
            (None, Some(Cpu::Avx512)) => Target::Cpu(Isa::Avx512),
            (None, Some(Cpu::Neon)) => Target::Cpu(Isa::Neon),
            (None, Some(Cpu::NeonI8mm)) => Target::Cpu(Isa::NeonI8mm),
            (None, None) => Target::Cpu(host_isa()?),
            (Some(gpu), _) => Target::Gpu(gpu),
        })
    }

    /// Headers cannot tell whether a saved LM head is a copy of the embedding, so a download makes it choose again.
    pub fn download_and_choose(&self, source: &Source) -> Result<Options> {
        let options = self.options(source)?;
        let has_downloaded = download(source, options)?;
        if has_downloaded { self.options(source) } else { Ok(options) }
    }

    /// A flag that was not given follows the checkpoint. A model without a checkpoint takes MLPerf's recipe.
    pub fn options(&self, source: &Source) -> Result<Options> {
        let target = self.target()?;
        let Loaded { definition, checkpoint, .. } = source.load()?;
        let has = |feature: fn(&Checkpoint) -> bool| checkpoint.as_ref().is_some_and(feature);
        let takes_recipe = source.weights == WeightSource::Absent || source.folder.is_none();
        let is_quantized = has(Checkpoint::is_quantized);
        let is_calibrated = source.extras.calibration.is_some();

        let weights =
            self.weights.map_or(if is_quantized { Format::Bf16 } else { Format::Nvfp4 }, Format::from);
        let has_scales =
            self.target.multiplies_small_floats() && (is_calibrated || has(Checkpoint::has_input_scales));
        let kinds = if is_quantized { &[Format::Nvfp4, Format::Fp8][..] } else { &[weights] };
        let activations = self.activations(kinds, takes_recipe || has_scales, has_scales)?;
        let kv = match self.kv {
            Some(KvFormat::Fp8) => Format::E4m3,
            None if takes_recipe || is_calibrated || has(Checkpoint::has_fp8_kv) => Format::E4m3,
            _ => Format::F16,
        };
        let rounds_for_mlperf = takes_recipe || self.target == Device::Thor || activations == Format::Nvfp4;
        let is_usual = source.weights == WeightSource::Checkpoint
            && weights == Format::Nvfp4
            && !is_quantized
            && !rounds_for_mlperf
            && is_quick_to_calibrate(&definition.module);
        let calibrates_itself = self.calibrates_itself(source, &definition.module, is_usual)?;
        let wants_exactness = weights == Format::Nvfp4 && activations != Format::Nvfp4;
        // Calibration brings an NVFP4 head closer to the model than a GPU's FP8 is.
        let is_closer = self.target.is_cpu() || !(is_calibrated || calibrates_itself);
        let head =
            self.head(wants_exactness && is_closer && head_share(&definition.module) <= MAX_HEAD_SHARE)?;
        Ok(Options {
            calibrates_itself,
            precision: Precision { weights, activations, kv },
            head,
            target,
            fuse: !self.no_fuse,
            assembles: true,
        })
    }

    fn calibrates_itself(&self, source: &Source, definition: &Module, is_usual: bool) -> Result<bool> {
        let needs_samples = source.extras.bits.is_some() && source.extras.calibration.is_none();
        match self.self_calibration {
            Some(Switch::Off) if needs_samples => {
                bail!("--bits needs samples; pass --calibration, or leave out --self-calibration off")
            }
            Some(Switch::Off) => Ok(false),
            Some(Switch::On) => {
                ensure!(
                    source.weights != WeightSource::Absent && is_plain(definition),
                    "--self-calibration needs weights, and a graph without formats or fused ops; leave it out"
                );
                Ok(true)
            }
            None => {
                Ok(needs_samples || (is_usual && is_plain(definition) && is_allowed_by_the_environment()?))
            }
        }
    }

    fn head(&self, eight_bits_pay: bool) -> Result<Option<Format>> {
        Ok(match self.head {
            Some(HeadFormat::Nvfp4) => Some(Format::Nvfp4),
            Some(HeadFormat::Fp8) => Some(Format::Fp8),
            Some(HeadFormat::Bf16) => Some(Format::Bf16),
            Some(HeadFormat::Int8) if self.target.is_cpu() => Some(Format::Int8),
            Some(HeadFormat::Int8) => bail!("--head int8 goes with --target cpu; on a GPU, pass --head fp8"),
            None if !eight_bits_pay => None,
            // Thor's defaults are for MLPerf, whose recipe has an NVFP4 head.
            None if self.target == Device::Thor => None,
            None if self.target.is_cpu() => Some(Format::Int8),
            None => Some(Format::Fp8),
        })
    }

    /// `weights` are the formats that linears may have.
    fn activations(&self, weights: &[Format], prefers_nvfp4: bool, prefers_fp8: bool) -> Result<Format> {
        let is_cpu = self.target.is_cpu();
        let has = |format| weights.contains(&format);
        let (activations, partner) = match self.activations {
            Some(ActivationFormat::Nvfp4) => (Format::Nvfp4, Format::Nvfp4),
            Some(ActivationFormat::Int8) => (Format::Int8, Format::Nvfp4),
            Some(ActivationFormat::Fp8) => (Format::Fp8, Format::Fp8),
            None if has(Format::Nvfp4) && prefers_nvfp4 => return Ok(Format::Nvfp4),
            None if has(Format::Nvfp4) && is_cpu => return Ok(Format::Int8),
            None if has(Format::Fp8) && prefers_fp8 => return Ok(Format::Fp8),
            _ => return Ok(sixteen_bits(is_cpu)),
        };
        ensure!(
            is_cpu || activations != Format::Int8,
            "int8 activations are for the CPU; pass --activations 16 or nvfp4"
        );
        ensure!(
            has(partner),
            "{activations} activations do not go with {} weights; pass --activations 16, or --weights {partner}",
            weights[0]
        );
        Ok(activations)
    }
}

/// Two cores then take a few minutes at most. A mixture of experts would gain too little.
fn is_quick_to_calibrate(module: &Module) -> bool {
    let sizes = module.active_parameters();
    let head = head_of(module).map_or(0, |head| sizes[&head]);
    let is_dense = sizes.keys().all(|name| !name.contains(experts::EACH));
    is_dense && sizes.values().sum::<usize>() - head <= MAX_SELF_CALIBRATED_PARAMETERS && host_isa().is_ok()
}

fn is_allowed_by_the_environment() -> Result<bool> {
    let setting = std::env::var_os(SELF_CALIBRATION_VARIABLE).unwrap_or_default();
    match setting.to_ascii_lowercase().to_str() {
        Some("") => Ok(true),
        Some("off") => Ok(false),
        _ => bail!("{SELF_CALIBRATION_VARIABLE} is {setting:?}; set it to off, or unset it"),
    }
}

/// Returns the LM head's share of the parameters that a token uses.
fn head_share(module: &Module) -> f64 {
    let sizes = module.active_parameters();
    head_of(module).map_or(1.0, |head| sizes[&head] as f64 / sizes.values().sum::<usize>() as f64)
}
