//! Turns the files that clients send into the pixels that a model takes. A file that comes again is only looked up.

mod decode;
mod recent;
mod resize;

use std::borrow::Cow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use eitri_ir::human_bytes;
use eitri_ir::image::{CHANNELS, ImageSize, Vision};
pub use recent::Recent;
pub use resize::fitted_size;
use sha2::{Digest as _, Sha256};

use crate::prompt::PromptError;

pub const MAX_FILE_BYTES: usize = 32 << 20;
/// A phone's photo of 64 megapixels has a little less.
pub const MAX_PIXELS: usize = 1 << 26;
pub const MAX_IMAGES: usize = 256;
pub const MAX_PROMPT_PIXELS: usize = 1 << 30;
pub const MAX_ASPECT_RATIO: usize = 200;
/// The resized images that are kept. With patches of 16 pixels, this holds those of 87,000 tokens.
const CACHE_BYTES: usize = 256 << 20;

/// Clients choose the images, so the hash is one for which they cannot make two collide.
pub type Digest = [u8; 32];

/// An image as it was sent.
#[derive(Clone, Debug)]
pub struct ImageFile {
    /// The request's field or the file's path, for a refusal to name.
    pub name: String,
    pub data: ImageData,
}

#[derive(Clone, Debug)]
pub enum ImageData {
    Bytes(Arc<[u8]>),
    Base64(Arc<str>),
    /// A client gave a URL, a path or the id of an upload.
    Elsewhere,
}

/// The error continues a sentence that starts with the image's name.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error(
        "is an image, and this model takes only text; leave it out, or serve a model with a vision tower"
    )]
    NoTower,
    #[error("is an image, and only a user's message or a tool's result may have one")]
    WrongRole,
    #[error(
        "does not hold the image itself, and the server fetches no URL and opens no path; send the image as a data URL or in base64"
    )]
    Elsewhere,
    #[error("is not base64, and the server fetches no URL and opens no path; send the image as a data URL")]
    NotBase64,
    #[error("is not a PNG, JPEG, WebP or GIF image; convert it to one of those")]
    UnknownFormat,
    #[error("is cut short or damaged ({0}); send the whole file again")]
    Damaged(String),
    #[error("is larger than the {} that an image may have; compress it", human_bytes(MAX_FILE_BYTES))]
    TooManyBytes,
    #[error("has {width} x {height} pixels, and an image may have {MAX_PIXELS}; scale it down")]
    TooManyPixels { width: usize, height: usize },
    #[error("has {width} x {height} pixels, and one side may be {MAX_ASPECT_RATIO} times the other; crop it")]
    TooNarrow { width: usize, height: usize },
    #[error(
        "is beyond the {MAX_IMAGES} images or the {MAX_PROMPT_PIXELS} pixels that a prompt may have; send fewer"
    )]
    TooMany,
}

/// An image at the size that the model sees it.
pub struct Image {
    pub size: ImageSize,
    /// Each pixel's red, green and blue, in reading order.
    pub pixels: Vec<u8>,
    /// It stands for the size and the pixels.
    pub digest: Digest,
}

/// A file whose header has passed the limits.
pub struct Opened<'a> {
    pub size: ImageSize,
    file: &'a ImageFile,
    key: Digest,
}

struct Known {
    image: Arc<Image>,
    /// The pixels before it was resized.
    file_pixels: usize,
}

pub struct ImageReader {
    pub vision: Vision,
    max_tokens: usize,
    /// Images are listed by the digests of their files.
    known: Mutex<Recent<Known>>,
}

impl ImageFile {
    pub fn refusal(&self, problem: ImageError) -> PromptError {
        PromptError::Image { name: self.name.clone(), problem }
    }

    fn key(&self) -> Result<Digest, ImageError> {
        match &self.data {
            ImageData::Bytes(bytes) => {
                Ok(Sha256::new_with_prefix("bytes").chain_update(bytes).finalize().into())
            }
            ImageData::Base64(text) => {
                Ok(Sha256::new_with_prefix("text").chain_update(&**text).finalize().into())
            }
            ImageData::Elsewhere => Err(ImageError::Elsewhere),
        }
    }

    fn bytes(&self) -> Result<Cow<'_, [u8]>, ImageError> {
        let bytes: Cow<[u8]> = match &self.data {
            ImageData::Bytes(bytes) => Cow::Borrowed(bytes),
            ImageData::Base64(text) => from_base64(text)?.into(),
            ImageData::Elsewhere => return Err(ImageError::Elsewhere),
        };
        if bytes.len() > MAX_FILE_BYTES { Err(ImageError::TooManyBytes) } else { Ok(bytes) }
    }
}

/// The `base64` command breaks its lines, and some libraries use the alphabet for URLs, or leave the padding out.
fn from_base64(text: &str) -> Result<Vec<u8>, ImageError> {
    let standard = |byte: u8| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let unpadded = text.trim_end().trim_end_matches('=');
    let digits: Vec<u8> = unpadded.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect();
    BASE64_STANDARD_NO_PAD.decode(digits).map_err(|_| ImageError::NotBase64)
}

impl ImageReader {
    /// Larger images are scaled down to `max_tokens`.
    pub fn new(vision: Vision, max_tokens: usize) -> Self {
        Self { vision, max_tokens, known: Mutex::new(Recent::new(CACHE_BYTES)) }
    }

    fn known(&self) -> MutexGuard<'_, Recent<Known>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Checks the headers of a prompt's files, and decodes none.
    pub fn open<'a>(&self, files: &[&'a ImageFile]) -> Result<Vec<Opened<'a>>, PromptError> {
        if let Some(beyond) = files.get(MAX_IMAGES) {
            return Err(beyond.refusal(ImageError::TooMany));
        }
        let mut opened = vec![];
        let mut all_pixels = 0;
        for &file in files {
            let (one, pixels) = self.open_one(file).map_err(|problem| file.refusal(problem))?;
            all_pixels += pixels;
            if all_pixels > MAX_PROMPT_PIXELS {
                return Err(file.refusal(ImageError::TooMany));
            }
            opened.push(one);
        }
        Ok(opened)
    }

    /// It also gives the file's pixels.
    fn open_one<'a>(&self, file: &'a ImageFile) -> Result<(Opened<'a>, usize), ImageError> {
        let key = file.key()?;
        if let Some(Known { image, file_pixels }) = self.known().get(&key) {
            return Ok((Opened { size: image.size, file, key }, *file_pixels));
        }
        let [height, width] = decode::upright_sides(&file.bytes()?)?;
        let size = fitted_size([height, width], &self.vision, self.max_tokens);
        Ok((Opened { size, file, key }, height * width))
    }

    pub fn read(&self, Opened { size, file, key }: Opened) -> Result<Arc<Image>, PromptError> {
        if let Some(known) = self.known().get(&key) {
            return Ok(known.image.clone());
        }
        let decoded = file.bytes().and_then(|bytes| decode::upright_on_white(&bytes));
        let decoded = decoded.map_err(|problem| file.refusal(problem))?;
        let file_pixels = decoded.len() / CHANNELS;
        let pixels =
            resize::resize(decoded, [size.height, size.width].map(|side| side * self.vision.token_side()));
        let digest =
            Sha256::new_with_prefix((size.width as u64).to_le_bytes()).chain_update(&pixels).finalize();
        let image = Arc::new(Image { size, pixels, digest: digest.into() });
        self.known().insert(key, Known { image: image.clone(), file_pixels }, image.pixels.len());
        Ok(image)
    }
}

impl Image {
    /// Writes one row of the tower's input, ordered by channel, frame, line and column.
    pub fn write_patch(&self, vision: &Vision, patch: usize, numbers: &mut [f32]) {
        let side = vision.patch_side;
        let line_pixels = self.size.width * vision.token_side();
        let [top, left] = self.size.place_of(patch).map(|patches| patches * side);
        for (channel, frames) in numbers.chunks_mut(vision.frames * side * side).enumerate() {
            let factor = (f32::from(u8::MAX) * vision.deviation[channel]).recip();
            let offset = vision.mean[channel] / vision.deviation[channel];
            for (line, numbers) in frames.chunks_mut(side).enumerate() {
                let pixels =
                    self.pixels[((top + line % side) * line_pixels + left) * CHANNELS..].chunks(CHANNELS);
                for (number, pixel) in numbers.iter_mut().zip(pixels) {
                    *number = f32::from(pixel[channel]) * factor - offset;
                }
            }
        }
    }
}
