//! The regular expressions of `pattern`, `patternProperties` and `format`.

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

use super::cost::steps_to_compile;
use super::work::Work;

/// JSON Schema's `\d` and `\w` match only ASCII.
const ASCII_CLASSES: &str = "dw";
/// An expression that takes more work than this to set up matches nothing.
const MAX_FUEL: u64 = 100_000;
const FUEL_PER_STEP: u64 = 16;

const DATE: &str =
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const LABEL: &str = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?";
const WORD_OF_MAILBOX: &str = "[A-Za-z0-9!#$%&'*+=?^_`{|}~-]+";

/// The formats that llguidance enforces in JSON. Any other is only an annotation.
pub(super) const FORMATS: [&str; 10] =
    ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

fn searching(pattern: &str) -> RegexAst {
    RegexAst::SearchRegex(regex_to_lark(pattern, ASCII_CLASSES))
}

/// A grammar cannot hold lookarounds or backreferences.
pub(super) fn is_supported(pattern: &str) -> bool {
    RegexBuilder::new().mk(&searching(pattern)).is_ok()
}

/// It says no where that would take more than the work that is left.
pub(super) fn matches(pattern: &str, text: &str, work: &Work) -> bool {
    if work.is_spent() || !work.allows(steps_to_compile(pattern)) {
        return false;
    }
    let mut builder = RegexBuilder::new();
    let regex = builder.mk(&searching(pattern)).and_then(|id| builder.into_regex_limited(id, MAX_FUEL));
    let Ok(mut regex) = regex else {
        work.count((MAX_FUEL / FUEL_PER_STEP) as usize);
        return false;
    };
    let mut state = regex.initial_state();
    let mut counted = 0;
    for piece in text.as_bytes().chunks(32) {
        state = regex.transition_bytes(state, piece);
        let steps = regex.cost() / FUEL_PER_STEP;
        if !work.allows(1 + (steps - counted) as usize) {
            return false;
        }
        counted = steps;
    }
    regex.is_accepting(state)
}

/// A Lark expression for the texts that a pattern matches. That may be anywhere in them, unless it is anchored.
pub fn to_lark(pattern: &str) -> String {
    const ANY: &str = "(?s:.*)";
    let (before, pattern) = pattern.strip_prefix('^').map_or((ANY, pattern), |rest| ("", rest));
    let anchored = pattern.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
    let (after, pattern) = anchored.map_or((ANY, pattern), |rest| ("", rest));
    format!("/{before}(?:{}){after}/", regex_to_lark(pattern, ASCII_CLASSES))
}

/// A pattern for a format, where a string is bare text and so out of llguidance's reach.
pub fn of_format(format: &str) -> Option<String> {
    let whole = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "email" => format!(r"{WORD_OF_MAILBOX}(\.{WORD_OF_MAILBOX})*@{LABEL}(\.{LABEL})*"),
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "uuid" => "[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}".into(),
        _ => return None,
    };
    Some(format!("^{whole}$"))
}
