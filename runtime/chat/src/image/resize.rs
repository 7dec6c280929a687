//! Chooses the size at which a model sees an image, and scales it to that, as transformers does.

use eitri_ir::image::{ImageSize, Vision};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

/// `sides` are the height and the width in pixels. Nothing is cropped or padded.
pub fn fitted_size(sides: [usize; 2], vision: &Vision, max_tokens: usize) -> ImageSize {
    let unit = vision.token_side() as f64;
    let most = vision.max_pixels.min(max_tokens * vision.token_side().pow(2)) as f64;
    let least = (vision.min_pixels as f64).min(most);
    let sides = sides.map(|side| side as f64);
    let area = sides[0] * sides[1];

    let mut tokens = sides.map(|side| (side / unit).round_ties_even());
    let rounded_area = tokens[0] * tokens[1] * unit * unit;
    if rounded_area > most {
        tokens = sides.map(|side| (side / (area / most).sqrt() / unit).floor());
    } else if rounded_area < least {
        tokens = sides.map(|side| (side * (least / area).sqrt() / unit).ceil());
    }

    // Rounding a short side up can pass the limit, and then the long side gives way.
    let [height, width] = tokens.map(|side| (side as usize).max(1));
    let short = height.min(width).min(max_tokens.isqrt());
    let long = height.max(width).min(max_tokens / short);
    if height <= width {
        ImageSize { height: short, width: long }
    } else {
        ImageSize { height: long, width: short }
    }
}

/// Each pass rounds and clamps, so their order shows. The library would go down before it goes across.
pub fn resize(image: RgbImage, [height, width]: [usize; 2]) -> Vec<u8> {
    let lines = image.height();
    let across = scale(&image, [lines, image.width()], [lines, width as u32]);
    scale(&across, [lines, width as u32], [height as u32, width as u32])
}

fn scale(pixels: &[u8], [from_height, from_width]: [u32; 2], [height, width]: [u32; 2]) -> Vec<u8> {
    const FITS: &str = "the sides are those of the pixels";
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::CatmullRom));
    let mut scaled = vec![0; height as usize * width as usize * size_of::<U8x3>()];
    let from = TypedImageRef::<U8x3>::from_buffer(from_width, from_height, pixels).expect(FITS);
    let mut to = TypedImage::<U8x3>::from_buffer(width, height, &mut scaled).expect(FITS);
    Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
    scaled
}
