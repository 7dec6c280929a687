//! Images in the engine: the cache, the disk, drafts and other requests change no bit, and save the work.

use std::sync::Arc;

use eitri_chat::{Chat, Message, Role};
use eitri_engine::{Finish, Request};
use eitri_tests::crowds::{self, Visit};
use eitri_tests::engines::{COLD, MLPERF_TREE, Served, greedy, ids};
use eitri_tests::random::seeded;
use eitri_tests::vision::{noise, showing, tiny_vision};
use image::ImageFormat::{Png, WebP};
use rand::RngExt;
use tempfile::TempDir;

/// The largest size that tiny-vision takes, which is 36 tokens.
const LARGEST: [u32; 2] = [192, 192];

fn request(served: &Served, messages: &[Message]) -> Request {
    let (prompt, _) = served.model.chat_prompt(Chat::of(messages)).unwrap();
    Request { ignore_eos: true, ..greedy(prompt, 12) }
}

fn next_turn(first: &Message) -> [Message; 3] {
    [first.clone(), Message::new(Role::Assistant, "A plot."), Message::new(Role::User, "Of what?")]
}

#[test]
fn a_second_turn_is_cached_and_a_repeated_image_is_neither_decoded_nor_encoded() {
    let artifact = tiny_vision();
    let mut served = Served::load(&artifact, "");
    let file = noise(1, LARGEST, Png);
    let question = showing(&[&file], "What is this?");
    let first = request(&served, std::slice::from_ref(&question));
    assert_eq!(served.ask(&first).1.encoded_images, 1);

    let second = request(&served, &next_turn(&question));
    assert!(Arc::ptr_eq(&first.prompt.images[0].image, &second.prompt.images[0].image));
    let (drawn, outcome) = served.ask(&second);
    assert!(
        outcome.encoded_images == 0 && outcome.cached_tokens + 4 >= first.prompt.tokens.len(),
        "{outcome:?}"
    );
    assert_eq!(drawn, Served::load(&artifact, COLD).ask(&second).0);

    // After other text, the same pixels in another format need a prefill and nothing more.
    let moved = [Message::new(Role::System, "Be brief."), showing(&[&noise(1, LARGEST, WebP), &file], "")];
    let (_, outcome) = served.ask(&request(&served, &moved));
    assert_eq!((outcome.cached_tokens, outcome.encoded_images), (0, 0));
}

#[test]
fn images_of_one_size_share_nothing_in_memory_or_on_disk() {
    let artifact = tiny_vision();
    let folder = TempDir::new().unwrap();
    let flags = format!("--cache-dir {}", folder.path().display());
    let mut cold = Served::load(&artifact, COLD);
    let mut changed = image::load_from_memory(&noise(1, LARGEST, Png)).unwrap().into_rgb8();
    changed.get_pixel_mut(191, 191).0[2] ^= 0x80;
    let [one, other] = [noise(1, LARGEST, Png), eitri_tests::vision::encoded(changed, Png)]
        .map(|file| showing(&[&file, &file], "What is this?"));
    let firsts = [&one, &other].map(|question| request(&cold, std::slice::from_ref(question)));
    assert_eq!(firsts[0].prompt.tokens, firsts[1].prompt.tokens);
    assert_ne!(cold.ask(&firsts[0]).0, cold.ask(&firsts[1]).0);

    // Each round is a restart, and its last request finds only the other image in memory and on disk.
    let second = request(&cold, &next_turn(&one));
    for (requests, reads_the_disk) in [(vec![&firsts[0]], false), (vec![&second, &firsts[1]], true)] {
        let mut served = Served::load(&artifact, &flags);
        for (index, request) in requests.into_iter().enumerate() {
            let seen = crowds::run(&mut served, &[Visit::at(0, request.clone())]).0.remove(0);
            assert_eq!(seen.drawn, cold.ask(request).0);
            let expected = if reads_the_disk && index == 0 { (true, 0) } else { (false, 1) };
            assert_eq!((seen.outcome.disk_tokens > 72, seen.outcome.encoded_images), expected);
            assert_eq!(seen.outcome.cached_tokens, seen.outcome.disk_tokens);
        }
    }
}

#[test]
fn drafts_company_and_a_small_cache_change_no_bit() {
    let artifact = tiny_vision();
    let mut cold = Served::load(&artifact, COLD);
    let mut random = seeded("images");
    let sizes = [LARGEST, LARGEST, [64, 320], [256, 32], [96, 64]];
    let files: Vec<Vec<u8>> = (0..).zip(sizes).map(|(seed, size)| noise(seed, size, Png)).collect();
    let mut chats: Vec<Vec<Message>> = vec![vec![]];
    let mut visits = vec![];
    for index in 0..14 {
        // A chat goes on from any earlier one. The longest cross a chunk inside an image.
        let mut chat = chats[random.random_range(chats.len().saturating_sub(3)..chats.len())].clone();
        let shown: Vec<&[u8]> =
            (0..random.random_range(0..4)).map(|_| &files[random.random_range(0..5)][..]).collect();
        chat.push(showing(&shown, "Why does the test fail?"));
        let patience = if index % 5 == 1 { random.random_range(3..30) } else { usize::MAX };
        visits.push(Visit { patience, ..Visit::at(index / 3 * 25, request(&cold, &chat)) });
        chat.push(Message::new(Role::Assistant, "Let me look."));
        chats.push(chat);
    }
    assert!(visits.iter().any(|visit| visit.request.prompt.images.iter().any(|one| one.start > 256)));
    let expected: Vec<_> = visits.iter().map(|visit| cold.ask(&visit.request).0).collect();

    for flags in ["--draft-nodes 8", MLPERF_TREE, "--context 768 --cache-memory 3600K"] {
        let (seen, forests) = crowds::run(&mut Served::load(&artifact, flags), &visits);
        for (one, expected) in seen.iter().zip(&expected) {
            let len = if one.outcome.finish == Finish::Cancelled { one.drawn.len() } else { expected.len() };
            assert_eq!(one.drawn[..], expected[..len], "{flags}");
        }
        let outcomes = || seen.iter().map(|one| one.outcome);
        assert!(outcomes().map(|outcome| outcome.encoded_images).sum::<usize>() <= files.len());
        assert!(outcomes().any(|outcome| outcome.cached_tokens > 72));
        assert!(flags != MLPERF_TREE || outcomes().any(|outcome| outcome.accepted_tokens > 0));
        assert!(forests.iter().flatten().any(|forest| forest.requests > 1), "{flags}");
    }
}

#[test]
fn encoding_takes_turns_with_other_requests() {
    let mut served = Served::load(&tiny_vision(), COLD);
    let files: Vec<Vec<u8>> = (0..4).map(|seed| noise(seed, LARGEST, Png)).collect();
    let shown: Vec<&[u8]> = files.iter().map(Vec::as_slice).collect();
    let text = request(&served, &[Message::new(Role::User, &"Why does the test fail? ".repeat(30))]);
    let alone = ids(&served.ask(&text).0);
    let visits = [Visit::at(0, request(&served, &[showing(&shown, "")])), Visit::at(2, text)];
    let (seen, _) = crowds::run(&mut served, &visits);
    assert_eq!(ids(&seen[1].drawn), alone);
    assert!(seen[1].first_token_tick < seen[0].first_token_tick);

    // A client that leaves in the middle of an image is not waited for, and the next image starts afresh.
    let [left, next] = [8, 9].map(|seed| request(&served, &[showing(&[&noise(seed, LARGEST, Png)], "")]));
    let (_, outcome) = served.ask_for_steps(&left, 5);
    assert_eq!((outcome.finish, outcome.encoded_images), (Finish::Cancelled, 0));
    assert_eq!(served.ask(&next).0, Served::load(&tiny_vision(), COLD).ask(&next).0);
}
