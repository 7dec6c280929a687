//! What a reply may be: its reasoning, and then an answer or calls.

use super::arguments::{Arguments, Rigour};
use super::rules::{ANY_TEXT, COLON, COMMA, Rules, TOO_LARGE, literal};
use crate::dialect::Dialect;
use crate::markup::{CALL, END_CALL, END_THINK, Reasoning, THINK};
use crate::schema::{Schema, Work};
use crate::tools::Tool;

#[derive(Clone, Copy)]
pub struct Shape<'a> {
    /// A think block is not constrained.
    pub reasoning: Reasoning,
    /// The schema of an answer that is not a call. Without one, it is any text with no call in it.
    pub answer: Option<&'a Schema>,
    pub dialect: Dialect,
    pub calls: Option<Calls<'a>>,
}

#[derive(Clone, Copy)]
pub struct Calls<'a> {
    pub tools: &'a [Tool],
    pub is_required: bool,
    pub is_single: bool,
}

pub(super) struct Lark {
    pub text: String,
    /// Whether it allows calls that a tool's schema does not.
    pub is_loosened: bool,
}

impl Shape<'_> {
    /// The error says why there is no grammar.
    pub(super) fn lark(&self, rigour: Rigour, work: &Work) -> Result<Lark, &'static str> {
        let mut rules = Rules::new(work);
        let mut is_loosened = false;
        let mut replies = vec![];
        if self.calls.is_none_or(|calls| !calls.is_required) {
            replies.push(self.answer(&mut rules));
        }
        if let Some(calls) = self.calls {
            let mut functions = vec![];
            for tool in calls.tools {
                if rules.is_full() {
                    return Err(TOO_LARGE);
                }
                let mut arguments = Arguments::new(tool, self.dialect, rigour);
                functions.push(self.function(&tool.name, &arguments.write(&mut rules)?));
                is_loosened |= arguments.is_loosened;
            }
            let function = rules.rule("", &functions.join(" | "));
            replies.push(self.calls(calls, &function, &mut rules));
        }
        let thought = self.thought(&mut rules);
        if rules.is_full() {
            return Err(TOO_LARGE);
        }
        Ok(Lark { text: rules.starting_with(&format!("{thought} ({})", replies.join(" | "))), is_loosened })
    }

    /// Whether the reply may have free text, which leaves room for a think block too.
    fn takes_prose(&self) -> bool {
        self.answer.is_none() && self.calls.is_none_or(|calls| !calls.is_required)
    }

    fn thought(&self, rules: &mut Rules) -> String {
        let mut rest_of_block = || rules.until(ANY_TEXT, END_THINK) + r" /\n\n?/?";
        match self.reasoning {
            Reasoning::Open => rest_of_block(),
            Reasoning::Possible if !self.takes_prose() => {
                format!("({} {})?", literal(THINK), rest_of_block())
            }
            Reasoning::Possible | Reasoning::Closed => String::new(),
        }
    }

    fn answer(&self, rules: &mut Rules) -> String {
        let call = match self.dialect {
            Dialect::Llama3Json => r#"/\s*\{(?s:.*)"(parameters|arguments)"(?s:.*)/"#.into(),
            _ => format!("/(?s:.*){CALL}(?s:.*)/"),
        };
        match self.answer {
            Some(schema) => rules.json(schema.standalone(&[schema.root()]), true),
            None => rules.terminal(&format!("{ANY_TEXT} & ~{call}")),
        }
    }

    fn function(&self, name: &str, arguments: &str) -> String {
        let quoted = literal(name);
        let head = match self.dialect {
            Dialect::QwenXml => literal(&format!("<function={name}>\n")),
            Dialect::HermesJson | Dialect::Described => {
                literal(&format!(r#"{{"name": {quoted}, "arguments": "#))
            }
            // The lexer takes the longest match and never goes back. So beside a JSON answer the head must
            // have JSON's own lexemes, and beside prose it must be one that outlasts the prose.
            Dialect::Llama3Json if self.answer.is_some() => {
                format!(
                    r#""{{" "\"name\"" /{COLON}/ {} /{COMMA}/ "\"parameters\"" /{COLON}/"#,
                    literal(&quoted)
                )
            }
            Dialect::Llama3Json => literal(&format!(r#"{{"name": {quoted}, "parameters": "#)),
        };
        match self.dialect {
            Dialect::QwenXml => format!(r#"{head} {arguments} "</function>""#),
            _ => format!(r#"{head} "{{" {arguments} "}}" "}}""#),
        }
    }

    fn calls(&self, calls: Calls, function: &str, rules: &mut Rules) -> String {
        if self.dialect == Dialect::Llama3Json {
            return function.into();
        }
        let opening = if self.takes_prose() { rules.until(ANY_TEXT, CALL) } else { literal(CALL) };
        let call = rules.rule("", &format!(r#""\n" {function} {}"#, literal(&format!("\n{END_CALL}"))));
        if calls.is_single {
            return format!("{opening} {call}");
        }
        // If only another call could follow a line end, a model that meant to go on in prose would invent one.
        if self.takes_prose() {
            return format!("({opening} {call})+ {}", self.answer(rules));
        }
        let gap = r"/\n\n?/";
        format!("{opening} {call} ({gap} {opening} {call})* {gap}?")
    }
}
