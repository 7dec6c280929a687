//! RoPE's options in `config.json`, with the precedence that transformers gives their several spellings.

use eitri_ir::{LinearScaling, Llama3Scaling, Real, Rope, RopeAxes, RopeScaling, YarnScaling};
use serde_json::{Map, Value as Json};

use crate::config::MAX_POSITIONS;
use crate::{Config, ModelError};

const DEFAULT_THETA: f64 = 10_000.0;
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The rotation of heads of `dim` columns.
pub(crate) fn read(config: &Config, dim: usize) -> Result<Rope, ModelError> {
    let options = options(config)?;
    let kind: Option<String> = options.optional("rope_type")?.or(options.optional("type")?);
    let scaling = match kind.as_deref() {
        None | Some("default") => None,
        Some("linear") => Some(RopeScaling::Linear(LinearScaling { factor: options.required("factor")? })),
        Some("llama3") => Some(RopeScaling::Llama3(Llama3Scaling {
            factor: options.required("factor")?,
            low: options.required("low_freq_factor")?,
            high: options.required("high_freq_factor")?,
            context: original_context(config, &options)?,
        })),
        Some("yarn") => Some(RopeScaling::Yarn(yarn(config, &options)?)),
        Some(other) => {
            return Err(ModelError::Unsupported {
                found: format!("the `rope_type` {other:?}"),
                supported: "unscaled RoPE, `linear`, `llama3` and `yarn`",
            });
        }
    };
    let share: f64 = options.within_or("partial_rotary_factor", 0.0..=1.0, 1.0)?;
    let theta: f64 = options.optional("rope_theta")?.unwrap_or(DEFAULT_THETA);
    if theta <= 0.0 {
        return Err(ModelError::Config(format!("`rope_theta` is {theta}, and must be positive")));
    }
    Ok(Rope { dim, rotary: (dim as f64 * share) as usize, theta: theta.into(), scaling, axes: None })
}

/// How a model that takes images shares its pairs among a row's coordinates. The default is that of transformers.
pub(crate) fn axes(config: &Config) -> Result<RopeAxes, ModelError> {
    let options = options(config)?;
    options.only("mrope_interleaved", &[true.into()], "pairs that take the axes in rotation")?;
    let [_, height, width] = options.optional::<[usize; 3]>("mrope_section")?.unwrap_or([11, 11, 10]);
    Ok(RopeAxes { height, width })
}

/// Users turn YaRN on to go beyond `max_position_embeddings`, and seldom raise that too.
pub(crate) fn max_context(config: &Config, rope: Rope) -> Result<usize, ModelError> {
    let stretched = match rope.scaling {
        Some(RopeScaling::Yarn(yarn)) => (yarn.context as f64 * yarn.factor.0) as usize,
        _ => 0,
    };
    Ok(config.max_context()?.max(stretched.min(MAX_POSITIONS)))
}

/// The older `rope_scaling` replaces `rope_parameters` whole. Fields beside them fill in what is missing.
fn options(config: &Config) -> Result<Config, ModelError> {
    let object = |key: &str| config.optional::<Map<String, Json>>(key).map(Option::unwrap_or_default);
    let parameters = object("rope_parameters")?;
    let scaling = object("rope_scaling")?;
    if let Some((key, _)) = parameters.iter().chain(&scaling).find(|(_, value)| value.is_object()) {
        return Err(ModelError::Unsupported {
            found: format!("RoPE options of their own for `{key}`"),
            supported: "one set of options for all layers",
        });
    }

    let mut options = if scaling.is_empty() { parameters.clone() } else { scaling };
    options.retain(|_, value| !value.is_null());
    for key in ["rope_theta", "partial_rotary_factor"] {
        if let Some(beside) = config.optional::<Json>(key)? {
            options.entry(key).or_insert(beside);
        }
        let stated = parameters.get(key).and_then(Json::as_f64);
        if stated.is_some() && stated != options.get(key).and_then(Json::as_f64) {
            return Err(ModelError::Config(format!(
                "`rope_scaling` takes the place of `rope_parameters`, and so overrides its `{key}`; \
                 move the fields of `rope_scaling` into `rope_parameters`"
            )));
        }
    }
    Ok(Config::of_fields(options))
}

fn original_context(config: &Config, options: &Config) -> Result<usize, ModelError> {
    match config.optional(ORIGINAL_CONTEXT)?.or(options.optional(ORIGINAL_CONTEXT)?) {
        Some(0) => Err(ModelError::Config(format!("`{ORIGINAL_CONTEXT}` is 0, and must be positive"))),
        Some(context) => Ok(context),
        None => config.max_context(),
    }
}

fn yarn(config: &Config, options: &Config) -> Result<YarnScaling, ModelError> {
    // A zero counts as not given.
    let number = |key: &str| options.optional::<f64>(key).map(|given| given.filter(|&number| number != 0.0));
    let context = original_context(config, options)?;
    let factor = options.optional("factor")?.unwrap_or(config.max_context()? as f64 / context as f64);
    let growth = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let usual_gain = match (number("mscale")?, number("mscale_all_dim")?) {
        (Some(rotated), Some(all)) => growth(rotated) / growth(all),
        _ => growth(1.0),
    };
    Ok(YarnScaling {
        factor: factor.into(),
        context,
        fast: number("beta_fast")?.unwrap_or(32.0).into(),
        slow: number("beta_slow")?.unwrap_or(1.0).into(),
        truncate: options.optional("truncate")?.unwrap_or(true),
        gain: options.optional::<Real>("attention_factor")?.unwrap_or(usual_gain.into()),
    })
}
