//! Whether, how hard and how long the model is to think, in the spellings of the common clients and servers.

use serde_json::{Map, Value};

use super::MAX_COUNT;
use crate::fields::{Field, Read};

const TEMPLATE_VARIABLES: &str = "chat_template_kwargs";

/// The template's variables, with `enable_thinking` and `reasoning_effort` as the request decides them.
pub fn template_variables(body: &Field) -> Read<Map<String, Value>> {
    let given = body.get(TEMPLATE_VARIABLES);
    let mut variables = Map::new();
    for (name, value) in given.object()?.value.as_object().into_iter().flatten() {
        if ["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) && !value.is_null() {
            return Err(given.get(name).error("is the server's to set; leave it out"));
        }
        if !value.is_null() {
            variables.insert(name.clone(), value.clone());
        }
    }

    let effort = effort(body)?;
    let of_effort = effort.map(|effort| !["none", "off"].contains(&effort));
    let of_budget = budget(body)?.map(|budget| budget > 0);
    if let Some(is_on) = switch(body)?.or(of_effort).or(of_budget) {
        variables.insert("enable_thinking".into(), is_on.into());
    }
    // Anthropic's effort is about the whole reply, so it does not turn thinking on.
    if let Some(effort) = effort.or(body.get("output_config").object()?.get("effort").text()?) {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    Ok(variables)
}

/// The most tokens of reasoning. llama.cpp's clients write -1 for no limit.
pub fn budget(body: &Field) -> Read<Option<usize>> {
    let spellings = [
        body.get("thinking").get("budget_tokens"),
        body.get("reasoning").get("max_tokens"),
        body.first_of(&[
            "thinking_budget",
            "thinking_token_budget",
            "thinking_budget_tokens",
            "reasoning_budget",
        ]),
        body.get(TEMPLATE_VARIABLES).get("thinking_budget"),
    ];
    let Some(field) = first_present(spellings) else { return Ok(None) };
    Ok(field.integer(-1..=MAX_COUNT)?.and_then(|budget| usize::try_from(budget).ok()))
}

fn switch(body: &Field) -> Read<Option<bool>> {
    let given = body.get(TEMPLATE_VARIABLES);
    let thinking = body.get("thinking");
    let flags =
        [given.get("enable_thinking"), body.get("enable_thinking"), body.get("reasoning").get("enabled")];
    if let Some(flag) = first_present(flags) {
        return flag.flag();
    }
    // These names have other shapes too.
    let plain = [given.get("thinking"), thinking.clone(), body.get("think"), body.get("reasoning")];
    if let Some(is_on) = plain.iter().find_map(|field| field.value.as_bool()) {
        return Ok(Some(is_on));
    }
    let kind = thinking.object()?.get("type");
    match kind.text()? {
        None => Ok(None),
        Some("enabled" | "adaptive") => Ok(Some(true)),
        Some("disabled") => Ok(Some(false)),
        Some(_) => Err(kind.error("must be enabled, adaptive or disabled")),
    }
}

fn effort<'a>(body: &Field<'a>) -> Read<Option<&'a str>> {
    let spellings = [
        body.get(TEMPLATE_VARIABLES).get("reasoning_effort"),
        body.get("reasoning_effort"),
        body.get("reasoning").get("effort"),
    ];
    match first_present(spellings) {
        Some(field) => Ok(field.text()?.filter(|effort| !effort.is_empty())),
        None => Ok(body.get("think").value.as_str().or(body.get("reasoning").value.as_str())),
    }
}

fn first_present<'a>(spellings: impl IntoIterator<Item = Field<'a>>) -> Option<Field<'a>> {
    spellings.into_iter().find(|field| !field.value.is_null())
}
