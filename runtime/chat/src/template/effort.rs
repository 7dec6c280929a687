//! Clients have more words for a reasoning effort than any one template knows.

use serde_json::{Map, Value};

use super::ChatTemplate;
use crate::message::{Chat, Message, Role};

pub const VARIABLE: &str = "reasoning_effort";
const SCALE: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];

/// The places on the scale that a template knows.
#[derive(Default)]
pub struct Efforts(Vec<usize>);

impl Efforts {
    /// A template refuses a word that it does not know, or treats it as it treats nonsense.
    pub(super) fn of(template: &ChatTemplate, source: &str) -> Self {
        if !source.contains(VARIABLE) {
            return Self::default();
        }
        let render = |word: &str| {
            let variables =
                Map::from_iter([(VARIABLE.into(), word.into()), ("enable_thinking".into(), true.into())]);
            template.render(&Chat { variables, ..Chat::of(&[Message::new(Role::User, "0")]) }).ok()
        };
        let of_nonsense = render("(nonsense)");
        let is_known = |word: &str| {
            let is_quoted = source.contains(&format!("'{word}'")) || source.contains(&format!("\"{word}\""));
            render(word).is_some_and(|text| is_quoted || Some(text) != of_nonsense)
        };
        Self((0..SCALE.len()).filter(|&place| is_known(SCALE[place])).collect())
    }

    /// The nearest effort that the template knows, or the greater of two. A word off the scale stays as it is.
    pub fn nearest(&self, effort: &Value) -> Option<&'static str> {
        let wanted = SCALE.iter().position(|word| effort == word)?;
        self.0.iter().rev().min_by_key(|place| place.abs_diff(wanted)).map(|&place| SCALE[place])
    }
}
