//! The pipeline from a checkpoint to an artifact.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use eitri_ir::artifact::ModelInfo;
use eitri_ir::tensor::{RandomWeights, Weights};
use eitri_ir::{Module, Op, Signature};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_models::{Checkpoint, TOKENIZER_FILE, TextFiles};
use eitri_runtime::text::Tokenizer;

use crate::assemble::{Contents, assemble};
use crate::fuse::{explain, fuse, rules};
use crate::ptxas::Ptxas;
use crate::quantize::{Precision, quantize};
use crate::{Numbers, Source};

#[derive(Clone, Copy, Debug, Hash)]
pub struct Options {
    pub precision: Precision,
    pub target: Target,
    pub fuse: bool,
    /// Whether to add cubins, if the target is a GPU and there is a ptxas.
    pub assembles: bool,
}

/// The fastest instruction set that this machine runs.
pub fn host_isa() -> Result<Isa> {
    let runs = |isa: &Isa| eitri_runtime::device::check_host(&isa.needs()).is_ok();
    Isa::ALL.into_iter().find(runs).context("this CPU lacks AVX2; to compile for another machine, pass --cpu")
}

pub fn compile(source: &Source, options: Options, path: &Path) -> Result<()> {
    let config = source.config()?;
    let (definition, weights): (_, Option<Box<dyn Weights>>) = match (source.numbers, &source.folder) {
        (Numbers::Checkpoint, Some(folder)) => {
            let checkpoint = Checkpoint::open(folder)?;
            let definition = eitri_models::define(&config, &|name| checkpoint.has(name))?;
            warn_of_unused_tensors(&definition.module, &checkpoint);
            (definition, Some(Box::new(checkpoint)))
        }
        (Numbers::Random(seed), _) => {
            (eitri_models::define_without_checkpoint(&config)?, Some(Box::new(RandomWeights(seed))))
        }
        _ => (eitri_models::define_without_checkpoint(&config)?, None),
    };
    let mut text = TextFiles::default();
    if let Some(folder) = &source.folder {
        text = TextFiles::read(folder, &config, source.numbers == Numbers::Checkpoint)?;
        let parsed = text.tokenizer.as_ref().map(|json| Tokenizer::from_json(json.as_bytes())).transpose();
        parsed.with_context(|| {
            format!("cannot use {}; download it again", folder.join(TOKENIZER_FILE).display())
        })?;
    }

    let module = optimise(&definition.module, options)?;
    let model = ModelInfo {
        name: source.name.clone(),
        revision: source.revision.clone(),
        vocabulary: definition.vocabulary,
        max_context: definition.max_context,
        stop_tokens: text.stop_tokens,
        sampling: text.sampling,
        tokenizer: None,
        chat: Some(text.chat),
    };
    let contents = Contents {
        model,
        tokenizer: text.tokenizer,
        formats: options.precision.to_string(),
        fusions: explain(&quantize(&definition.module, options.precision), &module, &rules())?,
        weights: weights.as_deref(),
        has_checks: true,
        ptxas: match options.target {
            Target::Gpu(family) if options.assembles => Ptxas::find(family.cubin_architectures())?,
            _ => None,
        },
    };
    assemble(&module, contents, options.target, path)
}

/// Quantizes and fuses a model's definition.
pub fn optimise(
    definition: &Module,
    Options { precision, target, fuse: fuses, .. }: Options,
) -> Result<Module> {
    let quantized = quantize(definition, precision);
    quantized.verify().context("the model's shapes do not suit these formats")?;
    // An op is a candidate only if every bucket has a kernel for it. Decoding's launches count.
    let launches = |signature: &Signature| {
        let stages = target
            .buckets()
            .iter()
            .map(|&max_rows| Some(target.lower(signature, max_rows).ok()?.stages.len()));
        stages.collect::<Option<Vec<usize>>>()?.first().copied()
    };
    if fuses { fuse(&quantized, &rules(), &launches) } else { Ok(quantized) }
}

/// Compiles a module as it stands, into an artifact with no tokenizer, checks or cubins.
pub fn compile_module(
    module: &Module,
    weights: Option<&dyn Weights>,
    model: ModelInfo,
    target: Target,
    path: &Path,
) -> Result<()> {
    module.verify()?;
    assemble(module, Contents { model, weights, ..Contents::default() }, target, path)
}

fn warn_of_unused_tensors(module: &Module, checkpoint: &Checkpoint) {
    let ops = module.entries().flat_map(|entry| module.inline(entry).nodes).map(|node| node.op);
    let used: HashSet<String> =
        ops.filter_map(|op| if let Op::Weight { name } = op { Some(name) } else { None }).collect();
    let unused: Vec<&str> = checkpoint.text_tensors().filter(|&name| !used.contains(name)).collect();
    if let [first, rest @ ..] = &unused[..] {
        let others = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        eprintln!("warning: the model that config.json describes does not use the tensor `{first}`{others}");
    }
}
