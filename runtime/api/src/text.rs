//! The routes that need the tokenizer and the template, but not the engine.
//!
//! llama.cpp and vLLM name these routes' fields differently. Both spellings are read, and both are written.

use std::sync::Arc;

use eitri_chat::{Cancellation, Chat, PromptError, counting_limit};
use eitri_engine::Model;
use eitri_ir::human_bytes;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::fields::{Field, Read};
use crate::json::parse_body;
use crate::openai::read_chat;
use crate::protocol::Protocol;
use crate::read;

/// One token may spell over a hundred bytes.
const MAX_DECODED_BYTES: usize = 8 << 20;

/// Anthropic's `/v1/messages/count_tokens`. It also counts a prompt that the context cannot hold.
pub fn count_tokens(body: &[u8], model: &Arc<Model>, cancellation: Cancellation) -> Read<Value> {
    let (turn, _) = Protocol::Messages.read(body, model)?;
    let chat = turn.tools.chat(turn.input, cancellation).expect("the protocol has only chats");
    let tokens = match model.chat_prompt(chat) {
        Ok((prompt, _)) => prompt.tokens.len(),
        Err(error) => match error.downcast_ref() {
            Some(&PromptError::TooLong { tokens, .. }) => tokens,
            _ => return Err(ApiError::of_prompt(error)),
        },
    };
    Ok(json!({ "input_tokens": tokens }))
}

pub fn tokenize(body: &[u8], model: &Arc<Model>, cancellation: Cancellation) -> Read<Value> {
    let body = parse_body(body, 0)?;
    let body = Field::root(&body);
    let text = body.first_of(&["content", "prompt"]);
    let ids = if text.value.is_null() && !body.value["messages"].is_null() {
        model.chat_prompt(Chat { cancellation, ..read_chat(body.value)? }).map(|(prompt, _)| prompt.tokens)
    } else {
        read::refuse_unless_neutral(&body.get("parse_special"), "true")?;
        // vLLM adds a BOS token to its `prompt` by default, and llama.cpp adds none to its `content`.
        let is_framed = body.first_of(&["add_special", "add_special_tokens"]).flag()?;
        model.tokens_of(text.required_text()?, is_framed.unwrap_or(body.value["content"].is_null()))
    };
    let ids = ids.map_err(ApiError::of_prompt)?;

    // A part of a character is given as its bytes.
    let piece = |id: u32| {
        let bytes = model.tokenizer.bytes_of(id);
        str::from_utf8(bytes).map_or_else(|_| json!(bytes), Value::from)
    };
    let mut reply = json!({ "tokens": ids, "count": ids.len(), "max_model_len": model.context });
    if body.get("with_pieces").is_set()? {
        reply["tokens"] = ids.iter().map(|&id| json!({ "id": id, "piece": piece(id) })).collect();
    }
    if body.get("return_token_strs").is_set()? {
        reply["token_strs"] =
            ids.iter().map(|&id| String::from_utf8_lossy(model.tokenizer.bytes_of(id))).collect();
    }
    Ok(reply)
}

pub fn detokenize(body: &[u8], model: &Arc<Model>, _: Cancellation) -> Read<Value> {
    let body = parse_body(body, counting_limit(model.context))?;
    let field = Field::root(&body).get("tokens");
    if field.value.is_null() {
        return Err(field.error("is missing"));
    }
    let ids = read::token_ids(&field, model.info.vocabulary)?;
    if ids.iter().map(|&id| model.tokenizer.bytes_of(id).len()).sum::<usize>() > MAX_DECODED_BYTES {
        return Err(field.error(format_args!("may spell {}; send fewer", human_bytes(MAX_DECODED_BYTES))));
    }
    let text = model.tokenizer.decode_all(&ids).map_err(ApiError::invalid)?;
    Ok(json!({ "content": text, "prompt": text }))
}

pub fn apply_template(body: &[u8], model: &Arc<Model>, _: Cancellation) -> Read<Value> {
    let chat = read_chat(&parse_body(body, 0)?)?;
    let prompt = model.prompter().and_then(|prompter| prompter.text(chat)).map_err(ApiError::of_prompt)?;
    Ok(json!({ "prompt": prompt }))
}
