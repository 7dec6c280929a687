//! Images as a model sees them: patches on their way through the tower, and tokens among a sequence's.

use bytemuck::{Pod, Zeroable};

/// A token stands for a *group*: a square with this many patches on a side.
pub const GROUP_SIDE: usize = 2;
pub const GROUP_PATCHES: usize = GROUP_SIDE * GROUP_SIDE;
pub const MAX_PATCHES: usize = 1 << 16;
/// A pixel has red, green and blue.
pub const CHANNELS: usize = 3;

/// How a checkpoint wants its images.
#[derive(Clone, Debug, PartialEq)]
pub struct Vision {
    /// The chat template writes it once for each image, and the prompt has it once for each group.
    pub token: u32,
    /// The pixels on a side of a patch.
    pub patch_side: usize,
    /// A patch has this many frames of a video. An image serves as all of them.
    pub frames: usize,
    /// An image is scaled until its area lies between these two.
    pub min_pixels: usize,
    pub max_pixels: usize,
    /// A channel's level, taken from 0 to 1, loses its mean and is divided by its deviation.
    pub mean: [f32; CHANNELS],
    pub deviation: [f32; CHANNELS],
}

impl Vision {
    /// The pixels on a side of a token.
    pub fn token_side(&self) -> usize {
        GROUP_SIDE * self.patch_side
    }

    /// The numbers in one row of the tower's input.
    pub fn patch_width(&self) -> usize {
        CHANNELS * self.frames * self.patch_side.pow(2)
    }
}

/// An image's height and width, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ImageSize {
    pub height: usize,
    pub width: usize,
}

impl ImageSize {
    pub const fn tokens(self) -> usize {
        self.height * self.width
    }

    pub const fn patches(self) -> usize {
        GROUP_PATCHES * self.tokens()
    }

    /// How many patches lie above one, and how many to its left. Groups come in reading order, and so do the
    /// patches of each.
    pub fn place_of(self, patch: usize) -> [usize; 2] {
        let group = patch / GROUP_PATCHES;
        let within = patch % GROUP_PATCHES;
        [
            group / self.width * GROUP_SIDE + within / GROUP_SIDE,
            group % self.width * GROUP_SIDE + within % GROUP_SIDE,
        ]
    }
}

/// Where an image's tokens lie in a sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageSpan {
    pub start: usize,
    pub size: ImageSize,
}

impl ImageSpan {
    pub fn end(self) -> usize {
        self.start + self.size.tokens()
    }
}

/// What RoPE turns a row by, in a model that takes images. Kernels read these as they lie here.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Coordinates {
    /// These are time, height and width. Text has the same number in all three.
    pub axes: [u32; 3],
    pub is_image: u32,
}

impl Coordinates {
    /// The coordinates of a position in a sequence that has these images, in order. An image takes only as much
    /// time as its longer side has tokens.
    pub fn at(position: usize, images: &[ImageSpan]) -> Self {
        let mut skipped = 0;
        for image in images.iter().take_while(|image| image.start <= position) {
            let ImageSize { height, width } = image.size;
            if position < image.end() {
                let time = image.start - skipped;
                let index = position - image.start;
                let axes = [time, time + index / width, time + index % width];
                return Self { axes: axes.map(|axis| axis as u32), is_image: 1 };
            }
            skipped += height * width - height.max(width);
        }
        Self { axes: [(position - skipped) as u32; 3], is_image: 0 }
    }
}
