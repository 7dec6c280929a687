//! Replays recorded turns through the real scheduler, cache and drafter, on a device that is only a model.

mod answers;
mod device;
mod head;
mod ledger;
mod table;
mod workload;

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use device::ScriptedDevice;
use eitri_chat::tokenizer::Tokenizer;
use eitri_device::Device;
use eitri_engine::draft::{DraftCounts, DraftOptions};
use eitri_engine::{Engine, Listener, LoadOptions, Model, Request, Sampling, Token};
use eitri_ir::artifact::{ChatInfo, ModelInfo, SamplingDefaults};
pub use head::Head;
pub use ledger::{Ledger, Phase, Sample};
use serde_json::{Value, json};
pub use table::{CONTEXT, Table};
pub use workload::{Turn, mean_of};

use crate::constants::SERVER_SECONDS;

/// Each of these is one token for Qwen.
const TAGS: [&str; 6] =
    [workload::CALL_OPENING, "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"];
const STOP: &str = "<|im_end|>";
/// The client asks for no more.
const MAX_REPLY_TOKENS: usize = 1024;

/// What turns text into tokens.
pub struct Language {
    tokenizer: Vec<u8>,
    template: String,
}

/// What a replay came to.
pub struct Outcome {
    pub ledger: Ledger,
    pub first_token_seconds: Vec<f64>,
    pub cached_tokens: usize,
    pub drafts: DraftCounts,
}

impl Language {
    /// A tokenizer that lacks Qwen's tags gets them.
    pub fn new(tokenizer: &[u8], template: String) -> Result<Self> {
        let mut json: Value = serde_json::from_slice(tokenizer).context("the tokenizer is not JSON")?;
        let known = Tokenizer::from_json(tokenizer)?;
        let added = json["added_tokens"].as_array_mut().context("the tokenizer has no added tokens")?;
        // The tokenizer numbers new tokens itself, after its last.
        for tag in TAGS.into_iter().filter(|tag| known.id_of(tag).is_none()) {
            added.push(json!({ "id": 0, "content": tag, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": false }));
        }
        Ok(Self { tokenizer: json.to_string().into(), template })
    }

    fn load(
        &self,
        backend: &Arc<ScriptedDevice>,
        table: &Table,
        options: LoadOptions,
    ) -> Result<(Arc<Model>, Engine)> {
        let artifact = table.machine.artifact.clone();
        let chat =
            ChatInfo { template: Some(self.template.clone()), bos_token: None, eos_token: Some(STOP.into()) };
        let info = ModelInfo { chat: Some(chat), stop_tokens: vec![], ..artifact.manifest.model.clone() };
        let device = Device::with_backend(artifact, backend.clone());
        eitri_engine::load_on(
            device,
            info,
            Tokenizer::from_json(&self.tokenizer)?,
            &LoadOptions { reasoning: Some(false), ..options },
        )
    }

    /// Reads a file in MLPerf's format.
    pub fn turns(&self, dataset: &std::path::Path, table: &Arc<Table>) -> Result<Vec<Turn>> {
        let backend = Arc::new(ScriptedDevice::new(table.clone(), Head::new(1.0)));
        let context = std::num::NonZero::new(table.machine.artifact.manifest.model.max_context);
        let (model, _) = self.load(&backend, table, LoadOptions { context, ..LoadOptions::default() })?;
        workload::read(dataset, &model)
    }

    /// Sends the turns one after another to a fresh engine, as MLPerf's client does.
    pub fn replay(
        &self,
        turns: &[Turn],
        table: &Arc<Table>,
        head: Head,
        drafts: DraftOptions,
    ) -> Result<Outcome> {
        let backend = Arc::new(ScriptedDevice::new(table.clone(), head));
        let (_, mut engine) = self.load(&backend, table, LoadOptions { drafts, ..LoadOptions::default() })?;
        let mut first_token_seconds = vec![];
        let mut cached_tokens = 0;
        let greedy = Sampling::recommended(SamplingDefaults::default(), 0.0);
        for turn in turns {
            let mut progress = backend.progress();
            progress.turn = Some(Arc::new(turn.clone()));
            progress.ledger.book_request(SERVER_SECONDS);
            let start = progress.ledger.seconds - SERVER_SECONDS;
            drop(progress);

            let mut client = Client { backend: &backend, reply: vec![], first_token_at: start };
            let request = Request::new(turn.prompt.clone(), Some(MAX_REPLY_TOKENS), greedy);
            cached_tokens += engine.generate(&request, &mut client)?.cached_tokens;
            ensure!(
                client.reply == turn.reply[..turn.reply.len().min(MAX_REPLY_TOKENS)],
                "turn {} left its script",
                turn.number
            );
            first_token_seconds.push(client.first_token_at - start);
        }
        Ok(Outcome {
            ledger: std::mem::take(&mut backend.progress().ledger),
            first_token_seconds,
            cached_tokens,
            drafts: engine.draft_counts(),
        })
    }
}

struct Client<'a> {
    backend: &'a ScriptedDevice,
    reply: Vec<u32>,
    first_token_at: f64,
}

impl Listener for Client<'_> {
    fn token(&mut self, token: Token) -> ControlFlow<()> {
        if self.reply.is_empty() {
            self.first_token_at = self.backend.progress().ledger.seconds;
        }
        self.reply.push(token.id);
        ControlFlow::Continue(())
    }

    fn has_left(&self) -> bool {
        false
    }
}

pub fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}
