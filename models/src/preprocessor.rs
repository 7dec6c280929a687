//! Reads how a checkpoint wants its images, as transformers does.

use std::path::Path;

use eitri_ir::image::{CHANNELS, GROUP_SIDE, Vision};
use serde_json::{Map, Value as Json};

use crate::files::read_json;
use crate::{Config, ModelError};

const PREPROCESSOR_FILE: &str = "preprocessor_config.json";
/// Newer versions of transformers save the same fields here, under `image_processor`.
const PROCESSOR_FILE: &str = "processor_config.json";
pub const IMAGE_FILES: [&str; 2] = [PREPROCESSOR_FILE, PROCESSOR_FILE];

// These are the defaults of transformers. The filter is Pillow's number for the cubic one.
const IMAGE_TOKEN: u32 = 248_056;
const CUBIC_FILTER: u8 = 3;

const MAX_PATCH_SIDE: usize = 64;
const MAX_FRAMES: usize = 16;

/// There is none if the folder has no preprocessor config, or the model's config has no tower.
pub fn read_vision(folder: &Path, config: &Config) -> Result<Option<Vision>, ModelError> {
    if !config.has_tower() {
        return Ok(None);
    }
    for file in [PROCESSOR_FILE, PREPROCESSOR_FILE] {
        let path = folder.join(file);
        if !path.exists() {
            continue;
        }
        let mut saved: Json = read_json(&path)?;
        let fields = if file == PROCESSOR_FILE { saved.get_mut("image_processor") } else { Some(&mut saved) };
        let Some(Json::Object(fields)) = fields else { continue };
        let token = config.optional("image_token_id")?.unwrap_or(IMAGE_TOKEN);
        let vision = vision_of(&Config::of_fields(std::mem::take(fields)), token);
        return vision.map(Some).map_err(|error| error.blaming(path));
    }
    Ok(None)
}

fn vision_of(options: &Config, token: u32) -> Result<Vision, ModelError> {
    for step in ["do_resize", "do_rescale", "do_normalize"] {
        options.only(step, &[true.into()], "images that are resized and normalised")?;
    }
    options.only("merge_size", &[GROUP_SIDE.into()], "tokens of 2 x 2 patches")?;
    options.only("resample", &[CUBIC_FILTER.into()], "the cubic filter")?;
    options.only("rescale_factor", &[(1.0 / 255.0).into()], "levels of eight bits")?;
    // Despite their names, these two edges are areas.
    let size = Config::of_fields(options.optional::<Map<String, Json>>("size")?.unwrap_or_default());
    let area = |key: &str, edge: &str| options.optional(key)?.map_or_else(|| size.required(edge), Ok);
    let vision = Vision {
        token,
        patch_side: options.within("patch_size", 1..=MAX_PATCH_SIDE)?,
        frames: options.within_or("temporal_patch_size", 1..=MAX_FRAMES, 2)?,
        min_pixels: area("min_pixels", "shortest_edge")?,
        max_pixels: area("max_pixels", "longest_edge")?,
        mean: options.required::<[f32; CHANNELS]>("image_mean")?,
        deviation: options.required::<[f32; CHANNELS]>("image_std")?,
    };
    if !vision.deviation.iter().all(|&deviation| deviation > 0.0) {
        return Err(ModelError::Config("`image_std` must be positive".into()));
    }
    if vision.max_pixels < vision.min_pixels.max(1) {
        return Err(ModelError::Config(
            "`longest_edge`, or `max_pixels`, must be positive, and at least the other bound".into(),
        ));
    }
    Ok(vision)
}
