//! `run`: streams one answer, or holds a chat.

use std::fs::File;
use std::io::{self, Read, Write};
use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use eitri_chat::image::{ImageData, ImageFile, MAX_FILE_BYTES};
use eitri_chat::{Chat, Message, Prompt, Role};
use eitri_engine::{Engine, Listener, Model, Request, Sampling, Token};

use super::chat_commands::{ChatCommand, HELP};
use super::keyboard::Keyboard;
use super::model_flags::ModelFlags;

#[derive(Args)]
pub struct Run {
    /// The artifact to run
    pub artifact: PathBuf,
    /// Answer this and exit, instead of chatting; a model with no chat template continues it
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A PNG, JPEG, WebP or GIF file to show before the prompt, or before a chat's first line; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// A system message to open the chat with
    #[arg(long, alias = "system-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in a reply [default: until the model stops or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZero<usize>>,
    /// 0 always takes the likeliest token [default: the checkpoint's, or 0]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    #[command(flatten)]
    model: ModelFlags,
}

impl Run {
    pub fn run(&self, artifact: &Path) -> Result<()> {
        let images: Vec<ImageFile> = self.image.iter().map(|path| read_image(path)).collect::<Result<_>>()?;
        let (model, mut engine) = eitri_engine::load(artifact, &self.model.options())?;
        super::suggest_target(&engine.device, &self.artifact, artifact);
        self.sampling(&model).check().map_err(|reason| anyhow!(reason))?;
        let Some(text) = &self.prompt else { return self.chat(&model, &mut engine, &images) };
        let prompt = match model.prompter() {
            Ok(_) => {
                checked_prompt(&model, &[self.opening(), vec![Message::question(&images, text)]].concat())?
            }
            Err(error) if !images.is_empty() => return Err(error.context("--image needs a chat template")),
            Err(error) if self.system.is_some() => {
                return Err(error.context("--system needs a chat template"));
            }
            Err(error) => {
                // A base model has no template, and is meant to continue text.
                if model.info.chat.as_ref().is_some_and(|chat| chat.template.is_some()) {
                    log::warn!("continuing the prompt as plain text, since {error}");
                }
                model.text_prompt(text)?
            }
        };
        self.answer(&model, &mut engine, prompt, None).map(drop)
    }

    fn chat(&self, model: &Model, engine: &mut Engine, images: &[ImageFile]) -> Result<()> {
        model.prompter()?;
        if !images.is_empty() {
            // No later line could mend a fault of the images.
            checked_prompt(model, &[Message::question(images, "")])?;
        }
        let mut keyboard = Keyboard::open()?;
        let mut messages = self.opening();
        if keyboard.is_some() {
            log::info!(
                "Chatting with {}. Ctrl-C stops a reply, Ctrl-D ends the chat, and /help lists more.",
                model.info.name
            );
        }
        let piped = || io::stdin().lines().next().transpose().context("cannot read the input as UTF-8 text");
        while let Some(line) = keyboard.as_mut().map_or_else(piped, Keyboard::line)? {
            if let Some(command) = ChatCommand::of(&line) {
                match command {
                    ChatCommand::Exit => break,
                    ChatCommand::Clear => messages = self.opening(),
                    ChatCommand::Help => HELP.lines().for_each(|line| log::info!("{line}")),
                }
                continue;
            }
            if line.trim().is_empty() {
                continue;
            }
            let is_first = messages.iter().all(|message| message.role == Role::System);
            messages.push(Message::question(if is_first { images } else { &[] }, &line));
            let prompt = match checked_prompt(model, &messages) {
                Ok(prompt) => prompt,
                // A person can try a shorter line.
                Err(error) if keyboard.is_some() => {
                    log::error!("{error}");
                    messages.pop();
                    continue;
                }
                Err(error) => return Err(error),
            };
            let reply = self.answer(model, engine, prompt, keyboard.as_ref())?;
            if reply.is_empty() {
                // A question that was stopped before its answer began is taken back.
                messages.pop();
            } else {
                messages.push(Message::new(Role::Assistant, &reply));
            }
        }
        Ok(())
    }

    fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::new(Role::System, text)).collect()
    }

    fn answer(
        &self,
        model: &Model,
        engine: &mut Engine,
        prompt: Prompt,
        keyboard: Option<&Keyboard>,
    ) -> Result<String> {
        let request = Request::new(prompt, self.max_tokens.map(NonZero::get), self.sampling(model));
        let mut printer = Printer { reply: String::new(), written: Ok(()), keyboard };
        let outcome = engine.generate(&request, &mut printer)?;
        printer.written?;
        writeln!(io::stdout())?;
        log::info!("{}", outcome.summary());
        Ok(printer.reply)
    }

    fn sampling(&self, model: &Model) -> Sampling {
        let recommended = Sampling::recommended(model.info.sampling, 0.0);
        Sampling { temperature: self.temperature.unwrap_or(recommended.temperature), ..recommended }
    }
}

fn read_image(path: &Path) -> Result<ImageFile> {
    // One byte beyond the limit shows that a file is too large.
    let mut bytes = vec![];
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the image {}", path.display()))?;
    Ok(ImageFile { name: path.display().to_string(), data: ImageData::Bytes(bytes.into()) })
}

fn checked_prompt(model: &Model, messages: &[Message]) -> Result<Prompt> {
    let (prompt, _) = model.chat_prompt(Chat::of(messages))?;
    model.check_prompt(&prompt)?;
    Ok(prompt)
}

struct Printer<'a> {
    reply: String,
    written: io::Result<()>,
    keyboard: Option<&'a Keyboard>,
}

impl Listener for Printer<'_> {
    fn token(&mut self, Token { text, .. }: Token) -> ControlFlow<()> {
        self.written = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
        self.reply += &text;
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        self.written.is_err() || self.keyboard.is_some_and(Keyboard::is_interrupted)
    }
}
