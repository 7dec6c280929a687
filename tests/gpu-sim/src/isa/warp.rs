//! Exchanges between the lanes of a warp. None of them orders memory.

use super::atomic::combiner;
use super::types::Type;
use super::{Decoded, Decoder, Meeting, action};
use crate::arch::{WARP, lanes_of};
use crate::fault::require;
use crate::state::{Context, Flow, Register};

pub fn decode(d: &mut Decoder) -> Decoded {
    if d.mnemonic == "activemask" {
        d.expect(&["b32"])?;
        let result = d.result()?;
        return action(move |c| {
            c.set(result, &[c.active.into(); WARP]);
            Ok(Flow::Next)
        });
    }
    d.expect(&["sync"])?;
    match d.mnemonic {
        "shfl" => shuffle(d),
        "vote" => {
            /// Computes a vote's result from the lanes that say yes, and all the lanes that take part.
            type Count = fn(u32, u32) -> u32;
            let modes: [(&str, Count); 4] = [
                ("ballot", |ayes, _| ayes),
                ("any", |ayes, _| (ayes != 0).into()),
                ("all", |ayes, members| (ayes == members).into()),
                ("uni", |ayes, members| (ayes == 0 || ayes == members).into()),
            ];
            let count = d.choose(&modes)?;
            d.ty()?;
            let results = d.result_pair()?;
            let vote = d.predicate()?;
            collective(d, results, move |c, _, members| {
                [count(vote.holds(c.registers) & members, members).into(), 0]
            })
        }
        "elect" => {
            d.needs_sm(90)?;
            let results = d.result_pair()?;
            collective(d, results, |_, lane, members| {
                [members.trailing_zeros().into(), (lane as u32 == members.trailing_zeros()).into()]
            })
        }
        "redux" => {
            let ty = d.ty()?;
            let combine = combiner(d, ty)
                .filter(|_| ty != Type::F32)
                .ok_or("the simulator knows it only for integers")?;
            let results = d.result_pair()?;
            let source = d.source(ty)?;
            collective(d, results, move |c, _, members| {
                [
                    lanes_of(members)
                        .map(|member| c.get(source)[member])
                        .reduce(|a, b| combine(a, b, 0))
                        .unwrap_or(0),
                    0,
                ]
            })
        }
        _ => {
            let needs_all = d.choose(&[("any", false), ("all", true)])?;
            let ty = d.ty()?;
            let results = d.result_pair()?;
            let source = d.source(ty)?;
            collective(d, results, move |c, lane, members| {
                let alike = lanes_of(members)
                    .filter(|&other| c.get(source)[other] == c.get(source)[lane])
                    .fold(0, |mask, other| mask | 1 << other);
                [if needs_all && alike != members { 0 } else { alike.into() }, (alike == members).into()]
            })
        }
    }
}

fn members(d: &mut Decoder) -> Decoded<Register> {
    let members = d.source(Type::B32)?;
    d.meeting = Meeting::Members(members);
    Ok(members)
}

/// `outcome` gives a lane's results, from the members that have not exited.
fn collective(
    d: &mut Decoder,
    results: [Register; 2],
    outcome: impl Fn(&Context, usize, u32) -> [u64; 2] + Send + Sync + 'static,
) -> Decoded {
    let members = members(d)?;
    action(move |c| {
        let mut values = [[0; WARP]; 2];
        for lane in lanes_of(c.active) {
            [values[0][lane], values[1][lane]] = outcome(c, lane, c.get(members)[lane] as u32 & c.active);
        }
        for (result, values) in results.into_iter().zip(&values) {
            c.set(result, values);
        }
        Ok(Flow::Next)
    })
}

fn shuffle(d: &mut Decoder) -> Decoded {
    /// Computes the source lane from a lane, its operand `b`, and its segment's mask.
    type Mode = fn(i32, i32, i32) -> i32;
    let modes: [(&str, (Mode, bool)); 4] = [
        ("up", (|lane, b, _| lane - b, true)),
        ("down", (|lane, b, _| lane + b, false)),
        ("bfly", (|lane, b, _| lane ^ b, false)),
        ("idx", (|lane, b, segment| lane & segment | b & !segment, false)),
    ];
    let (source_lane, is_up) = d.choose(&modes)?;
    d.expect(&["b32"])?;
    let results = d.result_pair()?;
    let [value, distance, limits] = d.sources(Type::B32)?;
    let members = members(d)?;
    action(move |c| {
        let mut values = [[0; WARP]; 2];
        c.each_lane(|c, lane| {
            let own = lane as i32;
            let limits = c.get(limits)[lane] as i32;
            let segment = limits >> 8 & 31;
            let bound = own & segment | limits & 31 & !segment;
            let wanted = source_lane(own, c.get(distance)[lane] as i32 & 31, segment);
            let is_in_range = if is_up { wanted >= bound } else { wanted <= bound };
            let from = if is_in_range { wanted as usize } else { lane };
            require!(
                (c.get(members)[lane] as u32 & c.active) >> from & 1 == 1,
                Undefined,
                "it reads lane {from}, which does not take part"
            );
            values[0][lane] = c.get(value)[from];
            values[1][lane] = is_in_range.into();
            Ok(())
        })?;
        for (result, values) in results.into_iter().zip(&values) {
            c.set(result, values);
        }
        Ok(Flow::Next)
    })
}
