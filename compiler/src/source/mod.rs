//! Finds the model that a `MODEL` argument names.

mod hub;
pub mod ir_text;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use eitri_ir::artifact::GGUF_ADVICE;
use eitri_ir::image::Vision;
use eitri_models::{
    BUILT_IN, Checkpoint, Config, Definition, define, define_with_vision, define_without_checkpoint,
    is_usually_saved, read_vision,
};

use crate::passes::calibrate::Calibration;
use crate::passes::quantize::FormatRule;

/// Where a model's weights come from.
#[derive(Clone, Copy, PartialEq)]
pub enum WeightSource {
    Checkpoint,
    Random(u64),
    Absent,
}

/// What else goes into an artifact.
#[derive(Clone, Default)]
pub struct Extras {
    /// A branch, tag or commit of the hub.
    pub revision: Option<String>,
    /// A definition in IR text, in place of the one that the config names.
    pub graph: Option<PathBuf>,
    pub calibration: Option<Calibration>,
    /// The bits that a weight may take on average.
    pub bits: Option<f64>,
    /// These give some weights formats of their own.
    pub formats: Vec<FormatRule>,
    /// Whether to leave out a vision tower.
    pub no_vision: bool,
}

pub(crate) struct Loaded {
    pub config: Config,
    pub definition: Definition,
    pub checkpoint: Option<Checkpoint>,
    /// What the user should know of the definition.
    pub warnings: Vec<String>,
}

/// A model's files on this machine, or a built-in definition.
pub struct Source {
    /// The hub id, or the folder's or the definition's name.
    pub name: String,
    /// A built-in definition has no folder.
    pub folder: Option<PathBuf>,
    pub revision: Option<String>,
    pub weights: WeightSource,
    pub extras: Extras,
    /// Where the weights come from, if they may not be in the folder yet.
    hub: Option<hub::Snapshot>,
}

impl Source {
    pub fn find(model: &Path, weights: WeightSource) -> Result<Self> {
        Self::find_with(model, weights, Extras::default())
    }

    /// A folder wins over a built-in definition or a hub id of the same spelling.
    pub fn find_with(model: &Path, weights: WeightSource, extras: Extras) -> Result<Self> {
        if extras.revision.is_some() && (model.exists() || built_in(model).is_some()) {
            bail!("--revision goes with a hub id; leave it out");
        }
        if is_gguf(model) {
            bail!("cannot use {}: {GGUF_ADVICE}", model.display());
        }
        if model.is_dir() {
            let folder = model.canonicalize().with_context(|| format!("cannot open {}", model.display()))?;
            let name = folder.file_name().map_or("model".into(), |name| name.to_string_lossy().into_owned());
            return Ok(Self { name, folder: Some(folder), revision: None, weights, extras, hub: None });
        }
        if model.exists() {
            bail!("{} is a file; name the checkpoint's folder, which holds config.json", model.display());
        }
        match (built_in(model), hub_id(model)) {
            (Some(name), _) if weights == WeightSource::Checkpoint => bail!(
                "{name} is a definition without weights; name a checkpoint, or run `eitri compile {name}` with --no-weights or --random-weights SEED"
            ),
            (Some(name), _) => {
                Ok(Self { name: name.into(), folder: None, revision: None, weights, extras, hub: None })
            }
            (_, Some((owner, name))) => hub::open(owner, name, weights, extras),
            _ => bail!(
                "{} does not exist, and is not a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct or one of {}",
                model.display(),
                BUILT_IN.join(", ")
            ),
        }
    }

    /// It maps the weights, or has only their headers if they are yet to be downloaded.
    pub(crate) fn load(&self) -> Result<Loaded> {
        let config = self.config()?;
        if let Some(file) = &self.extras.graph {
            // A text that cannot be used is refused before any fault of the weights' files.
            let checkpoint = self.checkpoint();
            let opened = checkpoint.as_ref().ok().and_then(Option::as_ref);
            let definition = ir_text::read(file, &config, opened, || self.vision(&config))?;
            return Ok(Loaded { config, definition, checkpoint: checkpoint?, warnings: vec![] });
        }
        // A config that cannot be used is refused before any fault of the weights.
        define_without_checkpoint(&config)?;
        let checkpoint = self.checkpoint()?;
        let has_tensor =
            |name: &str| checkpoint.as_ref().map_or(is_usually_saved(name), |saved| saved.has(name));
        // A tower that cannot be used does not keep the model from serving text.
        let mut warnings = vec![];
        let definition = match self.define_with_tower(&config, &has_tensor) {
            Ok(Some(definition)) => definition,
            Ok(None) => define(&config, &has_tensor)?,
            Err(error) => {
                warnings.push(format!("the model will take no images: {error:#}"));
                define(&config, &has_tensor)?
            }
        };
        Ok(Loaded { config, definition, checkpoint, warnings })
    }

    fn define_with_tower(
        &self,
        config: &Config,
        has_tensor: &dyn Fn(&str) -> bool,
    ) -> Result<Option<Definition>> {
        let Some(vision) = self.vision(config)? else { return Ok(None) };
        let definition = define_with_vision(config, Some(&vision), has_tensor)?;
        ensure!(definition.vision.is_some(), "config.json has a vision tower, and the weights do not");
        Ok(Some(definition))
    }

    /// How the checkpoint wants its images, if it says so and they are wanted.
    fn vision(&self, config: &Config) -> Result<Option<Vision>> {
        let Some(folder) = self.folder.as_ref().filter(|_| !self.extras.no_vision) else { return Ok(None) };
        Ok(read_vision(folder, config)?)
    }

    fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let (Some(folder), WeightSource::Checkpoint) = (&self.folder, self.weights) else { return Ok(None) };
        let Some(hub) = &self.hub else { return Ok(Some(Checkpoint::open(folder)?)) };
        match (Checkpoint::open_with(folder, |file| hub.shard(file)), hub.offline_remedy()) {
            (Err(error), Some(remedy)) => Err(error.context(remedy)),
            (opened, _) => opened.map(Some),
        }
    }

    /// The files of weights that are still only on the hub.
    pub(crate) fn absent_weights(&self) -> Result<Vec<String>> {
        if self.hub.is_none() {
            return Ok(vec![]);
        }
        Ok(self.checkpoint()?.map(|checkpoint| checkpoint.absent_files()).unwrap_or_default())
    }

    pub(crate) fn download(&self, files: &[String]) -> Result<()> {
        let Some(hub) = &self.hub else { return Ok(()) };
        for file in files {
            hub.required(file)?;
        }
        Ok(())
    }

    fn config(&self) -> Result<Config> {
        match &self.folder {
            Some(folder) => Ok(Config::read(&folder.join(Config::FILE))?),
            None => Config::built_in(&self.name).with_context(|| format!("{} is not built in", self.name)),
        }
    }

    /// Whether `path` is an existing file of the checkpoint, as opposed to an artifact beside it.
    pub fn holds(&self, path: &Path) -> bool {
        let namesake = path.file_name().and_then(|name| self.folder.as_ref()?.join(name).canonicalize().ok());
        namesake.is_some()
            && namesake == path.canonicalize().ok()
            && path.extension() != Some("eitri".as_ref())
    }

    /// The name without its owner.
    pub fn short_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or(&self.name)
    }
}

/// Whether it names a GGUF file, or a folder or hub repository of them. Converters end those names so.
pub fn is_gguf(model: &Path) -> bool {
    let has_the_name = |path: &Path| {
        // llama.cpp's hub ids may have a quantization after a colon.
        path.to_string_lossy().to_ascii_lowercase().split(':').any(|part| part.ends_with("gguf"))
    };
    match model.read_dir() {
        Ok(files) => {
            !model.join(Config::FILE).exists() && files.flatten().any(|file| has_the_name(&file.path()))
        }
        Err(_) => has_the_name(model),
    }
}

pub fn hub_id(model: &Path) -> Option<(&str, &str)> {
    let is_name = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    model
        .to_str()?
        .split_once('/')
        .filter(|(owner, name)| is_name(owner) && is_name(name) && !name.ends_with(".eitri"))
}

pub fn built_in(model: &Path) -> Option<&'static str> {
    BUILT_IN.into_iter().find(|name| model.to_str().is_some_and(|model| model.eq_ignore_ascii_case(name)))
}
