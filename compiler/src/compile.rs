//! The pipeline from a checkpoint to an artifact.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use eitri_ir::artifact::ModelInfo;
use eitri_ir::tensor::Weights;
use eitri_ir::{Module, Op};
use eitri_kernels_gen::Signature;
use eitri_kernels_gen::cpu::{self, Isa};
use eitri_models::{Checkpoint, Config, TOKENIZER_FILE, TextFiles};
use eitri_runtime::text::Tokenizer;

use crate::Source;
use crate::assemble::{Contents, assemble};
use crate::fuse::{fuse, rules};
use crate::quantize::{Precision, quantize};

#[derive(Clone, Copy, Debug, Hash)]
pub struct Options {
    pub precision: Precision,
    pub isa: Isa,
    pub fuse: bool,
}

/// The fastest instruction set that this machine runs.
pub fn host_isa() -> Result<Isa> {
    let runs = |isa: &Isa| eitri_runtime::cpu::check_host(&isa.needs()).is_ok();
    Isa::ALL.into_iter().find(runs).context("this CPU lacks AVX2; to compile for another machine, pass --cpu")
}

pub fn compile(source: &Source, options: Options, path: &Path) -> Result<()> {
    let config = Config::read(&source.folder.join(Config::FILE))?;
    let checkpoint = Checkpoint::open(&source.folder)?;
    let definition = eitri_models::define(&config, &|name| checkpoint.has(name))?;
    let text = TextFiles::read(&source.folder, &config)?;
    Tokenizer::from_json(text.tokenizer.as_bytes()).with_context(|| {
        format!("cannot use {}; download it again", source.folder.join(TOKENIZER_FILE).display())
    })?;
    warn_of_unused_tensors(&definition.module, &checkpoint);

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
    let contents =
        Contents { model, tokenizer: Some(text.tokenizer), formats: options.precision.to_string() };
    assemble(&module, &checkpoint, contents, options.isa, path)
}

/// Quantizes and fuses a model's definition.
pub fn optimise(definition: &Module, options: Options) -> Result<Module> {
    let quantized = quantize(definition, options.precision);
    quantized.verify().context("the model's shapes do not suit these formats")?;
    let launches = |signature: &Signature| Some(cpu::lower(signature, cpu::BUCKETS[0]).ok()?.stages.len());
    if options.fuse { fuse(&quantized, &rules(), &launches) } else { Ok(quantized) }
}

/// Compiles a module as it stands, into an artifact with no tokenizer.
pub fn compile_module(
    module: &Module,
    weights: &dyn Weights,
    model: ModelInfo,
    isa: Isa,
    path: &Path,
) -> Result<()> {
    module.verify()?;
    assemble(module, weights, Contents { model, ..Contents::default() }, isa, path)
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
