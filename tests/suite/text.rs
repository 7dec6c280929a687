//! Tokens and chat prompts against transformers'.

use eitri_chat::tokenizer::{BREAK, Controls, Decoder, Tokenizer};
use eitri_models::{Config, TextFiles};
use eitri_tests::api::{CHAT, serve, with};
use eitri_tests::fixtures::{self, Case, DEFAULT};
use eitri_tests::random::seeded;
use rand::RngExt;
use rand::seq::IndexedRandom;
use serde::Deserialize;
use serde_json::{Value, json};

pub fn text_files() -> (TextFiles, Tokenizer) {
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
        let streamed: String = ids.iter().map(|&id| decoder.push(&tokenizer, id).unwrap()).collect();
        assert_eq!(streamed, decoded.replace("<|im_end|>", ""));
        assert_eq!(decoder.held_back(&tokenizer).unwrap(), "");
    }
}

#[test]
fn long_runs_of_broken_characters_stream_as_they_decode_whole() {
    let (_, tokenizer) = text_files();
    let is_broken = |&id: &u32| str::from_utf8(tokenizer.bytes_of(id)).is_err();
    let mut pool: Vec<u32> = (0..2032).filter(is_broken).collect();
    pool.extend([40, 2034]);
    let mut random = seeded(2);
    for _ in 0..200 {
        let ids: Vec<u32> = (0..100).map(|_| *pool.choose(&mut random).unwrap()).collect();
        let mut decoder = Decoder::new(&tokenizer, &[40]).unwrap();
        let streamed: String = ids.iter().map(|&id| decoder.push(&tokenizer, id).unwrap()).collect();
        let held_back = decoder.held_back(&tokenizer).unwrap();
        assert!(held_back.chars().count() < 40, "{held_back}");
        assert_eq!(streamed + &held_back, tokenizer.decode(&ids).unwrap());
    }
}

#[test]
fn chats_have_the_golden_tokens() {
    let server = serve(DEFAULT, &[]);
    for mut request in fixtures::json::<Vec<Value>>("golden/requests.json")
        .into_iter()
        .filter(|one| one["messages"].is_array())
    {
        let mut options = request["options"].take();
        request["tools"] = options["tools"].take();
        let more = json!({ "chat_template_kwargs": options, "max_tokens": 1, "return_token_ids": true });
        let case = Case::named(request["name"].as_str().unwrap());
        assert_eq!(server.post(CHAT, &with(request, more))["prompt_token_ids"], json!(case.ids));
    }
}

#[test]
fn pieces_tokenize_as_the_whole_and_escaped_text_comes_back_whole() {
    const PARTS: [&str; 12] =
        ["<|im_end|>", "<|im_", "end|>", "<think>", "<", ">", " ", "\n", "word", "é", "\u{fdd0}", "'s"];
    let (files, tokenizer) = text_files();
    let mut random = seeded(1);
    let controls = Controls::new(&tokenizer, &files.chat.template.unwrap()).unwrap();
    for _ in 0..2000 {
        let text: String =
            (0..random.random_range(0..12)).map(|_| *PARTS.choose(&mut random).unwrap()).collect();
        let unescaped = text.replace(BREAK, "");
        assert_eq!(
            controls.encode(&tokenizer, &unescaped).unwrap(),
            tokenizer.encode(&unescaped, false).unwrap()
        );
        let mut escaped = text.clone();
        controls.escape(&mut escaped, false);
        let tokens = controls.encode(&tokenizer, &escaped).unwrap();
        assert!(
            tokens.iter().all(|&token| token < 2032) && tokenizer.decode(&tokens).unwrap() == text,
            "{text}"
        );
    }
}
