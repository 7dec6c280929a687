//! The grammar of one tool's arguments: for one of its signatures, each parameter at most once and in any order.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::bare;
use super::rules::{COLON, COMMA, Rules, TOO_LARGE, literal};
use crate::dialect::Dialect;
use crate::schema::{Case, Reader};
use crate::tools::{Tool, is_name, kinds_of};

/// A Lark rule's parameter has 64 bits. Each of these parameters has one, and all others share the last.
const TRACKED: usize = 63;
/// What a key that the schema does not name may be. Neither dialect needs to escape any of it.
const FREE_KEY: &str = r#"/[^\s<>"\\\x00-\x1f]([^<>"\\\x00-\x1f]*[^\s<>"\\\x00-\x1f])?/"#;

/// How closely the calls of a tool that is not strict are held to its schema.
#[derive(Clone, Copy)]
pub enum Rigour<'a> {
    Exact,
    /// A value whose own grammar fails this test is held only to its kind.
    Tested(&'a dyn Fn(String) -> bool),
    /// Any keys and values will do.
    Free,
}

pub struct Arguments<'a> {
    tool: &'a Tool,
    reader: Reader<'a>,
    is_xml: bool,
    rigour: Rigour<'a>,
    has_several_signatures: bool,
    pub is_loosened: bool,
}

/// The grammars of a signature's members, each a key and its value.
#[derive(Default)]
struct Members {
    /// These required members come first, in order, and need no bit.
    leading: Vec<String>,
    required: Vec<String>,
    optional: Vec<String>,
    /// These have keys that the schema does not name, so each may come many times.
    free: Vec<String>,
}

impl Members {
    /// How many bits of the rule's parameter a call can set.
    fn most_bits(&self) -> usize {
        let has_others = !self.leading.is_empty() || !self.free.is_empty();
        (self.required.len() + self.optional.len()).min(TRACKED) + usize::from(has_others)
    }
}

impl<'a> Arguments<'a> {
    pub fn new(tool: &'a Tool, dialect: Dialect, rigour: Rigour<'a>) -> Self {
        Self {
            tool,
            reader: tool.parameters.reader(),
            is_xml: dialect == Dialect::QwenXml,
            rigour: if tool.is_strict { Rigour::Exact } else { rigour },
            has_several_signatures: false,
            is_loosened: !tool.parameters.gaps.is_empty(),
        }
    }

    pub fn write(&mut self, rules: &mut Rules) -> Result<String, &'static str> {
        let mut lists = vec![];
        if !matches!(self.rigour, Rigour::Free) {
            let signatures = self.tool.signatures(&self.reader);
            self.has_several_signatures = signatures.len() > 1;
            for signature in signatures {
                lists.extend(self.signature(&signature, rules)?);
            }
        }
        rules.work.count(self.reader.work.steps());
        if self.reader.has_given_up() {
            self.loosen("its references, unions and patterns are too involved")?;
        }
        if lists.is_empty() {
            self.loosen("no call can fit it")?;
            lists.extend(self.signature(&Case::default(), rules)?);
        }
        Ok(rules.rule("", &lists.join(" | ")))
    }

    /// A strict tool is refused instead.
    fn loosen(&mut self, reason: &'static str) -> Result<(), &'static str> {
        self.is_loosened = true;
        if self.tool.is_strict { Err(reason) } else { Ok(()) }
    }

    /// There is no grammar if no call can fit the signature.
    fn signature(&mut self, signature: &Case<'a>, rules: &mut Rules) -> Result<Option<String>, &'static str> {
        let Some(mut members) = self.members(signature, rules)? else { return Ok(None) };
        if signature.choices().is_some() {
            self.loosen("its root has `enum` or `const`")?;
        }
        let named = members.leading.len() + members.required.len() + members.optional.len();
        match signature.most("maxProperties") {
            Some(most) if most as usize >= named => members.free.clear(),
            Some(_) => self.loosen("its root has `maxProperties`")?,
            None => {}
        }
        // The leading members share one bit.
        let least = signature.least("minProperties") as usize;
        let mut least_bits = least.saturating_sub(members.leading.len().saturating_sub(1));
        if least_bits > members.most_bits() {
            self.loosen("its root has `minProperties`")?;
            least_bits = 0;
        }
        Ok(Some(self.in_any_order(members, least_bits, rules)))
    }

    fn members(&mut self, signature: &Case<'a>, rules: &mut Rules) -> Result<Option<Members>, &'static str> {
        let mut members = Members::default();
        let keys = signature.keys();
        let required: HashSet<&str> = signature.required().collect();
        rules.work.count(keys.len());
        for &key in &keys {
            if rules.is_full() {
                return Err(TOO_LARGE);
            }
            let value = self.value(&signature.member(key, &self.reader), rules);
            let member = self.named_key(key, rules).zip(value).map(|(key, value)| format!("{key} {value}"));
            match (member, required.contains(key)) {
                (Some(member), true) if self.tells_signatures_apart(signature, key) => {
                    members.leading.push(member)
                }
                (Some(member), true) => members.required.push(member),
                (Some(member), false) => members.optional.push(member),
                (None, true) => return Ok(None),
                (None, false) => {}
            }
        }
        let beyond_the_bits = members.required.len().saturating_sub(TRACKED);
        members.leading.extend(members.required.drain(..beyond_the_bits));

        // JSON Schema allows other keys by default, but a model that writes one has nearly always misspelt a name.
        let invites_others = signature.each("properties").next().is_none()
            || signature.each("additionalProperties").next().is_some();
        let patterns = signature.key_patterns();
        // A free key matches one of the patterns, or none of them.
        let mut matched_patterns: Vec<Option<&str>> = patterns.iter().copied().map(Some).collect();
        if invites_others {
            matched_patterns.push(None);
        }
        for own in matched_patterns {
            if rules.is_full() {
                return Err(TOO_LARGE);
            }
            if let Some(value) = self.value(&signature.other_member(own), rules) {
                members.free.push(format!("{} {value}", self.free_key(&keys, &patterns, own, rules)));
            }
        }
        Ok(Some(members))
    }

    /// The lexer takes bare text for a string if it can be one, which would choose a signature unasked.
    /// So in XML a union's tag comes first.
    fn tells_signatures_apart(&self, signature: &Case<'a>, key: &str) -> bool {
        let is_constant = |case: &Case| case.choices().is_some_and(|choices| choices.len() == 1);
        self.is_xml
            && self.has_several_signatures
            && self.reader.cases(&signature.member(key, &self.reader)).iter().all(is_constant)
    }

    /// XML has no way to write some names.
    fn named_key(&self, key: &str, rules: &mut Rules) -> Option<String> {
        if !self.is_xml {
            return Some(rules.terminal(&format!("{} /{COLON}/", literal(&literal(key)))));
        }
        (is_name(key) && key.trim() == key).then(|| literal(&format!("<parameter={key}>\n")))
    }

    /// A key that is none of `keys`, and matches only `own` of the patterns.
    fn free_key(&self, keys: &[&str], patterns: &[&str], own: Option<&str>, rules: &mut Rules) -> String {
        let mut conditions = vec![FREE_KEY.to_string()];
        conditions.extend(keys.iter().map(|key| format!("~{}", literal(key))));
        for &other in patterns {
            conditions.push(format!("{}{}", if own == Some(other) { "" } else { "~" }, rules.pattern(other)));
        }
        let key = rules.terminal(&conditions.join(" & "));
        if self.is_xml {
            rules.terminal(&format!(r#""<parameter=" {key} ">\n""#))
        } else {
            rules.terminal(&format!(r#""\"" {key} "\"" /{COLON}/"#))
        }
    }

    /// There is no grammar if no value fits.
    fn value(&mut self, schemas: &[&'a Value], rules: &mut Rules) -> Option<String> {
        if let Rigour::Tested(is_sound) = self.rigour {
            let mut trial = Rules::new(rules.work);
            let start = self.exact_value(schemas, &mut trial)?;
            if trial.is_full() || !is_sound(trial.starting_with(&start)) {
                self.is_loosened = true;
                return Some(self.value_of_its_kind(schemas, rules));
            }
        }
        self.exact_value(schemas, rules)
    }

    fn exact_value(&self, schemas: &[&'a Value], rules: &mut Rules) -> Option<String> {
        if self.is_xml {
            return bare::value(self.tool, &self.reader, schemas, rules);
        }
        let is_possible = !self.reader.cases(schemas).is_empty();
        is_possible.then(|| rules.json(self.tool.parameters.standalone(schemas), self.tool.is_strict))
    }

    fn value_of_its_kind(&self, schemas: &[&'a Value], rules: &mut Rules) -> String {
        if self.is_xml {
            return bare::any_text(rules);
        }
        let names: Vec<&str> = kinds_of(&self.reader, schemas).into_iter().map(|kind| kind.name()).collect();
        rules.json(json!({ "type": names }), false)
    }

    /// The rule's parameter has a bit for each member that has come.
    fn in_any_order(&self, members: Members, least_bits: usize, rules: &mut Rules) -> String {
        let Members { leading, required, optional, free } = members;
        let comma = if self.is_xml { String::new() } else { format!("/{COMMA}/") };
        let (optional, untracked) = optional.split_at(optional.len().min(TRACKED - required.len()));
        let before = if self.is_xml {
            String::new()
        } else {
            rules.rule("::_", &format!("\"\" %if is_zeros(_)\n | {comma} %if not(is_zeros(_))")) + "::_"
        };

        let name = rules.next_rule();
        let has_enough = format!("bit_count_ge(_, {least_bits})");
        let mut ways = vec![match required.len() {
            0 => format!(r#""" %if {has_enough}"#),
            count => format!(r#""" %if and(is_ones([0:{count}]), {has_enough})"#),
        }];
        for (bit, member) in required.iter().chain(optional).enumerate() {
            ways.push(format!("{before} {member} {name}::set_bit({bit}) %if bit_clear({bit})"));
        }
        for member in untracked.iter().chain(&free) {
            ways.push(format!("{before} {member} {name}::set_bit({TRACKED})"));
        }
        let list = rules.rule("::_", &ways.join("\n | "));
        let first_bits: u64 = if leading.is_empty() { 0 } else { 1 << TRACKED };
        format!("{} {list}::{first_bits:#x}", leading.join(&format!(" {comma} ")))
    }
}
