//! What it costs to compile patterns and divisors, judged from how they are written.
//!
//! llguidance has limits of its own, but they start to count only once a pattern's classes have been built.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, ClassSetBinaryOp, ClassSetItem, Flag, Flags, Visitor, visit};
use serde_json::Value;

use super::with_descendants;

const STEPS_TO_START: usize = 20;
const STEPS_PER_BYTE: usize = 4;
/// A Unicode property such as `\p{L}` has hundreds of ranges.
const STEPS_PER_PROPERTY: usize = 500;
/// To ignore case, every character of a class is looked up.
const FOLDED_CHARS_PER_STEP: usize = 64;
const STEPS_TO_FOLD_ALL: usize = char::MAX as usize / FOLDED_CHARS_PER_STEP;
/// A number's grammar has a state for each remainder of its divisor.
const STEPS_PER_REMAINDER: usize = 3;

pub fn steps_to_compile(pattern: &str) -> usize {
    STEPS_TO_START + STEPS_PER_BYTE * pattern.len() + steps_for_classes(pattern)
}

/// The part that the pattern's length does not show. An invalid pattern fails before any class is built.
pub fn steps_for_classes(pattern: &str) -> usize {
    let Ok(ast) = Parser::new().parse(pattern) else { return 0 };
    let Ok(steps) = visit(&ast, Classes::default());
    steps
}

/// The steps of a standalone schema's grammar that its length does not show.
pub fn hidden_steps(standalone: &Value) -> usize {
    let definitions = standalone["$defs"].as_object().into_iter().flat_map(|all| all.values());
    let mut steps = 0;
    for schema in with_descendants(definitions.chain([standalone])) {
        let of_keys = schema["patternProperties"].as_object().into_iter().flat_map(|all| all.keys());
        let patterns = of_keys.map(String::as_str).chain(schema["pattern"].as_str());
        steps += patterns.map(steps_for_classes).sum::<usize>();
        steps += STEPS_PER_REMAINDER * divisor_of(schema).min(u32::MAX.into()) as usize;
    }
    steps
}

/// The digits of a schema's `multipleOf` as a whole number, or 1.
pub(super) fn divisor_of(schema: &Value) -> u64 {
    let Some(step) = schema["multipleOf"].as_f64() else { return 1 };
    step.to_string().replace('.', "").parse().unwrap_or(u64::MAX)
}

#[derive(Default)]
struct Classes {
    /// It stays set where the flag ends, which errs on the safe side.
    ignores_case: bool,
    steps: usize,
}

impl Classes {
    fn heed(&mut self, flags: Option<&Flags>) {
        self.ignores_case |= flags.and_then(|flags| flags.flag_state(Flag::CaseInsensitive)) == Some(true);
    }

    fn fold(&mut self, steps: usize) {
        if self.ignores_case {
            self.steps += steps;
        }
    }

    fn add_property(&mut self) {
        self.steps += STEPS_PER_PROPERTY;
        self.fold(STEPS_TO_FOLD_ALL);
    }
}

impl Visitor for Classes {
    type Output = usize;
    type Err = std::convert::Infallible;

    fn finish(self) -> Result<usize, Self::Err> {
        Ok(self.steps)
    }

    fn visit_pre(&mut self, ast: &Ast) -> Result<(), Self::Err> {
        match ast {
            Ast::Flags(set) => self.heed(Some(&set.flags)),
            Ast::Group(group) => self.heed(group.flags()),
            Ast::ClassUnicode(_) => self.add_property(),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_item_pre(&mut self, item: &ClassSetItem) -> Result<(), Self::Err> {
        match item {
            ClassSetItem::Range(range) => {
                self.fold((range.end.c as usize - range.start.c as usize) / FOLDED_CHARS_PER_STEP)
            }
            ClassSetItem::Unicode(_) => self.add_property(),
            ClassSetItem::Perl(class) if class.negated => self.fold(STEPS_TO_FOLD_ALL),
            ClassSetItem::Ascii(class) if class.negated => self.fold(STEPS_TO_FOLD_ALL),
            ClassSetItem::Bracketed(class) if class.negated => self.fold(STEPS_TO_FOLD_ALL),
            _ => {}
        }
        Ok(())
    }

    fn visit_class_set_binary_op_pre(&mut self, _: &ClassSetBinaryOp) -> Result<(), Self::Err> {
        self.fold(STEPS_TO_FOLD_ALL);
        Ok(())
    }
}
