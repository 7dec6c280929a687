//! Tokens and chat prompts against transformers'.

use eitri_models::{Config, TextFiles};
use eitri_runtime::chat::{ChatTemplate, Message};
use eitri_runtime::text::{Decoder, Tokenizer};
use eitri_tests::fixtures::{self, Case};
use serde::Deserialize;
use serde_json::Value;

fn text_files() -> (TextFiles, Tokenizer) {
    let folder = fixtures::path("tiny-hybrid");
    let files = TextFiles::read(&folder, &Config::read(&folder.join(Config::FILE)).unwrap(), true).unwrap();
    let tokenizer = Tokenizer::from_json(files.tokenizer.as_ref().unwrap().as_bytes()).unwrap();
    (files, tokenizer)
}

#[test]
fn tokens_match_and_stream_as_whole_characters() {
    #[derive(Deserialize)]
    struct Sample {
        text: String,
        ids: Vec<u32>,
        decoded: String,
    }
    let (_, tokenizer) = text_files();
    for Sample { text, ids, decoded } in fixtures::json::<Vec<Sample>>("golden/tokenizer_cases.json") {
        assert_eq!(tokenizer.encode(&text, true).unwrap(), ids);
        let mut decoder = Decoder::new(&tokenizer, &[40]).unwrap();
        let streamed: String = ids.iter().map(|&id| decoder.push(id).unwrap()).collect();
        assert_eq!(streamed, decoded.replace("<|im_end|>", ""));
        assert_eq!(decoder.held_back().unwrap(), "");
    }
}

#[test]
fn plain_chats_render_as_transformers_renders_them() {
    let (files, tokenizer) = text_files();
    let requests: Vec<Value> = fixtures::json("golden/requests.json");
    for name in ["short", "len63", "len65_thinking"] {
        let (request, case) =
            (requests.iter().find(|request| request["name"] == name).unwrap(), Case::named(name));
        let template =
            ChatTemplate::new(&files.chat, request["options"]["enable_thinking"].as_bool()).unwrap();
        let text = template
            .render(&[Message::new("user", request["messages"][0]["content"].as_str().unwrap())], &[])
            .unwrap();
        assert_eq!(text, case.text);
        assert_eq!(tokenizer.encode(&text, false).unwrap(), case.ids);
    }
}
