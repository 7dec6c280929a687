//! The types that modifiers name.

use crate::float::Float;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Pred,
    Bits(u32),
    Unsigned(u32),
    Signed(u32),
    /// One or two numbers of a format.
    Float(Float, u32),
}

impl Type {
    pub const B32: Self = Self::Bits(32);
    pub const B64: Self = Self::Bits(64);
    pub const F32: Self = Self::Float(Float::F32, 1);

    pub fn named(name: &str) -> Option<Self> {
        let (format, count) = name.strip_suffix("x2").map_or((name, 1), |format| (format, 2));
        let float = match format {
            "f64" => Float::F64,
            "f32" => Float::F32,
            "tf32" => Float::TF32,
            "f16" => Float::F16,
            "bf16" => Float::BF16,
            "e5m2" => Float::E5M2,
            "e4m3" => Float::E4M3,
            "e3m2" => Float::E3M2,
            "e2m3" => Float::E2M3,
            "e2m1" => Float::E2M1,
            _ if name == "pred" => return Some(Self::Pred),
            _ => {
                let (kind, bits) = name.split_at_checked(1)?;
                let bits = bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
                return [("b", Self::Bits(bits)), ("u", Self::Unsigned(bits)), ("s", Self::Signed(bits))]
                    .into_iter()
                    .find_map(|(letter, ty)| (letter == kind).then_some(ty));
            }
        };
        Some(Self::Float(float, count)).filter(|ty| ty.bits() <= 64)
    }

    /// The room that one number takes.
    pub fn element_bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format, _) => format.bits().next_power_of_two(),
        }
    }

    pub fn bits(self) -> u32 {
        self.element_bits() * if let Self::Float(_, count) = self { count } else { 1 }
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// Widens a value of this type to 64 bits, with its sign if it has one.
    #[inline]
    pub fn extender(self) -> impl Fn(u64) -> u64 + Copy + Send + Sync + 'static {
        let mask = u64::MAX >> (64 - self.bits());
        let sign = u64::from(self.is_signed()) << (self.bits() - 1);
        move |value| ((value & mask) ^ sign).wrapping_sub(sign)
    }

    /// The number that a value of this integer type stands for.
    pub fn integer(self, value: u64) -> i128 {
        let wide = self.extender()(value);
        if self.is_signed() { (wide as i64).into() } else { wide.into() }
    }

    pub fn saturate(self, number: i128) -> u64 {
        let max = (1i128 << (self.bits() - u32::from(self.is_signed()))) - 1;
        number.clamp(if self.is_signed() { -max - 1 } else { 0 }, max) as u64
    }
}

/// The `index`-th field of `bits` bits, from the low end.
#[inline]
pub fn field(value: u64, index: u32, bits: u32) -> u64 {
    value >> (index * bits) & (u64::MAX >> (64 - bits))
}
