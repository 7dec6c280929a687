//! The pipeline from a checkpoint to an artifact.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use eitri_chat::tokenizer::Tokenizer;
use eitri_engine::Sampling;
use eitri_ir::artifact::ModelInfo;
use eitri_ir::gpu::MatmulKind;
use eitri_ir::layout::Strips;
use eitri_ir::tensor::{RandomWeights, Weights};
use eitri_ir::{ENCODE, Format, Function, Module, Signature, Type};
use eitri_kernels_gen::Target;
use eitri_kernels_gen::cpu::Isa;
use eitri_models::{Checkpoint, Config, Definition, TOKENIZER_FILE, TextFiles, stand_in_tokenizer};

use crate::passes::assemble::ptxas::Ptxas;
use crate::passes::assemble::{Checks, Contents, assemble, plan};
use crate::passes::calibrate::{Calibration, Host, Writer};
use crate::passes::fuse::{Fused, Fusions, fuse, rules};
use crate::passes::quantize::kv_scales::{Rescaled, warn_of_unused_scales};
use crate::passes::quantize::{FormatRule, Precision, Recipe, head_of, named_formats};
use crate::source::{Loaded, ir_text};
use crate::tune::Tuning;
use crate::{Extras, Source, WeightSource};

#[derive(Clone, Copy, Debug, Hash)]
pub struct Options {
    pub precision: Precision,
    /// The LM head's weight gets this format, if it differs from that of the other linears.
    pub head: Option<Format>,
    pub target: Target,
    pub fuse: bool,
    /// Whether the model writes samples for its own calibration, if it is given none.
    pub calibrates_itself: bool,
    /// Whether to add cubins, if the target is a GPU and there is a ptxas.
    pub assembles: bool,
}

/// The fastest instruction set that this machine runs.
pub fn host_isa() -> Result<Isa> {
    let runs = |isa: &Isa| eitri_device::check_host(&isa.needs()).is_ok();
    Isa::ALL.into_iter().find(runs).context(
        "this CPU has neither AVX2 nor NEON's dot products; to compile for another machine, pass --cpu",
    )
}

/// What a compile is for.
#[derive(Clone, Copy)]
enum Goal<'a> {
    Artifact(&'a Path),
    /// All is done that reads no matrix and makes no code.
    Plan,
    /// The same without warnings, since a compile follows.
    QuietPlan,
}

pub(crate) struct Outcome {
    /// The number formats, for people to read.
    pub formats: String,
    pub weight_bytes: usize,
}

/// Writes the artifact, and returns a description of its number formats.
pub fn compile(source: &Source, options: Options, path: &Path) -> Result<String> {
    download(source, options)?;
    Ok(run(source, options, Goal::Artifact(path))?.formats)
}

/// It needs only the headers of the weights' files.
pub(crate) fn dry_run(source: &Source, options: Options) -> Result<Outcome> {
    run(source, options, Goal::Plan)
}

/// The size of the packed weights. It fails where a dry run does, and gives no warnings.
pub(crate) fn weight_bytes(source: &Source, options: Options) -> Result<usize> {
    Ok(run(source, options, Goal::QuietPlan)?.weight_bytes)
}

/// Downloads any weights that are not on this machine yet, once a dry run has passed. It says whether there were any.
pub(crate) fn download(source: &Source, options: Options) -> Result<bool> {
    let absent = source.absent_weights()?;
    if absent.is_empty() {
        return Ok(false);
    }
    run(source, options, Goal::QuietPlan)?;
    source.download(&absent)?;
    Ok(true)
}

fn run(source: &Source, options: Options, goal: Goal) -> Result<Outcome> {
    let Loaded { config, definition, checkpoint, mut warnings } = source.load()?;
    let Definition { module: definition, vocabulary, max_context, vision } = definition;
    let random = match source.weights {
        WeightSource::Random(seed) => Some(RandomWeights(seed)),
        WeightSource::Checkpoint | WeightSource::Absent => None,
    };
    let mut weights = random.as_ref().map(|random| random as &dyn Weights);
    if let Some(checkpoint) = &checkpoint {
        warnings.extend(check_tensors(&definition, checkpoint)?);
        weights = Some(checkpoint);
    }
    if !matches!(goal, Goal::QuietPlan) {
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
    }
    let (text, tokenizer) = read_text_files(source, &config, checkpoint.is_some())?;
    let sampling = Sampling::recommended(text.sampling, 0.0);
    sampling.check().map_err(|problem| anyhow!("generation_config.json is not valid: {problem}"))?;
    let ptxas = match options.target {
        Target::Gpu(gpu) if options.assembles => {
            Ptxas::find(gpu.cubin_architectures, matches!(goal, Goal::Artifact(_)))?
        }
        _ => None,
    };

    let is_plain = ir_text::is_plain(&definition);
    let (calibrated, rescaled);
    let mut recipe = recipe(&definition, options, weights);
    let Extras { calibration, bits, formats: rules, .. } = &source.extras;
    ensure!(
        is_plain || (calibration.is_none() && bits.is_none() && rules.is_empty()),
        "--calibration, --bits and --format need a graph without formats or fused ops, such as definition.ir"
    );
    recipe.own_formats.extend(formats_by_name(&definition, &recipe, rules, options.target)?);
    let read_samples = |calibration: &Calibration| {
        let tokenizer = tokenizer.as_ref().context("--calibration needs a checkpoint with a tokenizer")?;
        calibration.samples(tokenizer, &text.chat, vocabulary, max_context)
    };
    let samples = calibration.as_ref().map(read_samples).transpose()?;
    if let Goal::Artifact(path) = goal
        && (samples.is_some() || options.calibrates_itself)
    {
        let folder = path.parent().filter(|folder| folder.is_dir()).unwrap_or(Path::new("."));
        let host = Host { vocabulary, folder };
        let writer = Writer {
            host,
            tokenizer: tokenizer.as_ref(),
            chat: &text.chat,
            max_context,
            vision: vision.as_ref(),
        };
        let tuning = Tuning { definition: &definition, options, samples, writer, bits: *bits };
        calibrated = tuning.run(&mut recipe)?;
        weights = Some(&calibrated);
    }
    if is_plain
        && options.precision.kv == Format::E4m3
        && let Some(given) = weights
    {
        rescaled = Rescaled::new(&definition, given)?;
        weights = Some(&rescaled);
    }
    if !is_plain
        && kv_formats(&definition).contains(&Format::E4m3)
        && let Some(checkpoint) = &checkpoint
    {
        warn_of_unused_scales(&definition, checkpoint)?;
    }
    let Fused { module, fusions } = optimise_with(&definition, &Recipe { weights, ..recipe }, options)?;
    let formats = formats_of(&module);
    let Goal::Artifact(path) = goal else {
        return Ok(Outcome { formats, weight_bytes: plan(&module, weights, options.target)? });
    };

    let model = ModelInfo {
        name: source.name.clone(),
        revision: source.revision.clone(),
        vocabulary,
        max_context,
        stop_tokens: text.stop_tokens,
        sampling: text.sampling,
        tokenizer: None,
        chat: Some(text.chat),
        vision,
    };
    let contents = Contents {
        model,
        tokenizer: text.tokenizer.or_else(|| random.as_ref().map(|_| stand_in_tokenizer(vocabulary))),
        definition: is_plain.then_some(&definition),
        formats: formats.clone(),
        fusions,
        weights,
        checkpoint: checkpoint.as_ref(),
        checks: Checks::OfOps,
        ptxas,
    };
    let weight_bytes = assemble(&module, contents, options.target, path)?;
    Ok(Outcome { formats, weight_bytes })
}

fn formats_by_name(
    definition: &Module,
    recipe: &Recipe,
    rules: &[FormatRule],
    target: Target,
) -> Result<HashMap<String, Format>> {
    if rules.is_empty() {
        return Ok(HashMap::new());
    }
    ensure!(
        matches!(target, Target::Cpu(_)) || rules.iter().all(|rule| rule.format != Format::Int8),
        "int8 weights go with --target cpu; on a GPU, pass --format 'GLOB=fp8'"
    );
    named_formats(rules, &recipe.matrices(definition)?)
}

fn read_text_files(
    source: &Source,
    config: &Config,
    needs_tokenizer: bool,
) -> Result<(TextFiles, Option<Tokenizer>)> {
    let Some(folder) = &source.folder else { return Ok(Default::default()) };
    let text = TextFiles::read(folder, config, needs_tokenizer)?;
    let tokenizer = text.tokenizer.as_ref().map(|json| Tokenizer::from_json(json.as_bytes())).transpose();
    let unusable = || format!("cannot use {}; download it again", folder.join(TOKENIZER_FILE).display());
    Ok((text, tokenizer.with_context(unusable)?))
}

fn recipe<'a>(definition: &Module, options: Options, weights: Option<&'a dyn Weights>) -> Recipe<'a> {
    let is_cpu = matches!(options.target, Target::Cpu(_));
    Recipe {
        precision: options.precision,
        sixteen: sixteen_bits(is_cpu),
        router: if is_cpu { Format::F32 } else { Format::Bf16 },
        groups_int8: true,
        experts_take_narrow_floats: matches!(options.target, Target::Gpu(gpu) if gpu.matmul == MatmulKind::BlockScaledMma),
        own_formats: head_of(definition).zip(options.head).into_iter().collect(),
        weights,
    }
}

/// Tensor cores need the activations of bf16 weights to be bf16 too.
pub(crate) fn sixteen_bits(is_cpu: bool) -> Format {
    if is_cpu { Format::F16 } else { Format::Bf16 }
}

/// Quantizes and fuses a model's definition, with no checkpoint to say otherwise.
pub fn optimise(definition: &Module, options: Options) -> Result<Module> {
    Ok(quantize_and_fuse(definition, &recipe(definition, options, None), options)?.module)
}

/// A graph that has its formats already is compiled as it stands.
fn optimise_with(definition: &Module, recipe: &Recipe, options: Options) -> Result<Fused> {
    if ir_text::is_plain(definition) {
        quantize_and_fuse(definition, recipe, options)
    } else {
        Ok(Fused { module: definition.clone(), fusions: Fusions::new() })
    }
}

pub(crate) fn quantize_and_fuse(definition: &Module, recipe: &Recipe, options: Options) -> Result<Fused> {
    let quantized = recipe.apply(definition)?;
    quantized.verify().context("the model's shapes do not suit these formats")?;
    if options.fuse {
        fuse(&quantized, &rules(), options.target)
    } else {
        Ok(Fused { module: quantized, fusions: Fusions::new() })
    }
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
    assemble(module, Contents { model, weights, ..Contents::default() }, target, path).map(drop)
}

/// Describes a module's number formats for people to read.
fn formats_of(module: &Module) -> String {
    let names = |all: BTreeSet<Format>| all.iter().rev().map(Format::to_string).collect::<Vec<_>>().join("/");
    let (towers, others) = module.entries().partition(|entry| entry.name == ENCODE);
    let [weights, activations] = linear_formats(module, others).map(names);
    let [tower, _] = linear_formats(module, towers).map(names);
    let kv = names(kv_formats(module));
    let text = format!(
        "{weights} weights, {activations} activations, {} KV",
        if kv.is_empty() { "no" } else { &kv }
    );
    if tower.is_empty() { text } else { format!("{text}, {tower} vision tower") }
}

/// Collects the formats of the weights, and of the activations, that some entry points' linears take.
fn linear_formats(module: &Module, entries: Vec<&Function>) -> [BTreeSet<Format>; 2] {
    let mut weights = BTreeSet::new();
    let mut activations = BTreeSet::new();
    for function in entries.into_iter().map(|entry| module.inline(entry)) {
        for signature in function.nodes.iter().map(|node| Signature::of(&function, node)) {
            if let Some((_, strips)) = Strips::of(&signature) {
                weights.insert(strips.format);
                // People know both kinds of int8 by the name that the flag has.
                let format = signature.inputs[0].format();
                activations.insert(if format == Format::Int8x64 { Format::Int8 } else { format });
            }
        }
    }
    [weights, activations]
}

/// Collects the formats of the KV caches that a module's ops use.
fn kv_formats(module: &Module) -> BTreeSet<Format> {
    let mut formats = BTreeSet::new();
    for function in &module.functions {
        for &input in function.nodes.iter().flat_map(|node| &node.inputs) {
            if let Type::Kv { format, .. } = function.ty(input) {
                formats.insert(*format);
            }
        }
    }
    formats
}

/// Checks every tensor's name, type and shape, and returns what to warn of.
fn check_tensors(definition: &Module, checkpoint: &Checkpoint) -> Result<Vec<String>> {
    let weights = definition.weights();
    for (name, ty) in &weights {
        checkpoint.find(name, ty)?;
    }
    let mut warnings: Vec<String> = checkpoint.notes.iter().map(|&note| note.into()).collect();
    let used: Vec<&str> = weights.iter().map(|(name, _)| name.as_str()).collect();
    if let [first, rest @ ..] = &checkpoint.unused(&used)?[..] {
        let others = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
        warnings.push(format!("the model's definition does not use the tensor `{first}`{others}"));
    }
    Ok(warnings)
}
