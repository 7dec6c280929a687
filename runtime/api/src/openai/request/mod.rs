//! Reads the body of a completion request. An option that would change the answer and is not
//! supported is refused by name; unknown fields are ignored.

mod messages;
mod tools;

use eitri_chat::{Chat, Message};
use eitri_engine::Sampling;
use eitri_ir::artifact::SamplingDefaults;
use serde_json::{Map, Value, json};

use super::style::{Route, Style};
use crate::error::ApiError;
use crate::fields::{self, Field, Read};
use crate::turn::{Input, ToolConfig, Turn};

// These three are OpenAI's defaults and its limit.
const TEMPERATURE: f32 = 1.0;
const COMPLETION_MAX_TOKENS: usize = 16;
const MAX_ALTERNATIVES: i128 = 20;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_COUNT: i128 = i64::MAX as i128;

/// These options of OpenAI and other servers are not supported. Each is listed with the JSON values that ask
/// for nothing, which are accepted. An empty value is accepted too.
const UNSUPPORTED: [(&str, &[&str]); 9] = [
    ("1", &["n", "best_of", "typical_p"]),
    ("0", &["min_tokens", "mirostat", "dry_multiplier", "xtc_probability"]),
    ("false", &["echo", "use_beam_search", "continue_final_message", "include_stop_str_in_output"]),
    ("true", &["add_generation_prompt", "skip_special_tokens"]),
    (r#"["text"]"#, &["modalities"]),
    (r#""none""#, &["function_call"]),
    (
        "null",
        &["functions", "logit_bias", "suffix", "audio", "chat_template", "documents", "prompt_logprobs"],
    ),
    (
        "null",
        &["stop_token_ids", "bad_words", "allowed_token_ids", "truncate_prompt_tokens", "web_search_options"],
    ),
    (
        "null",
        &[
            "grammar",
            "json_schema",
            "structured_outputs",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
        ],
    ),
];

pub fn read(route: Route, bytes: &[u8], defaults: SamplingDefaults) -> Read<(Turn, Style)> {
    let body = fields::parse(bytes).map_err(|error| {
        ApiError::invalid(format_args!("the body must be JSON in UTF-8, nested less than 128 deep: {error}"))
    })?;
    if !body.is_object() {
        return Err(ApiError::invalid("the body must be a JSON object"));
    }
    let body = Field::root(&body);
    refuse_unsupported(&body)?;
    let sampling = sampling(&body, defaults)?;
    let stop_strings = stops(&body.get("stop"))?;
    let alternatives = alternatives(&body)?;
    let max_tokens = max_tokens(route, &body)?;
    let is_set = |field: Field| Ok(field.flag()? == Some(true));
    let style = Style {
        route,
        is_streamed: is_set(body.get("stream"))?,
        includes_usage: is_set(body.get("stream_options").object()?.get("include_usage"))?,
        has_token_ids: is_set(body.get("return_token_ids"))?,
        has_logprobs: alternatives.is_some(),
    };

    let (tools, input) = match route {
        Route::Completion => (ToolConfig::default(), raw_input(body.get("prompt"))?),
        Route::Chat => {
            let tools = tools::tool_config(&body)?;
            (tools, Input::Messages { messages: messages(&body)?, variables: template_variables(&body)? })
        }
    };
    let turn = Turn {
        input,
        tools,
        sampling,
        max_tokens,
        stop_strings,
        ignore_eos: is_set(body.get("ignore_eos"))?,
        answer_schema: tools::answer_schema(&body.get("response_format"))?,
        alternatives: alternatives.unwrap_or(0),
    };
    Ok((turn, style))
}

/// Reads the chat from a record that has the shape of a request.
pub fn read_chat(record: &Value) -> Read<Chat> {
    let body = Field::root(record);
    Ok(tools::tool_config(&body)?.chat(messages(&body)?, template_variables(&body)?))
}

fn refuse_unsupported(body: &Field) -> Read<()> {
    let empty = [Value::Null, json!(""), json!([]), json!({})];
    for (neutral, names) in UNSUPPORTED {
        for option in names.iter().map(|name| body.get(name)).filter(|option| !empty.contains(option.value)) {
            // A number is compared by its value, so that 1.0 counts as 1.
            let written =
                option.value.as_f64().map_or_else(|| option.value.to_string(), |number| number.to_string());
            if written != neutral {
                return Err(option.error("is not supported; leave it out"));
            }
        }
    }
    Ok(())
}

fn raw_input(prompt: Field) -> Read<Input> {
    let id = |id: &Value| u32::try_from(id.as_u64()?).ok();
    let only = match prompt.value.as_array().map(Vec::as_slice) {
        Some([only]) if !only.is_number() => only,
        _ => prompt.value,
    };
    match (only.as_str(), only.as_array().and_then(|ids| ids.iter().map(id).collect())) {
        (Some(text), _) => Ok(Input::Text(text.into())),
        (_, Some(ids)) => Ok(Input::Tokens(ids)),
        _ => Err(prompt.error("must be one text, or one list of token ids")),
    }
}

fn messages(body: &Field) -> Read<Vec<Message>> {
    let messages: Vec<_> = body.get("messages").items()?.map(messages::message).collect::<Read<_>>()?;
    if messages.is_empty() {
        return Err(body.get("messages").error("needs at least one message"));
    }
    Ok(messages)
}

fn template_variables(body: &Field) -> Read<Map<String, Value>> {
    let mut variables = Map::new();
    if let Some(effort) = body.get("reasoning_effort").text()? {
        variables.insert("reasoning_effort".into(), effort.into());
        if effort == "none" {
            variables.insert("enable_thinking".into(), false.into());
        }
    }
    let given = body.get("chat_template_kwargs");
    for switch in [body.get("enable_thinking"), given.object()?.get("enable_thinking")] {
        if let Some(is_on) = switch.flag()? {
            variables.insert("enable_thinking".into(), is_on.into());
        }
    }
    for (name, value) in given.value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        if ["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) {
            return Err(given.get(name).error("is the server's to set; leave it out"));
        }
        variables.insert(name.clone(), value.clone());
    }
    Ok(variables)
}

/// llama.cpp's clients write -1 for no limit.
fn max_tokens(route: Route, body: &Field) -> Read<Option<usize>> {
    let limit = body.first_of(&["max_completion_tokens", "max_tokens"]);
    if *limit.value == -1 {
        return Ok(None);
    }
    let default = (route == Route::Completion).then_some(COMPLETION_MAX_TOKENS);
    Ok(limit.integer(1..=MAX_COUNT)?.map(|limit| limit as usize).or(default))
}

fn sampling(body: &Field, defaults: SamplingDefaults) -> Read<Sampling> {
    let default = Sampling::recommended(defaults, TEMPERATURE);
    let number = |keys: &[&str], default: f32| Ok(body.first_of(keys).number()?.unwrap_or(default));
    let seed = body.get("seed").integer(i64::MIN.into()..=u64::MAX.into())?;
    let sampling = Sampling {
        temperature: number(&["temperature"], default.temperature)?,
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

fn stops(stop: &Field) -> Read<Vec<String>> {
    let all =
        if stop.value.is_string() { vec![stop.clone()] } else { stop.items()?.take(MAX_STOPS + 1).collect() };
    let all = all.iter().map(|one| Ok(one.text()?.unwrap_or_default())).collect::<Read<Vec<_>>>()?;
    if all.len() > MAX_STOPS || all.iter().any(|one| one.len() > MAX_STOP_BYTES) {
        return Err(stop.error(format_args!("may have {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes")));
    }
    Ok(all.into_iter().filter(|one| !one.is_empty()).map(String::from).collect())
}

/// Text completions give the count as `logprobs`, and chats as `top_logprobs`.
fn alternatives(body: &Field) -> Read<Option<usize>> {
    let wanted = body.get("logprobs");
    let count = body.get("top_logprobs").integer(0..=MAX_ALTERNATIVES)?;
    let count = match wanted.value {
        Value::Number(_) => wanted.integer(0..=MAX_ALTERNATIVES)?,
        _ if wanted.flag()? == Some(true) => count.or(Some(0)),
        _ => count.filter(|&count| count > 0),
    };
    Ok(count.map(|count| count as usize))
}
