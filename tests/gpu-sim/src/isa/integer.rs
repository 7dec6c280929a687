//! Integer arithmetic, logic and comparison.

use std::cmp::Ordering;

use super::types::{Type, field};
use super::{Decoded, Decoder, action, lanewise};
use crate::ptx::Operand;
use crate::state::Flow;

const U32: Type = Type::Unsigned(32);

fn integer_type(d: &mut Decoder) -> Decoded<Type> {
    match d.ty()? {
        Type::Float(..) => Err("it takes no floating-point type".into()),
        ty => Ok(ty),
    }
}

pub fn arithmetic(d: &mut Decoder) -> Decoded {
    let ty = integer_type(d)?;
    let result = d.result()?;
    let extend = ty.extender();
    let is_signed = ty.is_signed();
    let number = move |value| if is_signed { i128::from(extend(value) as i64) } else { extend(value).into() };
    let floor = if ["min", "max"].contains(&d.mnemonic) && d.flag("relu") { 0 } else { i128::MIN };
    let saturates = ["add", "sub"].contains(&d.mnemonic) && d.flag("sat");
    match d.mnemonic {
        "add" if saturates => {
            lanewise(result, d.sources(ty)?, move |[a, b]| ty.saturate(number(a) + number(b)))
        }
        "sub" if saturates => {
            lanewise(result, d.sources(ty)?, move |[a, b]| ty.saturate(number(a) - number(b)))
        }
        "add" => lanewise(result, d.sources(ty)?, |[a, b]| a.wrapping_add(b)),
        "sub" => lanewise(result, d.sources(ty)?, |[a, b]| a.wrapping_sub(b)),
        "neg" => lanewise(result, d.sources(ty)?, |[a]| a.wrapping_neg()),
        "abs" => lanewise(result, d.sources(ty)?, move |[a]| number(a).unsigned_abs() as u64),
        "min" => lanewise(result, d.sources(ty)?, move |[a, b]| number(a).min(number(b)).max(floor) as u64),
        "max" => lanewise(result, d.sources(ty)?, move |[a, b]| number(a).max(number(b)).max(floor) as u64),
        // The ISA leaves division by zero to the machine; this is what NVIDIA's give.
        "div" => lanewise(result, d.sources(ty)?, move |[a, b]| {
            number(a).checked_div(number(b)).unwrap_or(-1) as u64
        }),
        "rem" => lanewise(result, d.sources(ty)?, move |[a, b]| {
            number(a).checked_rem(number(b)).unwrap_or(-1) as u64
        }),
        "dp4a" => {
            let [left, right] = [ty, integer_type(d)?]
                .map(|ty| if ty.is_signed() { Type::Signed(8) } else { Type::Unsigned(8) });
            let product =
                move |a, b, byte| (left.integer(field(a, byte, 8)) * right.integer(field(b, byte, 8))) as u64;
            lanewise(result, d.sources(ty)?, move |[a, b, c]| {
                (0..4).fold(c, |sum, byte| sum.wrapping_add(product(a, b, byte)))
            })
        }
        _ => {
            let is_high = d.choose(&[("lo", false), ("wide", false), ("hi", true)])?;
            let [a, b] = d.sources(ty)?;
            let addend = if d.mnemonic == "mul" {
                d.constant(0)
            } else {
                d.source(Type::Bits(result.bits.max(ty.bits())))?
            };
            let bits = ty.bits();
            if is_high {
                lanewise(result, [a, b, addend], move |[a, b, c]| {
                    ((number(a).wrapping_mul(number(b)) >> bits) as u64).wrapping_add(c)
                })
            } else {
                lanewise(result, [a, b, addend], move |[a, b, c]| {
                    extend(a).wrapping_mul(extend(b)).wrapping_add(c)
                })
            }
        }
    }
}

pub fn logic(d: &mut Decoder) -> Decoded {
    let ty = integer_type(d)?;
    let result = d.result()?;
    match d.mnemonic {
        "and" => lanewise(result, d.sources(ty)?, |[a, b]| a & b),
        "or" => lanewise(result, d.sources(ty)?, |[a, b]| a | b),
        "xor" => lanewise(result, d.sources(ty)?, |[a, b]| a ^ b),
        "not" => lanewise(result, d.sources(ty)?, |[a]| !a),
        "lop3" => {
            let operands = d.sources(ty)?;
            let table = d.immediate()?;
            lanewise(result, operands, move |[a, b, c]| {
                let where_is = |value: u64, bit: usize| if bit == 0 { !value } else { value };
                let rows = (0..8).filter(|row| table >> row & 1 == 1);
                rows.fold(0, |ones, row| {
                    ones | where_is(a, row & 4) & where_is(b, row & 2) & where_is(c, row & 1)
                })
            })
        }
        "shf" => {
            let is_left = d.choose(&[("l", true), ("r", false)])?;
            let clamps = d.choose(&[("clamp", true), ("wrap", false)])?;
            lanewise(result, d.sources(ty)?, move |[low, high, count]| {
                let both = high << 32 | low;
                let count = if clamps { count.min(32) } else { count % 32 };
                if is_left { both << count >> 32 } else { both >> count }
            })
        }
        shift => {
            let operands = [d.source(ty)?, d.source(U32)?];
            let extend = ty.extender();
            match (shift, ty.is_signed()) {
                ("shl", _) => lanewise(result, operands, |[a, count]| a.unbounded_shl(count as u32)),
                (_, true) => {
                    lanewise(result, operands, move |[a, count]| (extend(a) as i64 >> count.min(63)) as u64)
                }
                (_, false) => {
                    lanewise(result, operands, move |[a, count]| extend(a).unbounded_shr(count as u32))
                }
            }
        }
    }
}

fn low_bits(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count as u32)
}

pub fn bit_field(d: &mut Decoder) -> Decoded {
    let ty = integer_type(d)?;
    let result = d.result()?;
    let extend = ty.extender();
    let unused = 64 - ty.bits();
    match d.mnemonic {
        "popc" => lanewise(result, d.sources(ty)?, move |[a]| extend(a).count_ones().into()),
        "clz" => {
            lanewise(result, d.sources(ty)?, move |[a]| ((a << unused).leading_zeros().min(ty.bits())).into())
        }
        "brev" => lanewise(result, d.sources(ty)?, move |[a]| a.reverse_bits() >> unused),
        "bfind" => {
            let gives_shift = d.flag("shiftamt");
            lanewise(result, d.sources(ty)?, move |[a]| {
                let position = if ty.integer(a) < 0 { !extend(a) } else { extend(a) }.checked_ilog2();
                position
                    .map_or(
                        u32::MAX,
                        |position| if gives_shift { ty.bits() - 1 - position } else { position },
                    )
                    .into()
            })
        }
        "bfe" => lanewise(result, [d.source(ty)?, d.source(U32)?, d.source(U32)?], move |[a, start, len]| {
            let start = (start & 0xff) as u32;
            let len = len & 0xff;
            let shifted = if ty.is_signed() {
                (extend(a) as i64 >> start.min(63)) as u64
            } else {
                extend(a).unbounded_shr(start)
            };
            let is_negative = ty.is_signed() && len > 0 && shifted >> (len - 1).min(63) & 1 == 1;
            if is_negative { shifted | !low_bits(len) } else { shifted & low_bits(len) }
        }),
        "bfi" => lanewise(
            result,
            [d.source(ty)?, d.source(ty)?, d.source(U32)?, d.source(U32)?],
            |[a, b, start, len]| {
                let [mask, inserted] =
                    [low_bits(len & 0xff), a].map(|value| value.unbounded_shl(start as u32 & 0xff));
                inserted & mask | b & !mask
            },
        ),
        _ => lanewise(result, d.sources(ty)?, |[a, b, selectors]| {
            let byte = |index: u32| {
                let selector = field(selectors, index, 4) as u32;
                let chosen = field(b << 32 | a, selector & 7, 8);
                (if selector < 8 { chosen } else { (chosen >> 7) * 0xff }) << (8 * index)
            };
            byte(0) | byte(1) | byte(2) | byte(3)
        }),
    }
}

/// The outcomes for which a comparison holds: less, equal, greater, unordered.
#[derive(Clone, Copy)]
pub struct Comparison(pub [bool; 4]);

impl Comparison {
    pub fn named(name: &str) -> Option<Self> {
        let ordered = |name| match name {
            "eq" => Some([false, true, false]),
            "ne" => Some([true, false, true]),
            "lt" | "lo" => Some([true, false, false]),
            "le" | "ls" => Some([true, true, false]),
            "gt" | "hi" => Some([false, false, true]),
            "ge" | "hs" => Some([false, true, true]),
            "num" => Some([true; 3]),
            _ => None,
        };
        let ([less, equal, greater], unordered) = match name.strip_suffix('u') {
            _ if name == "nan" => ([false; 3], true),
            Some(stem) => (ordered(stem)?, true),
            None => (ordered(name)?, false),
        };
        Some(Self([less, equal, greater, unordered]))
    }

    #[inline]
    pub fn holds(self, ordering: Option<Ordering>) -> bool {
        self.0[ordering.map_or(3, |ordering| (ordering as i8 + 1) as usize)]
    }
}

pub fn compare(d: &mut Decoder) -> Decoded {
    let ty = integer_type(d)?;
    // Flipping the sign bit turns a signed order into an unsigned one.
    let extend = ty.extender();
    let flip = u64::from(ty.is_signed()) << 63;
    set_predicates(d, ty, move |comparison, a, b| {
        let holds = comparison.holds(Some((extend(a) ^ flip).cmp(&(extend(b) ^ flip))));
        [holds, !holds]
    })
}

/// `setp`, given the two results of a comparison before any boolean operation.
pub fn set_predicates(
    d: &mut Decoder,
    ty: Type,
    test: impl Fn(Comparison, u64, u64) -> [bool; 2] + Send + Sync + 'static,
) -> Decoded {
    let comparison = d.take(Comparison::named).ok_or("it lacks a comparison")?;
    let combine = d.choice::<fn(bool, bool) -> bool>(&[
        ("and", |a, b| a & b),
        ("or", |a, b| a | b),
        ("xor", |a, b| a ^ b),
    ]);
    let is_pair = matches!(d.peek(), Some(Operand::Pair(_)));
    let results = d.result_pair()?;
    let [a, b] = d.sources(ty)?;
    if combine.is_none() && !is_pair {
        return lanewise(results[0], [a, b], move |[a, b]| test(comparison, a, b)[0].into());
    }
    let combine = combine.map(|combine| d.predicate().map(|other| (combine, other))).transpose()?;
    action(move |c| {
        let others = combine.map_or(0, |(_, other)| other.holds(c.registers));
        let outcome = |index: usize, lane: usize| {
            let holds = test(comparison, c.get(a)[lane], c.get(b)[lane])[index];
            u64::from(combine.map_or(holds, |(combine, _)| combine(holds, others >> lane & 1 == 1)))
        };
        let values = [0, 1].map(|index| std::array::from_fn(|lane| outcome(index, lane)));
        for (result, values) in results.into_iter().zip(&values) {
            c.set(result, values);
        }
        Ok(Flow::Next)
    })
}
