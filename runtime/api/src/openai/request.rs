//! Reads the body of a completion request.

use eitri_chat::tools::Tool;
use eitri_chat::{Cancellation, Chat};
use eitri_engine::Model;
use serde_json::Value;

use super::history;
use super::style::{Route, Style};
use crate::fields::{Field, Read};
use crate::read::{self, tools};
use crate::turn::{Input, ToolConfig, Turn};

// These three are OpenAI's default and its limits.
const COMPLETION_MAX_TOKENS: usize = 16;
const MAX_ALTERNATIVES: i128 = 20;
const MAX_CHOICES: i128 = 128;

pub const CHOICES_SPELLINGS: [&str; 2] = ["n", "n_cmpl"];

pub fn read(route: Route, body: &Field, model: &Model) -> Read<(Turn, Style)> {
    let mut turn = match route {
        Route::Completion => {
            for option in ["add_special_tokens", "add_generation_prompt"] {
                read::refuse_unless_neutral(&body.get(option), "true")?;
            }
            read::turn(body, raw_input(body.get("prompt"))?, Some(COMPLETION_MAX_TOKENS), model)?
        }
        Route::Chat => {
            read::refuse_unless_neutral(&body.get("add_special_tokens"), "false")?;
            read::refuse_unless_neutral(&body.get("system"), "null")?;
            Turn { tools: tool_config(body)?, ..read::turn(body, chat_input(body)?, None, model)? }
        }
    };
    let alternatives = alternatives(body)?;
    turn.alternatives = alternatives.unwrap_or(0);
    turn.choices = body.first_of(&CHOICES_SPELLINGS).integer(1..=MAX_CHOICES)?.unwrap_or(1) as usize;
    turn.answer_schema = tools::answer_schema(&body.get("response_format"))?;
    let style = Style {
        route,
        is_streamed: body.get("stream").is_set()?,
        includes_usage: body.get("stream_options").object()?.get("include_usage").is_set()?,
        has_token_ids: body.get("return_token_ids").is_set()?,
        has_logprobs: alternatives.is_some(),
    };
    Ok((turn, style))
}

/// Reads the chat from a record that has the shape of a request.
pub fn read_chat(record: &Value) -> Read<Chat> {
    let body = Field::root(record);
    Ok(tool_config(&body)?
        .chat(chat_input(&body)?, Cancellation::default())
        .expect("the input was read from messages"))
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

fn chat_input(body: &Field) -> Read<Input> {
    let field = body.get("messages");
    let messages = field.items()?.map(history::message).collect::<Read<_>>()?;
    // Mistral's, DeepSeek's and Qwen's services mark a message to continue so.
    let is_unfinished = match field.items()?.last() {
        Some(last) => last.first_of(&["prefix", "partial"]).is_set()?,
        None => false,
    };
    read::chat_input(body, &field, messages, is_unfinished)
}

fn tool_config(body: &Field) -> Read<ToolConfig> {
    let offered = body.get("tools").items()?.map(|field| tool(&field));
    tools::config(body, offered)
}

fn tool(field: &Field) -> Read<Tool> {
    if let Some(kind) = field.object()?.get("type").text()?.filter(|&kind| kind != "function") {
        return Err(
            field.error(format_args!("has the type `{kind:.40}`, which is not supported; offer functions"))
        );
    }
    // Some clients put the function's members beside `type`.
    let nested = &field.value["function"];
    tools::function(field, if nested.is_null() { field.value } else { nested }.clone())
}

/// Text completions give the count as `logprobs`, and chats as `top_logprobs`.
fn alternatives(body: &Field) -> Read<Option<usize>> {
    let wanted = body.get("logprobs");
    let count = body.get("top_logprobs").integer(0..=MAX_ALTERNATIVES)?;
    let count = match wanted.value {
        Value::Number(_) => wanted.integer(0..=MAX_ALTERNATIVES)?,
        _ if wanted.is_set()? => count.or(Some(0)),
        _ => count.filter(|&count| count > 0),
    };
    Ok(count.map(|count| count as usize))
}
