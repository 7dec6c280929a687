//! OpenAI's `/v1/responses`, without state: each request brings its whole history.

mod history;
mod items;
mod reply;
mod toolbox;

use eitri_chat::Role;
use eitri_engine::Model;
use toolbox::Toolbox;

use crate::fields::{Field, Read};
use crate::protocol::Writer;
use crate::read::{self, tools};
use crate::turn::Turn;

pub fn read(body: &Field, model: &Model) -> Read<(Turn, Box<dyn Writer>)> {
    refuse_unsupported(body)?;
    let (toolbox, offered) = Toolbox::read(&body.get("tools"))?;
    let messages = history::read(body, &toolbox)?;
    let field = body.get("input");
    let is_unfinished = messages.last().is_some_and(|last| last.role == Role::Assistant)
        && field.items()?.last().is_some_and(|last| last.value["status"] == "incomplete");
    let turn = Turn {
        tools: tools::config_naming(body, offered.into_iter().map(Ok), &|tool| toolbox.flat_name(tool))?,
        answer_schema: tools::answer_schema(&body.get("text").object()?.get("format"))?,
        ..read::turn(body, read::chat_input(body, &field, messages, is_unfinished)?, None, model)?
    };
    let reply = reply::Reply::new(body, &turn, toolbox, &model.info.name)?;
    Ok((turn, Box::new(reply)))
}

fn refuse_unsupported(body: &Field) -> Read<()> {
    let stored = body.first_of(&["previous_response_id", "conversation", "prompt"]);
    if !stored.value.is_null() {
        return Err(
            stored.error("needs stored state, and this server keeps none; send the whole history as `input`")
        );
    }
    read::refuse_unless_neutral(&body.get("background"), "false")?;
    read::refuse_unless_neutral(&body.get("top_logprobs"), "0")?;
    read::refuse_unless_neutral(&body.get("response_format"), "null")?;
    match body.get("include").items()?.find(|extra| *extra.value == "message.output_text.logprobs") {
        Some(extra) => Err(extra.error("is not supported; ask /v1/chat/completions for logprobs")),
        None => Ok(()),
    }
}
