//! Decodes a PNG, JPEG, WebP or GIF file, once its header has passed the limits. An animation gives its first frame.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

use super::{ImageError, MAX_ASPECT_RATIO, MAX_PIXELS};

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// The height and the width that the image has once it is upright.
pub fn upright_sides(file: &[u8]) -> Result<[usize; 2], ImageError> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let (decoder, orientation) = open(file)?;
    let (width, height) = decoder.dimensions();
    let lies_on_its_side = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(if lies_on_its_side { [width, height] } else { [height, width] }.map(|side| side as usize))
}

pub fn upright_on_white(file: &[u8]) -> Result<RgbImage, ImageError> {
    let (decoder, orientation) = open(file)?;
    let mut image = DynamicImage::ImageRgb8(on_white(DynamicImage::from_decoder(decoder).map_err(damaged)?));
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The format is told by the file's start, since clients often name another.
fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation), ImageError> {
    let format = image::guess_format(file).ok().filter(|format| FORMATS.contains(format));
    let format = format.ok_or(ImageError::UnknownFormat)?;
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    let [width, height] = [width as usize, height as usize];
    if width * height > MAX_PIXELS {
        return Err(ImageError::TooManyPixels { width, height });
    }
    if width * height == 0 || width.max(height) > MAX_ASPECT_RATIO * width.min(height) {
        return Err(ImageError::TooNarrow { width, height });
    }
    if format == ImageFormat::Jpeg && !has_its_end(file) {
        return Err(ImageError::Damaged("the JPEG has no end marker".into()));
    }
    let orientation = decoder.orientation().map_err(damaged)?;
    Ok((decoder, orientation))
}

fn damaged(error: image::ImageError) -> ImageError {
    ImageError::Damaged(error.to_string().trim().into())
}

/// The JPEG decoder fills what a cut file lacks with grey. A thumbnail has an end marker of its own, and phones
/// append videos, so the marker is looked for after the segments that come before the picture.
fn has_its_end(jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    let mut rest = &jpeg[2..];
    loop {
        let skipped = match *rest {
            [0xff, START_OF_SCAN, ..] => return rest.windows(2).any(|pair| pair == END_OF_IMAGE),
            [0xff, 0xc0..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            [] => return false,
            // Bytes may fill the room between segments.
            _ => 1,
        };
        rest = rest.get(skipped..).unwrap_or_default();
    }
}

fn on_white(image: DynamicImage) -> RgbImage {
    const FULL: u32 = u8::MAX as u32;
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let mut blended = RgbImage::new(image.width(), image.height());
    for (to, from) in blended.pixels_mut().zip(image.pixels()) {
        let [red, green, blue, alpha] = from.0.map(u32::from);
        to.0 =
            [red, green, blue].map(|level| ((level * alpha + FULL * (FULL - alpha) + FULL / 2) / FULL) as u8);
    }
    blended
}
