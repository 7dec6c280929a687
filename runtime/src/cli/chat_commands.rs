//! The lines of a chat that speak to the program, and not to the model.

pub const HELP: &str = "\
/clear  forget the conversation, but for any --system message
/exit   end the chat, as Ctrl-D does
/help   show this list";

pub enum ChatCommand {
    Clear,
    Exit,
    Help,
}

impl ChatCommand {
    /// It knows Ollama's words too. Any other line is a message, since that may well be a path.
    pub fn of(line: &str) -> Option<Self> {
        match line.trim() {
            "/clear" => Some(Self::Clear),
            "/exit" | "/quit" | "/bye" => Some(Self::Exit),
            "/help" | "/?" => Some(Self::Help),
            _ => None,
        }
    }
}
