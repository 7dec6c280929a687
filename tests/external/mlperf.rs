//! MLPerf's recorded agent conversations, through tiny-hybrid.
//!
//! Most tests take the first turns of a few conversations. With `EITRI_FULL_REPLAY` set they take all,
//! which is where the figures in `docs/performance.md` come from.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs};

use eitri_chat::Prompt;
use eitri_chat::common_prefix;
use eitri_chat::{Chat, Message, Role, ToolCall};
use eitri_engine::draft::chooser::Chooser;
use eitri_engine::draft::tree::{Limits, ROOT, Tree};
use eitri_tests::api;
use eitri_tests::binaries::{Server, compile_with};
use eitri_tests::engines::{Drawn, MLPERF_TREE, Served, greedy};
use eitri_tests::fixtures::{self, DEFAULT};
use eitri_tests::models::odd_hybrid;
use serde_json::{Value, json};
use tempfile::TempPath;

const FLAGS: &str = "--reasoning off --context 65536 --threads 1";
const ALL: usize = usize::MAX;
const HELD_OUT: [&str; 4] =
    ["django__django-11133", "psf__requests-1142", "pytest-dev__pytest-10081", "sympy__sympy-18763"];
const PREFILL_ROWS: usize = 256;

struct Conversation {
    id: String,
    tools: Vec<Value>,
    messages: Vec<Message>,
    /// All the tests' models share a tokenizer and a template, so each prompt is made only once.
    prompts: Vec<OnceLock<Prompt>>,
}

impl Conversation {
    fn all(folder: &Path) -> Vec<&'static Self> {
        static ALL_CONVERSATIONS: OnceLock<Vec<Conversation>> = OnceLock::new();
        ALL_CONVERSATIONS.get_or_init(|| Self::read(folder)).iter().collect()
    }

    fn read(folder: &Path) -> Vec<Self> {
        let mut all: Vec<Self> = vec![];
        for line in fs::read_to_string(folder.join("agentic_coding_2.5h.jsonl")).unwrap().lines() {
            let row: Value = serde_json::from_str(line).unwrap();
            let text = |value: &Value| value.as_str().unwrap().to_string();
            let list = |key: &str| row[key].as_array().cloned().unwrap_or_default();
            if row["role"] == "user" {
                let messages = vec![
                    Message::new(Role::System, &text(&row["system"])),
                    Message::new(Role::User, &text(&row["content"])),
                ];
                all.push(Self {
                    id: text(&row["conversation_id"]),
                    tools: list("tools"),
                    messages,
                    prompts: vec![],
                });
            }
            let messages = &mut all.last_mut().unwrap().messages;
            messages.extend(
                list("tool_results").iter().map(|result| Message::new(Role::Tool, &text(&result["content"]))),
            );
            if row["role"] == "assistant" {
                let call = |call: &Value| ToolCall {
                    id: call["id"].as_str().map(String::from),
                    name: text(&call["function"]["name"]),
                    arguments: text(&call["function"]["arguments"]).parse().unwrap(),
                };
                let tool_calls = list("tool_calls").iter().map(call).collect();
                messages.push(Message {
                    reasoning_content: Some(text(&row["reasoning_content"])),
                    tool_calls,
                    ..Message::new(Role::Assistant, "")
                });
            }
        }
        for conversation in &mut all {
            conversation.prompts.resize(conversation.messages.len(), OnceLock::new());
        }
        all
    }

    /// Where each recorded reply lies among the messages.
    fn turns(&self) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].role == Role::Assistant)
    }

    fn chat(&self, len: usize) -> Chat {
        Chat { tools: self.tools.clone(), ..Chat::of(&self.messages[..len]) }
    }

    fn prompt(&self, served: &Served, turn: usize) -> Prompt {
        self.prompts[turn].get_or_init(|| served.model.chat_prompt(self.chat(turn)).unwrap().0).clone()
    }
}

fn is_full_replay() -> bool {
    env::var_os("EITRI_FULL_REPLAY").is_some()
}

/// Returns `some`, or no limit if the full replay was asked for.
fn at_most(some: usize) -> usize {
    if is_full_replay() { ALL } else { some }
}

fn serve(flags: &str) -> Served {
    Served::load(&fixtures::tiny_hybrid(fixtures::options(DEFAULT)), &format!("{FLAGS} {flags}"))
}

/// The shares are percentages of all prompts' tokens.
struct Reuse {
    turns: usize,
    cached: f64,
    /// The ideal is the longest prefix of the conversation's last prompt, or at its start of another's first.
    ideal: f64,
}

/// Takes the conversations `together` at a time, turn by turn.
fn replay(mut served: Served, conversations: &[&Conversation], together: usize, most_turns: usize) -> Reuse {
    let mut firsts = Vec::<Vec<u32>>::new();
    let mut turns = 0;
    let mut tokens = 0;
    let mut cached = 0;
    let mut ideal = 0;
    for group in conversations.chunks(together) {
        let mut previous: Vec<Vec<u32>> = vec![vec![]; group.len()];
        for round in 0..group.iter().map(|one| one.turns().count()).max().unwrap().min(most_turns) {
            for (conversation, previous) in group.iter().zip(&mut previous) {
                let Some(turn) = conversation.turns().nth(round) else { continue };
                let prompt = conversation.prompt(&served, turn);
                let outcome = served.ask(&greedy(prompt.clone(), 8)).1;
                assert!(
                    outcome.cached_tokens + 8 >= previous.len(),
                    "turn {round} of {}: {outcome:?}",
                    conversation.id
                );
                assert_eq!(
                    outcome.prefill_steps,
                    (outcome.prompt_tokens - outcome.cached_tokens).div_ceil(PREFILL_ROWS)
                );
                ideal += firsts
                    .iter()
                    .chain([&*previous])
                    .map(|other| common_prefix(other, &prompt.tokens))
                    .max()
                    .unwrap();
                turns += 1;
                tokens += outcome.prompt_tokens;
                cached += outcome.cached_tokens;
                if round == 0 {
                    firsts.push(prompt.tokens.clone());
                }
                *previous = prompt.tokens;
            }
        }
    }
    let [cached, ideal] = [cached, ideal].map(|count| 100.0 * count as f64 / tokens as f64);
    println!(
        "{turns} turns, {together} conversations at a time: {cached:.3}% of {tokens} tokens cached, and {ideal:.3}% is ideal"
    );
    Reuse { turns, cached, ideal }
}

/// One small DeltaNet layer with random weights, behind tiny-hybrid's tokenizer and template. It takes a
/// whole dataset in seconds, for checks that do not depend on what a model says.
fn least_model() -> TempPath {
    let model = fixtures::copy_of("tiny-hybrid");
    let sizes = json!({
        "num_hidden_layers": 1, "mtp_num_hidden_layers": 0, "vocab_size": 2048, "max_position_embeddings": 65536,
        "hidden_size": 16, "intermediate_size": 16,
        "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    });
    fs::write(model.path().join("config.json"), api::with(odd_hybrid(), sizes).to_string()).unwrap();
    compile_with(model.path(), "--random-weights 1").0
}

pub fn the_cache_is_near_the_ideal_over_all_turns(folder: &Path) {
    let served = Served::load(&least_model(), &format!("{FLAGS} --draft off"));

    let reuse = replay(served, &Conversation::all(folder), 1, ALL);
    assert_eq!(reuse.turns, 1007);
    assert!(reuse.cached >= 96.0);
    assert!(reuse.cached >= reuse.ideal - 0.2);
}

pub fn the_cache_is_near_the_ideal_when_interleaved(folder: &Path) {
    let mut conversations = Conversation::all(folder);
    conversations.truncate(at_most(4));
    let reuse = replay(serve(""), &conversations, 2, at_most(6));
    assert!(reuse.cached >= reuse.ideal - 0.2);
}

struct Drafting {
    tokens_a_step: f64,
    whole_heads_a_round: f64,
    replies: Vec<Drawn>,
}

fn held_out(folder: &Path) -> Vec<&'static Conversation> {
    let mut conversations = Conversation::all(folder);
    conversations.retain(|conversation| HELD_OUT.contains(&conversation.id.as_str()));
    conversations
}

/// It takes every third turn, as the fixture's own figures do.
fn drafting(conversations: &[&Conversation], flags: &str) -> Drafting {
    let mut served = serve(flags);
    let mut replies = vec![];
    let mut time = Duration::ZERO;
    let mut tokens = 0;
    let mut steps = 0;
    let mut rows = 0;
    for conversation in conversations {
        for turn in conversation.turns().step_by(3).take(at_most(2)) {
            let (drawn, outcome) = served.ask(&greedy(conversation.prompt(&served, turn), 256));
            tokens += drawn.len() - 1;
            steps += outcome.decode_steps;
            rows += outcome.drafted_tokens;
            time += outcome.decode;
            replies.push(drawn);
        }
    }
    let [rate, drafted] = [tokens, rows].map(|count| count as f64 / steps as f64);
    let speed = tokens as f64 / time.as_secs_f64();
    let turns = replies.len();
    let counts = served.engine.draft_counts();
    let heads = counts.whole_heads as f64 / counts.rounds.max(1) as f64;
    println!(
        "{flags}, {turns} turns: {rate:.2} tokens a step of {drafted:.1} drafted, {heads:.2} whole heads a round, \
         {speed:.0} a second"
    );
    Drafting { tokens_a_step: rate, whole_heads_a_round: heads, replies }
}

pub fn the_mlperf_tree_beats_a_chain(folder: &Path) {
    let conversations = held_out(folder);
    let [chain, tree] =
        ["--draft-steps 3 --draft-top-k 1", MLPERF_TREE].map(|flags| drafting(&conversations, flags));
    assert!(tree.tokens_a_step >= 3.0 && tree.tokens_a_step > chain.tokens_a_step);
    assert!(tree.replies == chain.replies);
    for flags in ["--draft-nodes 16", "--draft mtp", "--draft auto", "--draft off"] {
        let replies = drafting(&conversations[..at_most(1).min(conversations.len())], flags).replies;
        assert!(!replies.is_empty() && chain.replies.starts_with(&replies), "{flags}");
    }
}

/// With `--draft-nodes`, confidence alone sizes the trees, so nothing here depends on the machine's speed.
pub fn the_deferred_head_drafts_as_well_as_the_full_one(folder: &Path) {
    let conversations = held_out(folder);
    for nodes in [16, 64].into_iter().take(at_most(1)) {
        let [deferred, full] = ["deferred", "full"].map(|head| {
            drafting(&conversations, &format!("--draft mtp --draft-nodes {nodes} --draft-head {head}"))
        });
        assert!(deferred.replies == full.replies);
        assert!(deferred.tokens_a_step >= 0.98 * full.tokens_a_step);
        assert!(deferred.whole_heads_a_round <= 1.5 && full.whole_heads_a_round > 3.0);
    }
}

/// No model runs: the recorded call stands in for its reply.
pub fn lookup_guesses_the_recorded_calls(folder: &Path) {
    const LIMITS: Limits = Limits { nodes: 16, depth: 24, branches: 8 };
    let served = serve("--draft off");
    let mut chooser = Chooser::new(true);
    let mut tree = Tree::default();
    let template = &served.model.prompter().unwrap().template;
    let tokenizer = &served.model.tokenizer;
    let mut tokens = 0;
    let mut steps = 0;
    for conversation in &Conversation::all(folder) {
        for turn in conversation.turns() {
            let text = template.render(&conversation.chat(turn + 1)).unwrap();
            let text = &text[..text.rfind("<|im_end|>").unwrap() + "<|im_end|>".len()];
            let call = tokenizer
                .encode(&text[text.rfind("</think>\n\n").unwrap() + "</think>\n\n".len()..], false)
                .unwrap();
            let mut history = conversation.prompt(&served, turn).tokens;
            let mut cursor = chooser.add_prompt(&history);
            let start = history.len();
            let mut gained = &call[..1];
            loop {
                history.extend(gained);
                chooser.add_reply(&mut cursor, gained);
                let rest @ [_, ..] = &call[history.len() - start..] else { break };
                tree.reset(&history, &[], LIMITS);
                chooser.choose(std::slice::from_mut(&mut tree), 0.0, 0.0);
                let follow = |node: &mut usize, &token: &u32| {
                    let is_next = |&child: &usize| {
                        (tree.nodes[child].parent, tree.nodes[child].token) == (Some(*node), token)
                    };
                    tree.chosen.iter().copied().find(is_next).map(|child| *node = child)
                };
                gained = &rest[..rest.len().min(1 + rest.iter().scan(ROOT, follow).count())];
                chooser.learn(&tree, gained);
                tokens += gained.len();
                steps += 1;
            }
        }
    }
    println!("lookup: {:.2} tokens a step over {tokens} tokens", tokens as f64 / f64::from(steps));
    assert!(tokens as f64 / f64::from(steps) >= 4.5);
}

/// Each request is sent as it is, and again with a call required. If the model finishes that call, it must be
/// valid. Returns how many calls were finished.
fn send_twice(server: &Server, request: &Value, max_tokens: usize) -> usize {
    let request = api::with(request.clone(), json!({ "temperature": 0, "max_tokens": max_tokens }));
    server.post(api::CHAT, &request);
    let Some(tools @ [_, ..]) = request["tools"].as_array().map(Vec::as_slice) else { return 0 };
    let demanding = api::with(request.clone(), json!({ "tool_choice": "required" }));
    let reply = api::said(&server.post(api::CHAT, &demanding));
    let calls = reply["calls"].as_array().unwrap();
    for call in calls {
        let tool = &tools.iter().find(|tool| tool["function"]["name"] == call["name"]).unwrap()["function"];
        let arguments: Value = call["arguments"].as_str().unwrap().parse().unwrap();
        let mut required = tool["parameters"]["required"].as_array().into_iter().flatten();
        assert!(required.all(|key| arguments.get(key.as_str().unwrap()).is_some()), "{call} for {tool}");
    }
    calls.len()
}

/// Every request goes through the template and the grammar. Only a trained model finishes its calls, and it
/// is far slower, so it gets every fifth request unless the full replay was asked for.
pub fn every_bfcl_request_is_served(folder: &Path) {
    let text = fs::read_to_string(folder.join("bfcl_calib.jsonl")).unwrap();
    let requests: Vec<Value> = text.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(requests.len(), 364);
    let flags = ["--reasoning", "off", "--threads", "1"];
    let untrained = Server::start(&least_model(), &flags);
    for request in &requests {
        send_twice(&untrained, request, 16);
    }

    let trained = api::serve(DEFAULT, &flags);
    let stride = if is_full_replay() { 1 } else { 5 };
    let calls: usize = requests.iter().step_by(stride).map(|request| send_twice(&trained, request, 64)).sum();
    println!("{calls} required calls finished");
    assert!(calls > 50 / stride);
}
