//! Tensor maps: the driver's checks on them, our own 128-byte encoding, and the walk over a box.

use crate::fault::{Checked, require};

const MAX_RANK: usize = 5;
const MAGIC: [u8; 8] = *b"tensrmap";
/// The driver's data types by their codes, with the bytes of an element and whether it is a float.
const DATA_TYPES: [(&str, u8, bool); 11] = [
    ("UINT8", 1, false),
    ("UINT16", 2, false),
    ("UINT32", 4, false),
    ("INT32", 4, false),
    ("UINT64", 8, false),
    ("INT64", 8, false),
    ("FLOAT16", 2, true),
    ("FLOAT32", 4, true),
    ("FLOAT64", 8, true),
    ("BFLOAT16", 2, true),
    ("FLOAT32_FTZ", 4, true),
];

/// A swizzle moves 16-byte chunks within rows of this many bytes. A row of 16 bytes moves nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Swizzle(pub usize);

impl Swizzle {
    pub const NONE: Self = Self(16);

    /// `first_line` is the 128-byte line at which the pattern starts.
    pub fn apply(self, address: usize, first_line: usize) -> usize {
        address ^ ((address >> 7).wrapping_sub(first_line) & (self.0 / 16 - 1)) << 4
    }
}

/// The arguments of `cuTensorMapEncodeTiled`. Lists are innermost first; the rest are the driver's codes.
#[derive(Clone, Debug, Default)]
pub struct TensorMapFields {
    pub address: u64,
    pub data_type: u32,
    pub dims: Vec<u64>,
    /// The strides are in bytes, for all dimensions but the first.
    pub strides: Vec<u64>,
    pub box_dims: Vec<u32>,
    pub element_strides: Vec<u32>,
    pub interleave: u32,
    pub swizzle: u32,
    pub oob_fill: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Axis {
    size: u64,
    stride: u64,
    box_size: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorMap {
    address: u64,
    axes: Vec<Axis>,
    pub(crate) swizzle: Swizzle,
    pub(crate) fills_with_nan: bool,
}

/// The part of one innermost row of a box that lies inside the tensor.
pub(crate) struct Run {
    pub address: u64,
    /// Where it lies in the dense box.
    pub within: std::ops::Range<usize>,
}

impl TensorMap {
    pub const BYTES: usize = 128;
    pub const ALIGNMENT: u64 = 64;

    pub fn data_type_code(name: &str) -> Option<u32> {
        DATA_TYPES.iter().position(|(known, ..)| *known == name).map(|code| code as u32)
    }

    pub fn new(fields: &TensorMapFields) -> Checked<Self> {
        let TensorMapFields { address, data_type, dims, strides, box_dims, element_strides, .. } = fields;
        let rank = dims.len();
        require!(
            (1..=MAX_RANK).contains(&rank),
            Undefined,
            "a tensor map's rank is 1 to {MAX_RANK}, not {rank}"
        );
        require!(
            [strides.len() + 1, box_dims.len(), element_strides.len()] == [rank; 3],
            Undefined,
            "a tensor map's lists differ in rank"
        );
        require!(
            (*data_type as usize) < DATA_TYPES.len(),
            Unsupported,
            "tensor maps of data type {data_type}"
        );
        require!(
            fields.interleave == 0
                && fields.swizzle <= 3
                && element_strides.iter().all(|&stride| stride == 1),
            Unsupported,
            "tensor maps with interleaving, element strides or wide swizzle atoms"
        );
        let (_, element, is_float) = DATA_TYPES[*data_type as usize];
        let swizzle = Swizzle(16 << fields.swizzle);
        require!(address.is_multiple_of(16), Undefined, "a tensor's address must be a multiple of 16");
        require!(
            dims.iter().all(|dim| (1..=1 << 32).contains(dim)),
            Undefined,
            "a tensor's sides are 1 to 2^32"
        );
        require!(
            strides.iter().all(|stride| stride % 16 == 0 && *stride < 1 << 40),
            Undefined,
            "strides are multiples of 16 below 2^40"
        );
        require!(
            box_dims.iter().all(|side| (1..=256).contains(side)),
            Undefined,
            "a box's sides are 1 to 256"
        );
        require!(fields.oob_fill <= u32::from(is_float), Undefined, "only floats can be filled with NaN");
        let row = box_dims[0] as usize * usize::from(element);
        require!(row.is_multiple_of(16), Undefined, "a box's rows must be multiples of 16 bytes, not {row}");
        if swizzle != Swizzle::NONE {
            require!(
                row <= swizzle.0,
                Undefined,
                "a box's rows of {row} bytes exceed its swizzle of {}",
                swizzle.0
            );
            require!(row == swizzle.0, Unsupported, "boxes narrower than their swizzle");
        }
        let strides = [u64::from(element)].into_iter().chain(strides.iter().copied());
        let axis = |((&size, stride), &box_size): ((&u64, u64), &u32)| Axis {
            size,
            stride,
            box_size: box_size as u16,
        };
        let axes = dims.iter().zip(strides).zip(box_dims).map(axis).collect();
        Ok(Self { address: *address, axes, swizzle, fills_with_nan: fields.oob_fill == 1 })
    }

    /// Bytes 8 to 11 stay unused: some programs clear bit 85 to work around a driver bug.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let mut bytes = [&self.address.to_le_bytes()[..], &[0; 4], &MAGIC].concat();
        bytes.extend([self.axes.len() as u8, self.swizzle.0 as u8, self.fills_with_nan.into()]);
        for Axis { size, stride, box_size } in &self.axes {
            bytes.extend([&size.to_le_bytes()[..], &stride.to_le_bytes(), &box_size.to_le_bytes()].concat());
        }
        std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
    }

    pub(crate) fn decode(bytes: &[u8]) -> Checked<Self> {
        let number = |bytes: &[u8]| crate::memory::from_bytes(bytes);
        let rank = usize::from(bytes[20]);
        let swizzle = Swizzle(bytes[21].into());
        let is_ours = bytes[12..20] == MAGIC
            && (1..=MAX_RANK).contains(&rank)
            && [16, 32, 64, 128].contains(&swizzle.0);
        require!(is_ours, Undefined, "the operand is not a tensor map");
        let axis = |bytes: &[u8]| Axis {
            size: number(&bytes[..8]),
            stride: number(&bytes[8..16]),
            box_size: number(&bytes[16..]) as u16,
        };
        let axes = bytes[23..].chunks(18).take(rank).map(axis).collect();
        Ok(Self { address: number(&bytes[..8]), axes, swizzle, fills_with_nan: bytes[22] != 0 })
    }

    pub(crate) fn rank(&self) -> usize {
        self.axes.len()
    }

    pub(crate) fn element_bytes(&self) -> usize {
        self.axes[0].stride as usize
    }

    pub(crate) fn box_bytes(&self) -> usize {
        self.axes.iter().fold(self.element_bytes(), |bytes, axis| bytes.saturating_mul(axis.box_size.into()))
    }

    /// What the box at `corner` has in common with the tensor.
    pub(crate) fn runs<'m>(&'m self, corner: &'m [i64]) -> impl Iterator<Item = Run> + 'm {
        let inner = self.axes[0];
        let element = self.element_bytes();
        let row_bytes = usize::from(inner.box_size) * element;
        let columns = corner[0].max(0)..(corner[0] + i64::from(inner.box_size)).min(inner.size as i64);
        (0..self.box_bytes() / row_bytes).filter_map(move |row| {
            let mut rest = row;
            let mut address = self.address + columns.start as u64 * inner.stride;
            for (axis, first) in self.axes.iter().zip(corner).skip(1) {
                let coordinate = u64::try_from(first + (rest % usize::from(axis.box_size)) as i64)
                    .ok()
                    .filter(|&at| at < axis.size)?;
                rest /= usize::from(axis.box_size);
                address = address.wrapping_add(coordinate.wrapping_mul(axis.stride));
            }
            let offset = |column: i64| row * row_bytes + (column - corner[0]) as usize * element;
            (!columns.is_empty()).then(|| Run { address, within: offset(columns.start)..offset(columns.end) })
        })
    }
}
