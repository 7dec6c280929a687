//! A person at a terminal: lines with editing and history, and Ctrl-C.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use signal_hook::consts::SIGINT;
use signal_hook::flag;

pub struct Keyboard {
    editor: DefaultEditor,
    is_interrupted: Arc<AtomicBool>,
}

impl Keyboard {
    /// Returns `None` unless the input is a terminal. From then on, it takes two Ctrl-Cs in one reply to end
    /// the process.
    pub fn open() -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let is_interrupted = Arc::<AtomicBool>::default();
        flag::register_conditional_default(SIGINT, Arc::clone(&is_interrupted))?;
        flag::register(SIGINT, Arc::clone(&is_interrupted))?;
        // Prompts go to the terminal itself, so that stdout has only the replies.
        let config = Config::builder().auto_add_history(true).behavior(Behavior::PreferTerm).build();
        let editor = DefaultEditor::with_config(config).context("cannot set up the terminal")?;
        Ok(Some(Self { editor, is_interrupted }))
    }

    /// Returns `None` after Ctrl-D. Ctrl-C gives an empty line.
    pub fn line(&mut self) -> Result<Option<String>> {
        let line = self.editor.readline("> ");
        self.is_interrupted.store(false, Ordering::Relaxed);
        match line {
            Err(ReadlineError::Eof) => Ok(None),
            Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
            line => line.map(Some).context("cannot read from the terminal"),
        }
    }

    /// Whether Ctrl-C was pressed since the last line.
    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }
}
