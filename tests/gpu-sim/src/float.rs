//! Floating-point formats, described by their fields. Values pass through f64.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    NearestEven,
    NearestAway,
    TowardZero,
    Down,
    Up,
}

impl Rounding {
    #[inline]
    pub fn to_integer(self, x: f64) -> f64 {
        /// From here on an f64 has no fraction, so adding it rounds.
        const WHOLE: f64 = (1u64 << 52) as f64;
        match self {
            Self::NearestEven if x.abs() < WHOLE => (x.abs() + WHOLE - WHOLE).copysign(x),
            Self::NearestEven => x,
            Self::NearestAway => x.round(),
            Self::TowardZero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Specials {
    /// The top exponent holds infinity and NaNs.
    Ieee,
    /// Only the code of all ones is NaN.
    OneNan,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Float {
    exponent_bits: u32,
    mantissa_bits: u32,
    specials: Specials,
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl Float {
    pub const F64: Self = Self::new(11, 52, Specials::Ieee);
    pub const F32: Self = Self::new(8, 23, Specials::Ieee);
    /// It is held in the high bits of a word.
    pub const TF32: Self = Self::new(8, 10, Specials::Ieee);
    pub const F16: Self = Self::new(5, 10, Specials::Ieee);
    pub const BF16: Self = Self::new(8, 7, Specials::Ieee);
    pub const E5M2: Self = Self::new(5, 2, Specials::Ieee);
    pub const E4M3: Self = Self::new(4, 3, Specials::OneNan);
    pub const E3M2: Self = Self::new(3, 2, Specials::None);
    pub const E2M3: Self = Self::new(2, 3, Specials::None);
    pub const E2M1: Self = Self::new(2, 1, Specials::None);

    const fn new(exponent_bits: u32, mantissa_bits: u32, specials: Specials) -> Self {
        Self { exponent_bits, mantissa_bits, specials }
    }

    pub fn bits(self) -> u32 {
        1 + self.exponent_bits + self.mantissa_bits
    }

    pub fn sign_bit(self) -> u64 {
        1 << (self.bits() - 1)
    }

    pub fn has_infinity(self) -> bool {
        self.specials == Specials::Ieee
    }

    fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    fn max_code(self) -> u64 {
        let all_ones = self.sign_bit() - 1;
        match self.specials {
            Specials::Ieee => all_ones - (1 << self.mantissa_bits),
            Specials::OneNan => all_ones - 1,
            Specials::None => all_ones,
        }
    }

    /// Bits above the format's are ignored.
    #[inline]
    pub fn decode(self, code: u64) -> f64 {
        match self {
            Self::F64 => return f64::from_bits(code),
            Self::F32 => return f32::from_bits(code as u32).into(),
            _ => {}
        }
        let magnitude = code & (self.sign_bit() - 1);
        let value = if magnitude <= self.max_code() {
            let binade = (magnitude >> self.mantissa_bits).saturating_sub(1);
            let units = magnitude - (binade << self.mantissa_bits);
            units as i64 as f64
                * power_of_two(binade as i32 + self.min_exponent() - self.mantissa_bits as i32)
        } else if self.has_infinity() && magnitude == self.max_code() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code & self.sign_bit() == 0 { value } else { -value }
    }

    /// NaN becomes the positive code of all ones, which in a format without NaN is the greatest number.
    #[inline]
    pub fn encode(self, x: f64, rounding: Rounding, saturates: bool) -> u64 {
        match self {
            Self::F64 => return x.to_bits(),
            _ if x.is_nan() => return self.sign_bit() - 1,
            Self::F32 if rounding == Rounding::NearestEven && !saturates => {
                return (x as f32).to_bits().into();
            }
            _ => {}
        }
        let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(self.min_exponent(), 512);
        let units = rounding.to_integer(x * power_of_two(self.mantissa_bits as i32 - exponent)).abs();
        let code =
            (((exponent - self.min_exponent()) as u64) << self.mantissa_bits).saturating_add(units as u64);
        let rounds_inward = x.is_finite() && rounding.to_integer(0.75f64.copysign(x)) == 0.0;
        let limit = self.max_code() + u64::from(self.has_infinity() && !saturates && !rounds_inward);
        code.min(limit) | if x.is_sign_negative() { self.sign_bit() } else { 0 }
    }

    /// Does what [`Float::encode`] does for ties to even, in integer arithmetic that vectorises.
    #[inline(always)]
    pub fn encode_nearest(self, x: f32, saturates: bool) -> u64 {
        const F32_MANTISSA_BITS: u32 = 23;
        let magnitude = x.abs().to_bits();
        let exponent = (magnitude >> F32_MANTISSA_BITS).max(1);
        let significand = magnitude - ((exponent - 1) << F32_MANTISSA_BITS);
        // Below the format's least exponent, further bits are dropped.
        let least = (self.min_exponent() + 127) as u32;
        let dropped = (F32_MANTISSA_BITS - self.mantissa_bits + least.saturating_sub(exponent)).min(31);
        let is_odd = significand >> dropped & 1;
        let units = (significand + (1 << (dropped - 1)) - 1 + is_odd) >> dropped;
        let code = (exponent.saturating_sub(least) << self.mantissa_bits) + units;
        let limit = self.max_code() + u64::from(self.has_infinity() && !saturates);
        let sign = if x.is_sign_negative() { self.sign_bit() } else { 0 };
        if x.is_nan() { self.sign_bit() - 1 } else { u64::from(code).min(limit) | sign }
    }

    /// Subnormal numbers become zeros of the same sign.
    pub fn flush(self, code: u64) -> u64 {
        let is_subnormal = (code & (self.sign_bit() - 1)) >> self.mantissa_bits == 0;
        if is_subnormal { code & self.sign_bit() } else { code }
    }
}

/// A block scale that is a power of two.
pub fn decode_ue8m0(code: u8) -> f32 {
    if code == u8::MAX { f32::NAN } else { power_of_two(i32::from(code) - 127) as f32 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn each_rounding_agrees_with_a_search_of_all_codes(mantissa in -2.0..2.0f64, exponent in -26..18) {
            let x = mantissa * power_of_two(exponent);
            for format in [Float::F16, Float::E5M2, Float::E4M3, Float::E3M2, Float::E2M3, Float::E2M1] {
                let finite = || (0..1 << format.bits()).map(|code| format.decode(code)).filter(|value| value.is_finite());
                let max = finite().fold(0.0, f64::max);
                let below = finite().filter(|&value| value <= x).fold(-max, f64::max);
                let above = finite().filter(|&value| value >= x).fold(max, f64::min);
                let round = |rounding| format.decode(format.encode(x, rounding, true));
                prop_assert_eq!([round(Rounding::Down), round(Rounding::Up)], [below, above]);
                prop_assert_eq!(round(Rounding::TowardZero), if x < 0.0 { above } else { below });
                prop_assert_eq!(round(Rounding::NearestEven), if x - below < above - x { below } else { above });
            }
        }

        #[test]
        fn the_quick_rounding_is_the_general_one(high in any::<u16>(), low in prop::sample::select(vec![0, 1, 0x1000, 0x3000, 0x8000, 0xffff])) {
            // Every exponent is tried, with mantissas on and beside ties.
            for exponent in 0..256 {
                let x = f32::from_bits(u32::from(high & 0x807f) << 16 | exponent << 23 | low);
                for format in [Float::BF16, Float::F16, Float::E5M2, Float::E4M3, Float::E3M2, Float::E2M3, Float::E2M1] {
                    for saturates in [false, true] {
                        prop_assert_eq!(format.encode_nearest(x, saturates), format.encode(x.into(), Rounding::NearestEven, saturates));
                    }
                }
            }
        }

        #[test]
        fn the_general_path_rounds_f32_as_the_host_does(x in prop::num::f64::NORMAL, exponent in -152..128) {
            let x = x.signum() * f64::from_bits(x.to_bits() & ((1 << 52) - 1) | 1f64.to_bits()) * power_of_two(exponent - 1);
            prop_assert_eq!(Float::F32.encode(x, Rounding::NearestEven, true), u64::from((x as f32).to_bits()));
        }
    }
}
