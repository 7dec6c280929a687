//! Seeded mutations of text and JSON, for fuzzing.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::Value;

use crate::random::seeded;

/// Runs `check` with the first `seeds`, or with as many as fit in `EITRI_FUZZ_SECONDS`.
pub fn fuzz(seeds: u64, mut check: impl FnMut(&mut StdRng)) {
    let started = Instant::now();
    let seconds = env::var("EITRI_FUZZ_SECONDS").map(|text| text.parse::<u64>().unwrap());
    let goes_on =
        |&seed: &u64| seconds.as_ref().map_or(seed < seeds, |&seconds| started.elapsed().as_secs() < seconds);
    let run = |&seed: &u64| {
        assert!(catch_unwind(AssertUnwindSafe(|| check(&mut seeded(seed)))).is_ok(), "with the seed {seed}")
    };
    println!("{} inputs", (0..).take_while(goes_on).inspect(run).count());
}

/// Replaces a few stretches with nothing, a word, a byte or another stretch.
pub fn mutate_bytes(bytes: &mut Vec<u8>, words: &[&str], random: &mut StdRng) {
    for _ in 0..random.random_range(1..5) {
        let mut stretch = |most: usize| {
            let start = random.random_range(0..=bytes.len());
            start..bytes.len().min(start + random.random_range(0..most))
        };
        let short = stretch(3);
        let long = stretch(40);
        let source = stretch(80);
        let (place, new) = match random.random_range(0..8) {
            0 => (long, vec![]),
            1 => (long.start..bytes.len(), vec![]),
            2 => (short, vec![random.random()]),
            3 => (long, bytes[source].to_vec()),
            _ => (short, words.choose(random).unwrap().as_bytes().to_vec()),
        };
        bytes.splice(place, new);
    }
}

/// Every value in `root` with the key that it stands under.
pub fn members<'a>(key: &'a str, root: &'a Value, found: &mut Vec<(&'a str, &'a Value)>) {
    found.push((key, root));
    for item in root.as_array().into_iter().flatten() {
        members(key, item, found);
    }
    for (key, member) in root.as_object().into_iter().flatten() {
        members(key, member, found);
    }
}

/// Somewhere in `value`, it replaces, adds or removes one part, with one of `parts`.
pub fn mutate_json(value: &mut Value, parts: &[(&str, &Value)], words: &[&str], random: &mut StdRng) {
    let &(key, part) = parts.choose(random).unwrap();
    let step = random.random_range(0..12);
    match value {
        Value::Object(members) if step > 2 && !members.is_empty() => {
            let index = random.random_range(0..members.len());
            mutate_json(members.values_mut().nth(index).unwrap(), parts, words, random);
        }
        Value::Array(items) if step > 2 && !items.is_empty() => {
            let index = random.random_range(0..items.len());
            mutate_json(&mut items[index], parts, words, random);
        }
        Value::Object(members) if step > 0 => _ = members.insert(key.into(), part.clone()),
        Value::Array(items) if step == 1 => _ = items.pop(),
        Value::Array(items) if step == 2 => items.push(items.first().unwrap_or(part).clone()),
        Value::String(text) if step > 5 => {
            let mut bytes = std::mem::take(text).into_bytes();
            mutate_bytes(&mut bytes, words, random);
            *text = String::from_utf8_lossy(&bytes).into();
        }
        _ => *value = part.clone(),
    }
}
