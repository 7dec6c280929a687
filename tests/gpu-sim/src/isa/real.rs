//! Floating-point arithmetic. It is done in f64 and then rounded, so approximate instructions are
//! more accurate here than on hardware, unless rounding is loose.

use super::approximate::{allowed_ulps, loosen};
use super::integer::set_predicates;
use super::types::{Type, field};
use super::{Decoded, Decoder, lanewise};
use crate::float::{Float, Rounding};

/// How an instruction reads and writes its numbers.
#[derive(Clone, Copy, PartialEq)]
pub struct Mode {
    pub format: Float,
    pub count: u32,
    pub rounding: Rounding,
    pub flushes: bool,
    /// Whether results are clamped to [0, 1].
    pub clamps: bool,
    pub is_relu: bool,
    /// Whether results are clamped to the finite numbers.
    pub saturates: bool,
}

impl Mode {
    pub fn plain(format: Float, count: u32) -> Self {
        Self {
            format,
            count,
            rounding: Rounding::NearestEven,
            flushes: false,
            clamps: false,
            is_relu: false,
            saturates: false,
        }
    }

    fn is_plain(self, format: Float, count: u32) -> bool {
        (self.format, self.count, self.rounding) == (format, count, Rounding::NearestEven)
            && !(self.flushes || self.clamps || self.is_relu)
    }

    fn width(self) -> u32 {
        self.format.bits().next_power_of_two()
    }

    /// tf32 lies in the high bits of its word.
    fn padding(self) -> u32 {
        if self.format == Float::TF32 { self.width() - self.format.bits() } else { 0 }
    }

    #[inline]
    pub fn read(self, value: u64, index: u32) -> f64 {
        let code = field(value, index, self.width()) >> self.padding();
        self.format.decode(if self.flushes { self.format.flush(code) } else { code })
    }

    #[inline]
    pub fn write(self, x: f64, index: u32) -> u64 {
        let x = if self.clamps {
            if x > 0.0 { x.min(1.0) } else { 0.0 }
        } else if self.is_relu && x <= 0.0 {
            0.0
        } else {
            x
        };
        let code = self.format.encode(x, self.rounding, self.saturates);
        (if self.flushes { self.format.flush(code) } else { code }) << (index * self.width() + self.padding())
    }

    fn apply<const N: usize>(
        self,
        d: &mut Decoder,
        f: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
    ) -> Decoded {
        let result = d.result()?;
        let operands = d.sources(Type::Float(self.format, self.count))?;
        lanewise(result, operands, move |words: [u64; N]| {
            (0..self.count).fold(0, |all, index| {
                let mut numbers = [0.0; N];
                for (number, word) in numbers.iter_mut().zip(words) {
                    *number = self.read(word, index);
                }
                all | self.write(f(numbers), index)
            })
        })
    }
}

/// The commonest instructions, in the host's own f32.
fn single<const N: usize>(d: &mut Decoder, f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static) -> Decoded {
    lanewise(d.result()?, d.sources(Type::F32)?, move |words: [u64; N]| {
        let mut numbers = [0.0; N];
        for (number, word) in numbers.iter_mut().zip(words) {
            *number = f32::from_bits(word as u32);
        }
        let result = f(numbers);
        if result.is_nan() { i32::MAX as u64 } else { result.to_bits().into() }
    })
}

/// `a + b` rounded to odd, so that rounding it again to a narrower format is as rounding once.
#[inline]
fn sum_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    let is_inexact = error.abs() > 0.0;
    let overshoots = is_inexact & (error.is_sign_negative() != sum.is_sign_negative());
    f64::from_bits((sum.to_bits() - u64::from(overshoots)) | u64::from(is_inexact))
}

/// `fma.rn.bf16x2`, with which kernels decode weights. It goes through f32, again rounded to odd.
#[inline(always)]
fn fma_bf16x2([a, b, c]: [u64; 3]) -> u64 {
    let half = |shift: u32| {
        let number = |word: u64| f64::from(f32::from_bits(((word >> shift) << 16) as u32));
        let exact = sum_to_odd(number(a) * number(b), number(c));
        let near = exact as f32;
        let odd = (near.to_bits() - u32::from(f64::from(near).abs() > exact.abs()))
            | u32::from(f64::from(near) != exact);
        u64::from(if exact.is_nan() { 0x7fff } else { (odd + 0x7fff + (odd >> 16 & 1)) >> 16 }) << shift
    };
    half(0) | half(16)
}

/// NaN loses unless `keeps_nan`, and -0 is less than +0.
#[inline]
pub fn extreme(a: f64, b: f64, is_max: bool, keeps_nan: bool) -> f64 {
    match (a.is_nan(), b.is_nan()) {
        (false, false) => {
            if a.total_cmp(&b).is_gt() == is_max {
                a
            } else {
                b
            }
        }
        _ if keeps_nan => f64::NAN,
        (true, _) => b,
        (false, true) => a,
    }
}

/// The forms whose last operand and result are f32, and whose other operands have 16 bits.
fn mixed(d: &mut Decoder, narrow: Mode, wide: Mode) -> Decoded {
    d.needs_sm(100)?;
    let result = d.result()?;
    let ty = Type::Float(narrow.format, 1);
    let a = d.source(ty)?;
    let sign = if d.mnemonic == "sub" { -1.0 } else { 1.0 };
    let b = match (d.mnemonic, wide.format, wide.count) {
        ("fma", Float::F32, 1) => d.source(ty)?,
        ("add" | "sub", Float::F32, 1) => d.constant(narrow.write(1.0, 0)),
        _ => return Err("only add, sub and fma mix 16-bit operands with f32".into()),
    };
    lanewise(result, [a, b, d.source(Type::F32)?], move |[a, b, c]| {
        wide.write(sum_to_odd(narrow.read(a, 0) * narrow.read(b, 0), sign * wide.read(c, 0)), 0)
    })
}

pub fn decode(d: &mut Decoder) -> Decoded {
    let ty @ Type::Float(format @ (Float::F64 | Float::F32 | Float::F16 | Float::BF16), count) = d.ty()?
    else {
        return Err("it takes only f64, f32, f16 and bf16".into());
    };
    if (format, count) == (Float::F32, 2) {
        d.needs_sm(100)?;
    }
    let rounding = d.rounding().unwrap_or(Rounding::NearestEven);
    if format == Float::F64 && rounding != Rounding::NearestEven {
        return Err("directed rounding of f64 is not simulated".into());
    }
    let mode = Mode {
        rounding,
        flushes: d.flag("ftz"),
        clamps: d.flag("sat"),
        is_relu: d.flag("relu"),
        ..Mode::plain(format, count)
    };
    if let Some(narrow) = d.choice(&[("f16", Float::F16), ("bf16", Float::BF16)]) {
        return mixed(d, Mode::plain(narrow, 1), mode);
    }
    let is_wide = format == Float::F64;
    let needs_care = !is_wide && (rounding != Rounding::NearestEven || format == Float::BF16);
    let is_single = mode.is_plain(Float::F32, 1);
    match d.mnemonic {
        "add" if is_single => single(d, |[a, b]| a + b),
        "sub" if is_single => single(d, |[a, b]| a - b),
        "mul" if is_single => single(d, |[a, b]| a * b),
        "fma" | "mad" if is_single => single(d, |[a, b, c]| a.mul_add(b, c)),
        "fma" if mode.is_plain(Float::BF16, 2) => lanewise(
            d.result()?,
            d.sources(ty)?,
            #[inline(always)]
            |[a, b, c]| fma_bf16x2([a, b, c]),
        ),
        "abs" if is_single => single(d, |[a]| a.abs()),
        "neg" if is_single => single(d, |[a]| -a),
        "setp" if is_single => set_predicates(d, ty, |comparison, a, b| {
            let holds = comparison.holds(f32::from_bits(a as u32).partial_cmp(&f32::from_bits(b as u32)));
            [holds, !holds]
        }),
        "add" if needs_care => mode.apply(d, |[a, b]| sum_to_odd(a, b)),
        "sub" if needs_care => mode.apply(d, |[a, b]| sum_to_odd(a, -b)),
        "add" => mode.apply(d, |[a, b]| a + b),
        "sub" => mode.apply(d, |[a, b]| a - b),
        "mul" => mode.apply(d, |[a, b]| a * b),
        "fma" | "mad" if is_wide => mode.apply(d, |[a, b, c]| a.mul_add(b, c)),
        "fma" | "mad" => mode.apply(d, |[a, b, c]| sum_to_odd(a * b, c)),
        "abs" => mode.apply(d, |[a]| a.abs()),
        "neg" => mode.apply(d, |[a]| -a),
        "copysign" => mode.apply(d, |[sign, a]| a.copysign(sign)),
        "min" | "max" => {
            let is_max = d.mnemonic == "max";
            let keeps_nan = d.flag("NaN");
            let pick = move |a, b| extreme(a, b, is_max, keeps_nan);
            if d.operands_left() < 4 && is_single {
                return single(d, move |[a, b]| pick(a.into(), b.into()) as f32);
            }
            if d.operands_left() < 4 {
                return mode.apply(d, move |[a, b]| pick(a, b));
            }
            d.needs_sm(100)?;
            let prepare: fn(f64) -> f64 = if d.flag("abs") { f64::abs } else { |x| x };
            mode.apply(d, move |[a, b, c]| pick(pick(prepare(a), prepare(b)), prepare(c)))
        }
        "setp" => set_predicates(d, ty, move |comparison, a, b| {
            let holds = |index| comparison.holds(mode.read(a, index).partial_cmp(&mode.read(b, index)));
            [holds(0), if count == 2 { holds(1) } else { !holds(0) }]
        }),
        function => {
            let is_approximate = d.one_of(&["approx", "full"]).is_some() && format == Float::F32;
            let Some(ulps) = allowed_ulps(function).filter(|_| is_approximate) else {
                return elementary(d, mode);
            };
            let result = d.peek_result()?;
            Ok(loosen(elementary(d, mode)?, result, ulps))
        }
    }
}

fn elementary(d: &mut Decoder, mode: Mode) -> Decoded {
    let is_flushed_single = mode == Mode { flushes: true, ..Mode::plain(Float::F32, 1) };
    let flush = |x: f32| if x.is_subnormal() { 0f32.copysign(x) } else { x };
    match d.mnemonic {
        "div" if mode.is_plain(Float::F32, 1) => single(d, |[a, b]| a / b),
        "div" => mode.apply(d, |[a, b]| a / b),
        "rcp" if is_flushed_single => single(d, move |[a]| flush(flush(a).recip())),
        "ex2" if is_flushed_single => single(d, move |[a]| flush(f64::from(a).exp2() as f32)),
        "rcp" => mode.apply(d, |[a]| a.recip()),
        "sqrt" => mode.apply(d, |[a]| a.sqrt()),
        "rsqrt" => mode.apply(d, |[a]| a.sqrt().recip()),
        "ex2" => mode.apply(d, |[a]| a.exp2()),
        "lg2" => mode.apply(d, |[a]| a.log2()),
        "sin" => mode.apply(d, |[a]| a.sin()),
        "cos" => mode.apply(d, |[a]| a.cos()),
        _ => mode.apply(d, |[a]| a.tanh()),
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn the_quick_bf16_fma_is_the_general_one() {
        let mode = Mode::plain(Float::BF16, 2);
        let mut random = SmallRng::seed_from_u64(1);
        for mask in [0xffff_ffff, 0xbfff_83ff, 0x8000_ff80].into_iter().cycle().take(300_000) {
            let words = [0xffff_ffff, mask, mask].map(|mask| random.random::<u64>() & mask);
            let general = |index| {
                let [a, b, c] = words.map(|word| mode.read(word, index));
                mode.write(sum_to_odd(a * b, c), index)
            };
            assert_eq!(fma_bf16x2(words), general(0) | general(1), "{words:x?}");
        }
    }
}
