//! `cvt`.

use super::decoder::BLACKWELL;
use super::real::Mode;
use super::types::Type;
use super::{Decoded, Decoder, lanewise};
use crate::float::{Float, Rounding};

pub fn decode(d: &mut Decoder) -> Decoded {
    let to = d.ty()?;
    let from = d.ty()?;
    let result = d.result()?;
    for ty in [to, from] {
        check_target(d, ty)?;
    }
    let rounding = d.rounding();
    let flushes = d.flag("ftz");
    let clamps = d.flag("sat");
    let whole = d.choice(&[
        ("rni", Rounding::NearestEven),
        ("rzi", Rounding::TowardZero),
        ("rmi", Rounding::Down),
        ("rpi", Rounding::Up),
    ]);
    let mode = |format: Float, count: u32| Mode {
        flushes: flushes && format == Float::F32,
        ..Mode::plain(format, count)
    };

    let Type::Float(format, count) = to else {
        let Type::Float(format, 1) = from else {
            let [read, write] = [from, to].map(Type::extender);
            return if clamps {
                lanewise(result, d.sources(from)?, move |[a]| to.saturate(from.integer(a)))
            } else {
                lanewise(result, d.sources(from)?, move |[a]| write(read(a)))
            };
        };
        let input = mode(format, 1);
        let whole = whole.ok_or("it needs a rounding to integers, such as .rzi")?;
        let for_nan = if format == Float::F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
        return lanewise(result, d.sources(from)?, move |[a]| match input.read(a, 0) {
            x if x.is_nan() => for_nan,
            x => to.saturate(whole.to_integer(x) as i128),
        });
    };

    let saturates = d.flag("satfinite");
    let is_relu = d.flag("relu");
    if to.element_bits() <= 8 && !saturates {
        return Err("a conversion to 8 bits or fewer needs .satfinite".into());
    }
    let output = Mode {
        rounding: rounding.unwrap_or(Rounding::NearestEven),
        clamps,
        is_relu,
        saturates,
        ..mode(format, count)
    };
    let Type::Float(source, source_count) = from else {
        return lanewise(result, d.sources(from)?, move |[a]| {
            output.write(widen(from.integer(a), format), 0)
        });
    };
    // Most of a kernel's conversions round two f32 to nearest, which has a quicker way.
    let is_plain = output == Mode { saturates, ..Mode::plain(format, 2) };
    if from == Type::F32 && is_plain && whole.is_none() && !flushes {
        let bits = to.element_bits();
        let encode = move |word: u64| format.encode_nearest(f32::from_bits(word as u32), saturates);
        return lanewise(result, d.sources(from)?, move |[a, b]| encode(a) << bits | encode(b));
    }
    let input = mode(source, source_count);
    let convert = move |a: u64, from: u32, to: u32| {
        output.write(whole.map_or(input.read(a, from), |whole| whole.to_integer(input.read(a, from))), to)
    };
    match (count, source_count) {
        (1, 1) => lanewise(result, d.sources(from)?, move |[a]| convert(a, 0, 0)),
        // The first operand goes to the high half.
        (2, 1) => lanewise(result, d.sources(from)?, move |[a, b]| convert(a, 0, 1) | convert(b, 0, 0)),
        (2, 2) => lanewise(result, d.sources(from)?, move |[a]| convert(a, 1, 1) | convert(a, 0, 0)),
        _ => Err("it cannot make one number of two".into()),
    }
}

fn check_target(d: &Decoder, ty: Type) -> Decoded<()> {
    match ty {
        Type::Float(Float::E2M1 | Float::E2M3 | Float::E3M2, 2) => d.needs_specific(&BLACKWELL),
        Type::Float(Float::E4M3 | Float::E5M2, 2) => d.needs_sm(89),
        Type::Float(format, _) if format.bits() <= 8 => Err("these formats convert only in pairs".into()),
        _ => Ok(()),
    }
}

/// An integer as an f64 from which `format` rounds as it would from the integer.
fn widen(number: i128, format: Float) -> f64 {
    const DROPPED: i128 = (1 << 11) - 1;
    if format == Float::F64 || number.abs() < 1 << 53 || number & DROPPED == 0 {
        number as f64
    } else {
        (number & !DROPPED | (DROPPED + 1)) as f64
    }
}
