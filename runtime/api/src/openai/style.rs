//! The parts of a request that shape the reply's JSON, and mean nothing to the engine.

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Completion,
    Chat,
}

#[derive(Clone, Copy)]
pub struct Style {
    pub route: Route,
    pub is_streamed: bool,
    pub includes_usage: bool,
    pub has_token_ids: bool,
    pub has_logprobs: bool,
}
