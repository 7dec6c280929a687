//! Reads what the protocols have in common. Each takes every spelling of an option that any of them has.

pub mod content;
pub mod image;
mod thinking;
pub mod tools;
mod unsupported;

use std::collections::BTreeMap;

use eitri_chat::{ChatEnd, Message, Role};
use eitri_engine::{Model, Sampling};
use serde_json::Value;
pub use unsupported::refuse_unless_neutral;

use crate::error::ApiError;
use crate::fields::{Field, Read};
use crate::turn::{Input, Turn};

/// OpenAI and Anthropic both have this default.
const TEMPERATURE: f32 = 1.0;
const MAX_BIAS: f32 = 100.0;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_COUNT: i128 = i64::MAX as i128;
const MAX_TOKENS_SPELLINGS: [&str; 5] =
    ["max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict", "max_new_tokens"];

/// A turn without tools or a schema. `max_tokens` holds unless the body has a limit.
pub fn turn(body: &Field, input: Input, max_tokens: Option<usize>, model: &Model) -> Read<Turn> {
    unsupported::refuse(body)?;
    let sampling = sampling(body, model)?;
    if sampling.repetition_penalty != 1.0 {
        refuse_unless_neutral(&body.get("repeat_last_n"), "-1")?;
    }
    let vocabulary = model.info.vocabulary;
    Ok(Turn {
        logit_bias: logit_bias(&body.get("logit_bias"), vocabulary)?,
        max_tokens: self::max_tokens(body, max_tokens)?,
        thinking_budget: thinking::budget(body)?,
        stop_strings: stop_strings(&body.first_of(&["stop", "stop_sequences"]))?,
        stop_tokens: stop_tokens(&body.get("stop_token_ids"), vocabulary)?,
        ignore_eos: body.get("ignore_eos").is_set()?,
        ..Turn::new(input, sampling)
    })
}

/// `is_unfinished` says whether the protocol takes the last message for one to continue.
pub fn chat_input(body: &Field, field: &Field, messages: Vec<Message>, is_unfinished: bool) -> Read<Input> {
    let last = messages.last().ok_or_else(|| field.error("needs at least one message"))?;
    let continues = body.get("continue_final_message");
    let end = match (continues.flag()?, body.get("add_generation_prompt").flag()?) {
        (Some(true), Some(true)) => {
            return Err(continues.error("contradicts `add_generation_prompt`; set only one of them"));
        }
        (Some(true), _) if !last.tool_calls.is_empty() || last.role == Role::Tool => {
            return Err(continues.error("needs a last message of text, without calls or results"));
        }
        (Some(true), _) => ChatEnd::Continued,
        (None, None | Some(false)) if is_unfinished && is_begun_answer(last) => ChatEnd::Continued,
        (_, Some(false)) => ChatEnd::Closed,
        _ => ChatEnd::NewTurn,
    };
    Ok(Input::Messages { messages, variables: thinking::template_variables(body)?, end })
}

fn is_begun_answer(message: &Message) -> bool {
    message.role == Role::Assistant && message.tool_calls.is_empty()
}

/// llama.cpp's clients write -1 for no limit.
fn max_tokens(body: &Field, default: Option<usize>) -> Read<Option<usize>> {
    let limit = body.first_of(&MAX_TOKENS_SPELLINGS);
    if *limit.value == -1 {
        return Ok(None);
    }
    Ok(limit.integer(1..=MAX_COUNT)?.map(|limit| limit as usize).or(default))
}

fn sampling(body: &Field, model: &Model) -> Read<Sampling> {
    let default = Sampling::recommended(model.info.sampling, TEMPERATURE);
    let number = |keys: &[&str], default: f32| Ok(body.first_of(keys).number()?.unwrap_or(default));
    let seed = body.get("seed").integer(i64::MIN.into()..=u64::MAX.into())?;
    let is_greedy = body.get("do_sample").flag()? == Some(false);
    let sampling = Sampling {
        temperature: if is_greedy { 0.0 } else { number(&["temperature"], default.temperature)? },
        top_k: body.get("top_k").integer(-1..=MAX_COUNT)?.map_or(default.top_k, |k| k.max(0) as usize),
        top_p: number(&["top_p"], default.top_p)?,
        min_p: number(&["min_p"], default.min_p)?,
        presence_penalty: number(&["presence_penalty"], default.presence_penalty)?,
        frequency_penalty: number(&["frequency_penalty"], default.frequency_penalty)?,
        repetition_penalty: number(&["repetition_penalty", "repeat_penalty"], default.repetition_penalty)?,
        seed: seed.map_or(default.seed, |seed| seed as u64),
    };
    sampling.check().map(|()| sampling).map_err(ApiError::invalid)
}

/// OpenAI has an object from ids to biases. llama.cpp has a list of pairs, in which `false` bans a token.
fn logit_bias(field: &Field, vocabulary: usize) -> Read<Vec<(u32, f32)>> {
    let entry = |id: Option<u64>, bias: &Value| {
        let bias = if *bias == false { -MAX_BIAS } else { bias.as_f64()? as f32 };
        (id? < vocabulary as u64 && bias.abs() <= MAX_BIAS).then_some((id? as u32, bias))
    };
    // Of a token's entries, the last counts.
    let entries: Option<BTreeMap<u32, f32>> = match field.value {
        Value::Null => Some(BTreeMap::new()),
        Value::Object(all) => all.iter().map(|(id, bias)| entry(id.parse().ok(), bias)).collect(),
        Value::Array(all) => all.iter().map(|pair| entry(pair[0].as_u64(), &pair[1])).collect(),
        _ => None,
    };
    entries.map(Vec::from_iter).ok_or_else(|| {
        field.error(format_args!(
            "must map token ids below {vocabulary} to numbers from -{MAX_BIAS} to {MAX_BIAS}"
        ))
    })
}

fn stop_strings(stop: &Field) -> Read<Vec<String>> {
    let all =
        if stop.value.is_string() { vec![stop.clone()] } else { stop.items()?.take(MAX_STOPS + 1).collect() };
    let all = all.iter().map(|one| Ok(one.text()?.unwrap_or_default())).collect::<Read<Vec<_>>>()?;
    if all.len() > MAX_STOPS || all.iter().any(|one| one.len() > MAX_STOP_BYTES) {
        return Err(stop.error(format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes")));
    }
    Ok(all.into_iter().filter(|one| !one.is_empty()).map(String::from).collect())
}

fn stop_tokens(field: &Field, vocabulary: usize) -> Read<Vec<u32>> {
    let ids = token_ids(field, vocabulary)?;
    if ids.len() > MAX_STOPS {
        return Err(field.error(format_args!("may have {MAX_STOPS} ids")));
    }
    Ok(ids)
}

pub fn token_ids(field: &Field, vocabulary: usize) -> Read<Vec<u32>> {
    let id = |item: Field| {
        let id = item.integer(0..=vocabulary as i128 - 1)?;
        id.map(|id| id as u32).ok_or_else(|| item.error("must be a token's id"))
    };
    field.items()?.map(id).collect()
}
