//! An option that would change the answer and is not supported is refused by name. Unknown fields are ignored.

use serde_json::{Value, json};

use crate::fields::{Field, Read};

/// Each group of options has the JSON value that asks for nothing, which is accepted.
const UNSUPPORTED: [(&str, &[&str]); 12] = [
    ("1", &["best_of", "num_beams", "typical_p", "tfs_z", "length_penalty"]),
    ("0", &["min_tokens", "min_new_tokens", "no_repeat_ngram_size", "top_a", "n_probs", "n_indent"]),
    ("0", &["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "t_max_predict_ms"]),
    ("-1", &["top_n_sigma", "adaptive_target"]),
    ("false", &["echo", "use_beam_search", "include_stop_str_in_output", "no_stop_trim"]),
    ("true", &["skip_special_tokens"]),
    (r#"["text"]"#, &["modalities"]),
    (r#""none""#, &["function_call"]),
    (
        "null",
        &["functions", "suffix", "audio", "chat_template", "documents", "prompt_logprobs", "prompt_embeds"],
    ),
    (
        "null",
        &["bad_words", "allowed_token_ids", "stop_regex", "truncate_prompt_tokens", "web_search_options"],
    ),
    (
        "null",
        &[
            "samplers",
            "logits_processors",
            "lora",
            "lora_path",
            "options",
            "format",
            "regex",
            "ebnf",
            "grammar",
        ],
    ),
    (
        "null",
        &[
            "json_schema",
            "structural_tag",
            "structured_outputs",
            "guided_json",
            "guided_regex",
            "guided_choice",
            "guided_grammar",
        ],
    ),
];

pub fn refuse(body: &Field) -> Read<()> {
    for (neutral, names) in UNSUPPORTED {
        for name in names {
            refuse_unless_neutral(&body.get(name), neutral)?;
        }
    }
    Ok(())
}

/// An empty value is accepted too.
pub fn refuse_unless_neutral(option: &Field, neutral: &str) -> Read<()> {
    let is_empty = [Value::Null, json!(""), json!([]), json!({})].contains(option.value);
    // A number is compared by its value, so that 1.0 counts as 1.
    let written = option.value.as_f64().map_or_else(|| option.value.to_string(), |number| number.to_string());
    if is_empty || written == neutral { Ok(()) } else { Err(option.error("is not supported; leave it out")) }
}
