//! `mma.sync` in the shapes m16n8kK.
//!
//! Lane `4g + t` holds the t-th word of each 16 bytes of row g, and of row g + 8 if there is one.
//! That goes for A, for the transpose of B, and with 32 bytes a row for the accumulator.

use super::product::{Element, Scales, accumulate_loosely, multiply};
use super::real::Mode;
use super::types::Type;
use super::{Decoded, Decoder, Meeting, action};
use crate::arch::WARP;
use crate::fault::{Checked, require};
use crate::float::Float;
use crate::state::{Context, Flow, Register};

const M: usize = 16;
const N: usize = 8;

/// A, or the transpose of B.
struct Fragment {
    element: Element,
    registers: Vec<Register>,
    rows: usize,
    /// The register of scales, and the selectors of their byte and their thread.
    scales: Option<(Register, Vec<Register>)>,
}

impl Fragment {
    fn decode(d: &mut Decoder, ty: Type, rows: usize, depth: usize) -> Decoded<Self> {
        let element = match ty {
            Type::Float(format, 1) => Element::of(format),
            Type::Signed(8) | Type::Unsigned(8) => Some(Element::byte(ty.is_signed())),
            _ => None,
        };
        let element = element.ok_or("the simulator does not multiply this type")?;
        let row_bits = depth * element.bits() as usize;
        if ![128, 256].contains(&row_bits) {
            return Err("the simulator does not know this shape for this type".into());
        }
        Ok(Self {
            element,
            registers: d.vector(Type::B32, rows * row_bits / (32 * WARP))?,
            rows,
            scales: None,
        })
    }

    fn gather(&self, c: &Context, depth: usize, scaling: Option<Scales>) -> Checked<Vec<f32>> {
        let halves = self.rows / 8;
        let row_words = self.registers.len() * WARP / self.rows;
        let mut words = [[0; 4]; 4 * WARP];
        for (index, &register) in self.registers.iter().enumerate() {
            let first = 8 * (index % halves) * row_words + index / halves * 4;
            for (lane, &word) in c.get(register).iter().enumerate() {
                words[first + lane / 4 * row_words + lane % 4] = (word as u32).to_le_bytes();
            }
        }
        let mut numbers = vec![0.0; self.rows * depth];
        self.element.unpack(words.as_flattened(), &mut numbers);
        if let Some(((words, selectors), scaling)) = self.scales.as_ref().zip(scaling) {
            let scales = Scales { first: c.uniform(selectors[0])? as usize, ..scaling };
            let thread = c.uniform(selectors[1])? as usize;
            require!(
                scales.is_valid() && thread * halves < 4,
                Undefined,
                "the scale selectors are out of range"
            );
            for (row, numbers) in numbers.chunks_mut(depth).enumerate() {
                scales.apply(c.get(*words)[4 * (row % 8) + thread * halves + row / 8] as u32, numbers);
            }
        }
        Ok(numbers)
    }
}

/// Where in the accumulator, row by row, one of a lane's four sums lies.
fn place(lane: usize, index: usize) -> usize {
    (lane / 4 + 8 * (index / 2)) * N + lane % 4 * 2 + index % 2
}

fn gather_sums(c: &Context, registers: &[Register]) -> [f32; M * N] {
    let mut sums = [0.0; M * N];
    for (index, &register) in registers.iter().enumerate() {
        for (lane, &word) in c.get(register).iter().enumerate() {
            sums[place(lane, index)] = f32::from_bits(word as u32);
        }
    }
    sums
}

fn block_scaling(d: &mut Decoder) -> Decoded<Option<Scales>> {
    if !d.flag("block_scale") {
        return Ok(None);
    }
    d.needs_specific(&[120, 121])?;
    let usual = d.choose(&[("kind::mxf8f6f4", 1), ("kind::mxf4", 2), ("kind::mxf4nvf4", 4)])?;
    let count =
        d.choice(&[("scale_vec::1X", 1), ("scale_vec::2X", 2), ("scale_vec::4X", 4)]).unwrap_or(usual);
    Ok(Some(Scales { count, first: 0, is_power_of_two: d.choose(&[("ue8m0", true), ("ue4m3", false)])? }))
}

pub fn decode(d: &mut Decoder) -> Decoded {
    d.expect(&["sync", "aligned", "row", "col"])?;
    d.meeting = Meeting::WholeWarp;
    let depth = d.count("m16n8k").ok_or("the simulator knows only the shapes m16n8kK")?;
    let scaling = block_scaling(d)?;
    let saturates = d.flag("satfinite");
    let [sum_type, a_type, b_type, c_type] = [d.ty()?, d.ty()?, d.ty()?, d.ty()?];
    match a_type {
        Type::Float(Float::E4M3 | Float::E5M2, _) => d.needs_sm(89)?,
        Type::Float(Float::E2M1, _) if scaling.is_none() => {
            return Err("the simulator multiplies e2m1 only with block scales".into());
        }
        _ => {}
    }
    let half = match sum_type {
        Type::F32 | Type::Signed(32) if c_type == sum_type => None,
        Type::Float(Float::F16, 1) if c_type == sum_type => Some(Mode::plain(Float::F16, 2)),
        _ => return Err("the simulator accumulates only f32, f16 or s32 into the same".into()),
    };
    let count = if half.is_some() { 2 } else { 4 };
    let results = d.results(count)?;
    let mut a = Fragment::decode(d, a_type, M, depth)?;
    let mut b = Fragment::decode(d, b_type, N, depth)?;
    let addends = d.vector(Type::B32, count)?;
    if scaling.is_some() {
        for fragment in [&mut a, &mut b] {
            fragment.scales = Some((d.source(Type::B32)?, d.vector(Type::Bits(16), 2)?));
        }
    }

    action(move |c| {
        let [a, b] = [a.gather(c, depth, scaling)?, b.gather(c, depth, scaling)?];
        if c.grid.rounds_loosely && sum_type == Type::F32 {
            let mut sums = gather_sums(c, &addends);
            accumulate_loosely(&a, &b, depth, &mut sums);
            for (index, &result) in results.iter().enumerate() {
                c.set(result, &std::array::from_fn(|lane| sums[place(lane, index)].to_bits().into()));
            }
            return Ok(Flow::Next);
        }
        let products = multiply(&a, &b, depth);
        let product = |lane: usize, index: usize| products[place(lane, index)];
        let sum = |index: usize, lane: usize, old: u64| match half {
            Some(mode) => (0..2).fold(0, |all, i| {
                all | mode.write(mode.read(old, i) + f64::from(product(lane, 2 * index + i as usize)), i)
            }),
            _ if saturates => sum_type.saturate(sum_type.integer(old) + product(lane, index) as i128),
            _ => old.wrapping_add(product(lane, index) as i64 as u64),
        };
        let mut sums = [[0; WARP]; 4];
        for (index, (sums, &old)) in sums.iter_mut().zip(&addends).enumerate() {
            let lanes = sums.iter_mut().zip(c.get(old)).enumerate();
            if sum_type == Type::F32 {
                for (lane, (new, &old)) in lanes {
                    *new = (f32::from_bits(old as u32) + product(lane, index)).to_bits().into();
                }
            } else {
                for (lane, (new, &old)) in lanes {
                    *new = sum(index, lane, old);
                }
            }
        }
        for (&result, sums) in results.iter().zip(&sums) {
            c.set(result, sums);
        }
        Ok(Flow::Next)
    })
}
