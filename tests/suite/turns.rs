//! A typed turn and its events, with no protocol around them.

use eitri_api::{
    Answered, Batch, Client, Ending, Event, FinishReason, Input, Job, ToolChoice, ToolConfig, Turn,
};
use eitri_chat::parser::Answer;
use eitri_chat::tools::Tool;
use eitri_chat::{ChatEnd, Message, Role};
use eitri_engine::Sampling;
use eitri_ir::artifact::SamplingDefaults;
use eitri_tests::api::bash;
use eitri_tests::engines::Served;
use eitri_tests::fixtures::{self, Case, SIXTEEN};

struct Events(Vec<Event>);

impl Client for Events {
    fn tell(&mut self, event: Event) {
        self.0.push(event);
    }

    fn has_left(&self) -> bool {
        false
    }
}

struct Told {
    prompt: Vec<u32>,
    cached_tokens: usize,
    answer: Answer,
    reason: FinishReason,
}

fn serve() -> Served {
    Served::load(&fixtures::tiny_hybrid(fixtures::options(SIXTEEN)), "--reasoning off")
}

fn greedy(input: Input) -> Turn {
    let sampling = Sampling::recommended(SamplingDefaults::default(), 0.0);
    Turn { max_tokens: Some(300), ..Turn::new(input, sampling) }
}

fn question() -> Input {
    Input::Messages {
        messages: vec![Message::new(Role::User, "List the tests.")],
        variables: Default::default(),
        end: ChatEnd::NewTurn,
    }
}

fn run(served: &mut Served, turn: Turn) -> Told {
    let job = Job::prepare(turn, &served.model).unwrap();
    let mut batch = Batch::new(&mut served.engine);
    batch.submit(&job, |_| Events(vec![]));
    let Answered { client: events, result } =
        std::iter::repeat_with(|| batch.tick().1).flatten().next().unwrap();
    let Ending { reason, pieces: last, outcome } = result.unwrap();

    let mut events = events.0.into_iter();
    let Some(Event::Started { prompt, cached_tokens }) = events.next() else { panic!("no start came first") };
    assert_eq!((cached_tokens, events.len()), (outcome.cached_tokens, outcome.reply_tokens));
    let pieces = events.flat_map(|event| match event {
        Event::Token(_, pieces) => pieces,
        _ => panic!("only tokens follow the start"),
    });
    Told { prompt, cached_tokens, answer: pieces.chain(last).collect(), reason }
}

#[test]
fn a_turn_starts_with_its_prompt_and_its_cached_tokens() {
    let mut served = serve();
    let case = Case::named("short");
    let first = run(&mut served, greedy(Input::Text(case.text)));
    let again = run(&mut served, greedy(Input::Tokens(case.ids.clone())));
    assert_eq!((&first.prompt, &again.prompt), (&case.ids, &case.ids));
    assert_eq!([first.cached_tokens, again.cached_tokens], [0, case.ids.len() - 1]);
    assert!(first.answer.content.starts_with(&case.greedy.first.text[..40]) && again.answer == first.answer);
}

#[test]
fn a_finish_names_its_cause() {
    let mut served = serve();
    assert_eq!(run(&mut served, greedy(question())).reason, FinishReason::EndOfTurn);
    assert_eq!(
        run(&mut served, Turn { max_tokens: Some(3), ..greedy(question()) }).reason,
        FinishReason::Length
    );

    // The string that starts first ends the reply, wherever it stands in the list.
    let stop_strings = ["never", "bash", "=bash"].map(String::from).into();
    let stopped = run(&mut served, Turn { stop_strings, ..greedy(question()) });
    assert_eq!(stopped.reason, FinishReason::StopString("=bash".into()));
    assert_eq!(stopped.answer.content, "<tool_call>\n<function");

    let offered = vec![Tool::new(&bash()["function"]).unwrap()];
    let tools =
        ToolConfig { offered, choice: ToolChoice::Required, is_single: true, ..ToolConfig::default() };
    let called = run(&mut served, Turn { tools, ..greedy(question()) });
    assert_eq!((called.reason, called.answer.calls.len()), (FinishReason::ToolCalls, 1));
}
