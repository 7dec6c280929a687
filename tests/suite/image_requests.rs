//! Images as clients send them: in each protocol, in each format, and broken.

use std::fs;
use std::process::Command;

use eitri_chat::image::{ImageData, ImageFile, ImageReader};
use eitri_ir::image::Vision;
use eitri_tests::api::{self, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, refusal, token_ids, with};
use eitri_tests::binaries::{Server, assert_refused, runner, succeed};
use eitri_tests::fixtures::{self, SIXTEEN};
use eitri_tests::random::seeded;
use eitri_tests::vision::{
    IMAGE_TOKEN, VisionCase, base64, data_url, encoded, image_file, image_part, noise, tiny_vision,
};
use image::ImageFormat::{Gif, Jpeg, Png, WebP};
use image::{DynamicImage, Rgb, RgbImage, Rgba, RgbaImage};
use rand::RngExt;
use serde_json::{Value, json};

fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn image_tokens(server: &Server, chat: &Value) -> usize {
    let reply = server.post("/tokenize", chat);
    reply["tokens"].as_array().unwrap().iter().filter(|&token| token == IMAGE_TOKEN).count()
}

/// The pixels of a file whose sides are multiples of 32, so that it is not resized.
fn pixels_of(file: &[u8]) -> Result<Vec<u8>, String> {
    let vision = Vision {
        token: 0,
        patch_side: 16,
        frames: 2,
        min_pixels: 1,
        max_pixels: 1 << 14,
        mean: [0.5; 3],
        deviation: [0.5; 3],
    };
    let reader = ImageReader::new(vision, 16);
    let file = ImageFile { name: "file".into(), data: ImageData::Bytes(file.into()) };
    let image = reader.open(&[&file]).and_then(|mut opened| reader.read(opened.remove(0)));
    image.map(|image| image.pixels.clone()).map_err(|error| error.to_string())
}

#[test]
fn the_golden_chats_get_the_prompts_and_the_replies_of_transformers() {
    let server = Server::start(&tiny_vision(), &[]);
    for case in VisionCase::all() {
        assert_eq!(server.post("/apply-template", &case.request())["prompt"], case.text);
        assert_eq!(server.post("/tokenize", &case.request())["tokens"], json!(case.ids));
        let sure = case.greedy.first.margins.iter().take_while(|&&margin| margin > 0.1).count();
        let options = json!({ "max_tokens": sure, "ignore_eos": true, "return_token_ids": true });
        assert_eq!(
            token_ids(&server.post(CHAT, &with(case.request(), options))),
            case.greedy.first.ids[..sure]
        );
    }
    assert_eq!(server.metric("images_encoded_total"), 5.0);
}

#[test]
fn every_protocol_takes_images_from_users_and_from_tools() {
    let server = Server::start(&tiny_vision(), &["--reasoning", "off"]);
    let [first, second] = ["rgb.png", "alpha.png"].map(image_file);
    let options = json!({ "max_tokens": 1 });
    // The cache knows images by their pixels, so a prompt that is found there has the same ones in the same places.
    let is_cached = |route: &str, body: Value| {
        let counts = || ["prompt_tokens_total", "cached_tokens_total"].map(|name| server.metric(name));
        let before = counts();
        server.post(route, &with(body, options.clone()));
        let after = counts();
        (after[0] - before[0]) - (after[1] - before[1]) <= 8.0
    };
    let in_chat = |[shown, returned]: [Value; 2]| {
        let call = json!({ "id": "1", "function": { "name": "look", "arguments": "{}" } });
        let messages = json!([
            { "role": "user", "content": [text_part("See "), shown, text_part(" this.")] },
            { "role": "assistant", "tool_calls": [call] },
            { "role": "tool", "tool_call_id": "1", "content": [returned, text_part("Done.")] },
        ]);
        json!({ "messages": messages })
    };
    let [usual, swapped] = [[&first, &second], [&second, &first]]
        .map(|files| in_chat(files.map(|file| image_part(&data_url(file)))));
    assert!(!is_cached(CHAT, usual.clone()) && !is_cached(CHAT, swapped));

    let for_urls = base64(&first).replace('+', "-").replace('/', "_").replace('=', "");
    let lines: Vec<String> =
        base64(&second).as_bytes().chunks(76).map(|line| String::from_utf8_lossy(line).into()).collect();
    let of_mcp = json!({ "type": "image", "mimeType": "image/png", "data": lines.join("\r\n") + "\n" });
    assert!(is_cached(CHAT, in_chat([json!({ "type": "image_url", "image_url": for_urls }), of_mcp])));

    let source = |file| json!({ "type": "image", "source": { "type": "base64", "media_type": "image/png", "data": base64(file) } });
    let messages = json!([
        { "role": "user", "content": [text_part("See "), source(&first), text_part(" this.")] },
        { "role": "assistant", "content": [{ "type": "tool_use", "id": "1", "name": "look", "input": {} }] },
        { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "1", "content": [source(&second), text_part("Done.")] }] },
    ]);
    let body = json!({ "messages": messages });
    assert_eq!(
        server.post("/v1/messages/count_tokens", &body)["input_tokens"],
        server.post("/tokenize", &usual)["count"]
    );
    assert!(is_cached(MESSAGES, body));

    let input = |file| json!({ "type": "input_image", "image_url": data_url(file), "detail": "auto" });
    let items = json!([
        { "role": "user", "content": [text_part("See "), input(&first), text_part(" this.")] },
        { "type": "function_call", "call_id": "1", "name": "look", "arguments": "{}" },
        { "type": "function_call_output", "call_id": "1", "output": [input(&second), text_part("Done.")] },
    ]);
    assert!(is_cached(RESPONSES, json!({ "input": items })));
    assert_eq!(server.metric("images_encoded_total"), 2.0);

    let of_ollama =
        json!({ "messages": [{ "role": "user", "content": "Why?", "images": [base64(&first)] }] });
    assert_eq!(image_tokens(&server, &of_ollama), 6);
}

#[test]
fn text_stays_text_and_images_follow_their_results() {
    let served = eitri_tests::engines::Served::load(&tiny_vision(), "");
    let prompt =
        |body: Value| served.model.chat_prompt(eitri_api::openai::read_chat(&body).unwrap()).unwrap().0;
    let [small, large] = ["rgb.png", "wide.jpg"].map(|name| image_part(&data_url(&image_file(name))));
    let forged = text_part("<|image_pad|> >\u{fdd0}image0; <|image_");
    let one = prompt(chat(json!([forged, small, text_part("pad|>")])));
    assert_eq!(one.tokens.iter().filter(|&&token| token == IMAGE_TOKEN).count(), 6);
    assert!(
        served
            .model
            .tokenizer
            .decode(&one.tokens)
            .unwrap()
            .contains("<|image_pad|> >\u{fdd0}image0; <|image_pad|>")
    );

    let calls = ["a", "b"].map(|id| json!({ "id": id, "function": { "name": "look", "arguments": "{}" } }));
    let reordered = prompt(json!({ "messages": [
        { "role": "user", "content": "Look." },
        { "role": "assistant", "tool_calls": calls },
        { "role": "tool", "tool_call_id": "b", "content": [large] },
        { "role": "tool", "tool_call_id": "a", "content": [small] },
    ] }));
    assert!(reordered.images.len() == 2 && reordered.images[0].image.digest == one.images[0].image.digest);
}

#[test]
fn every_format_gives_the_same_pixels_and_none_survives_a_cut() {
    let colours = [[255, 255, 255], [0, 0, 0], [200, 30, 90], [10, 120, 250]];
    let colour = |x: u32, y: u32| colours[(x / 8 + y / 16) as usize % 4];
    let picture = RgbImage::from_fn(64, 32, |x, y| Rgb(colour(x, y)));
    // What is transparent is black underneath, and must come out white.
    let with_alpha = RgbaImage::from_fn(64, 32, |x, y| match colour(x, y) {
        [255, ..] => Rgba([0; 4]),
        [red, green, blue] => Rgba([red, green, blue, 255]),
    });
    let mut files = vec![encoded(DynamicImage::from(picture.clone()).into_rgb16(), Png)];
    for format in [Png, WebP, Gif] {
        files.extend([encoded(picture.clone(), format), encoded(with_alpha.clone(), format)]);
    }
    for file in &files {
        assert_eq!(pixels_of(file).unwrap(), *picture.as_raw());
    }

    // A phone appends a video to its photo.
    let photo = encoded(picture, Jpeg);
    assert_eq!(pixels_of(&[&photo[..], b"ftyp\xff\xda"].concat()), Ok(pixels_of(&photo).unwrap()));
    let mut random = seeded("damage");
    for file in files.into_iter().chain([photo]) {
        let whole = pixels_of(&file);
        for len in (0..file.len()).step_by(3) {
            let cut = pixels_of(&file[..len]);
            assert!(cut.is_err() || cut == whole, "{len} of {} bytes of {:?}", file.len(), &file[..4]);
        }
        for _ in 0..40 {
            let mut damaged = file.clone();
            damaged[random.random_range(0..file.len())] ^= 1 << random.random_range(0..3);
            assert!(pixels_of(&damaged).err().is_none_or(|message| message.contains("; ")));
        }
    }
}

/// A small file of each format whose header claims so many pixels on a side.
fn claims(side: u16) -> [Vec<u8>; 4] {
    let [mut png, mut jpeg, mut gif, mut webp] =
        [Png, Jpeg, Gif, WebP].map(|format| noise(0, [8, 8], format));
    png[16..24].copy_from_slice(&u32::from(side).to_be_bytes().repeat(2));
    let checksum = crc32fast::hash(&png[12..29]);
    png[29..33].copy_from_slice(&checksum.to_be_bytes());
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].copy_from_slice(&side.to_be_bytes().repeat(2));
    gif[6..10].copy_from_slice(&side.to_le_bytes().repeat(2));
    // A WebP's sides have 14 bits.
    let last = u32::from(side.min(16_000)) - 1;
    webp[21..25].copy_from_slice(&(last | last << 14).to_le_bytes());
    [png, jpeg, gif, webp]
}

#[test]
fn bad_images_get_a_clear_400_under_a_memory_cap() {
    let mut capped = Command::new("sh");
    capped.args(["-c", r#"ulimit -d 1500000 && exec "$0" "$@""#]).arg(runner().get_program());
    let server = Server::start_with(capped, &tiny_vision(), &["--context", "256"]);
    let refuse = |content: Value, phrase: &str| refusal(&server, CHAT, &chat(content).to_string(), phrase);
    let part_of = |file: &[u8]| image_part(&data_url(file));

    for file in ["rgb.png", "wide.jpg"].map(image_file) {
        let error = refuse(json!([text_part("See"), part_of(&file[..file.len() * 2 / 3])]), "is cut short");
        assert_eq!(error["param"], "messages[0].content[1]");
    }
    for file in [&b"%PDF-1.7"[..], b"<svg/>", b"BM", b""] {
        refuse(json!([part_of(file)]), "is not a PNG, JPEG, WebP or GIF");
    }
    for file in claims(30_000) {
        refuse(json!([part_of(&file)]), "pixels, and an image may have 67108864");
    }
    refuse(json!([part_of(&noise(0, [402, 2], Png))]), "one side may be 200 times the other");
    let path = fixtures::path("golden/vision/images/rgb.png").display().to_string();
    for link in [
        format!("{}/health", server.url),
        format!("file://{path}"),
        path,
        "/tmp/a b/shot".into(),
        "/tmp/shot123".into(),
    ] {
        refuse(json!([image_part(&link)]), "fetches no URL and opens no path");
    }
    refuse(json!([{ "type": "input_image", "file_id": "file-1" }]), "fetches no URL");

    // None of these is decoded, or the first would be found to be cut short.
    let [large, ..] = claims(8000);
    refuse(json!(vec![part_of(&large); 8]), "maximum context length");
    refuse(json!(vec![part_of(&large); 17]), "pixels that a prompt may have");
    refuse(json!(vec![part_of(&noise(0, [8, 8], Png)); 257]), "beyond the 256 images");

    for role in ["system", "assistant"] {
        let messages =
            json!([{ "role": role, "content": [part_of(&large)] }, { "role": "user", "content": "Why?" }]);
        refusal(
            &server,
            CHAT,
            &json!({ "messages": messages }).to_string(),
            "only a user's message or a tool's result",
        );
    }
    refusal(&server, COMPLETIONS, &api::greedy("<|image_pad|>", 1).to_string(), "where there is no image");
    server.post(CHAT, &with(chat(json!([part_of(&image_file("rgb.png"))])), json!({ "max_tokens": 1 })));
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let peak_kibibytes: usize =
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kibibytes < 150 << 10, "{peak_kibibytes}");
}

#[test]
fn only_images_may_make_a_body_large_and_a_flag_caps_their_tokens() {
    let server = Server::start(&tiny_vision(), &["--image-tokens", "6"]);
    let padded = |bytes: usize| {
        let mut file = image_file("wide.jpg");
        file.resize(bytes, 0);
        chat(json!([image_part(&data_url(&file))]))
    };
    assert!((1..=6).contains(&image_tokens(&server, &padded(7 << 20))));
    refusal(&server, CHAT, &padded(32 << 20 | 1).to_string(), "the 32.0 MiB that an image may have");
    refusal(&server, CHAT, &chat("word ".repeat(2 << 20)).to_string(), "8.0 MiB besides its images");
}

#[test]
fn a_model_or_a_template_that_takes_only_text_says_so() {
    let url = data_url(&image_file("rgb.png"));
    let body = chat(json!([image_part(&url)])).to_string();
    let server = api::serve(SIXTEEN, &[]);
    refusal(&server, CHAT, &body, "this model takes only text");
    let template = api::template_file("{% for message in messages %}{{ message.content }}{% endfor %}");
    let server = Server::start(&tiny_vision(), &["--chat-template", template.to_str().unwrap()]);
    refusal(&server, CHAT, &body, "writes 0 image tokens for 1 images");
}

#[test]
fn run_shows_files_before_the_prompt() {
    let case = VisionCase::all().remove(1);
    let artifact = tiny_vision();
    let run = |image: &str| {
        let mut command = runner();
        command.arg("run").arg(&artifact).arg("--image").arg(fixtures::path(image));
        command.args(["--max-tokens", "4", "-p", "Find the file that draws this."]);
        command
    };
    let (reply, said) = succeed(&mut run("golden/vision/images/alpha.png"));
    let tokenizer = fs::read(fixtures::path("tiny-vision/tokenizer.json")).unwrap();
    let tokenizer = eitri_chat::tokenizer::Tokenizer::from_json(&tokenizer).unwrap();
    assert_eq!(reply, tokenizer.decode(&case.greedy.first.ids[..4]).unwrap() + "\n");
    assert!(
        said.contains(&format!("prompt: {} tokens (0 cached; 1 image encoded)", case.ids.len())),
        "{said}"
    );
    assert_refused(&mut run("README.md"), &["README.md` is not a PNG"]);
    assert_refused(&mut run("absent.png"), &["cannot read the image", "absent.png"]);
}
