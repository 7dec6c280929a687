//! The commands that need only an artifact. Both `eitri` and `eitri-runner` have them.

pub mod allocator;
mod bench;
mod bus_error;
mod chat_commands;
mod inspect;
mod keyboard;
mod logging;
mod model_flags;
mod run;
mod serve;
mod verify;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Subcommand};
use clap_complete::Shell;
use eitri_device::{Device, LocalGpu};
pub use model_flags::{ModelFlags, parse_size};

#[derive(Subcommand)]
pub enum Command {
    /// Answer a prompt, or chat
    #[command(after_help = "Examples:
  $0 run model.eitri -p \"Why is the sky blue?\"
  $0 run model.eitri --temperature 0.7")]
    Run(run::Run),
    /// Serve OpenAI's and Anthropic's APIs
    #[command(after_help = "Examples:
  $0 serve model.eitri
  $0 serve model.eitri --host 0.0.0.0 --api-key KEY --cache-memory 4G
  $0 serve model.eitri --parallel 8 --cache-dir ~/.cache/eitri-kv")]
    Serve(serve::Serve),
    /// Show what an artifact holds
    #[command(after_help = "Examples:
  $0 inspect model.eitri --context 4096
  $0 inspect model.eitri --html > model.html")]
    Inspect(inspect::Inspect),
    /// Check each kernel on this device against the interpreter
    #[command(after_help = "Example:
  $0 verify model.eitri")]
    Verify(verify::Verify),
    /// Measure prefill and decoding, or replay recorded conversations
    #[command(after_help = "Examples:
  $0 bench model.eitri --profile
  $0 bench --url http://127.0.0.1:8080 --replay turns.jsonl --plot turns.svg")]
    Bench(bench::Bench),
    /// Print the script that lets a shell complete this command
    #[command(after_help = "Examples:
  source <($0 completions bash)
  $0 completions fish > ~/.config/fish/completions/$0.fish")]
    Completions { shell: Shell },
}

impl Command {
    /// `Cli` is the whole command line, and `locate` turns the `ARTIFACT` argument into an artifact's path.
    pub fn run<Cli: CommandFactory>(self, locate: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<()> {
        match self {
            Self::Run(command) => command.run(&locate(&command.artifact)?),
            Self::Serve(command) => command.run(&locate(&command.artifact)?),
            Self::Inspect(command) => command.run(&locate(&command.artifact)?),
            Self::Verify(command) => command.run(&locate(&command.artifact)?),
            Self::Bench(command) => {
                command.run(command.artifact.as_deref().map(locate).transpose()?.as_deref())
            }
            Self::Completions { shell } => {
                // The generator panics if it cannot write, so it writes to memory.
                let mut command = Cli::command();
                let mut script = vec![];
                let name = command.get_name().to_string();
                clap_complete::generate(shell, &mut command, &name, &mut script);
                // For bash it spells a hyphenated name in two ways, and then completes no subcommand's flags.
                let [mistaken, meant] = ["__subcmd__", "__"].map(|hyphen| name.replace('-', hyphen));
                Ok(io::stdout()
                    .write_all(String::from_utf8(script)?.replace(&mistaken, &meant).as_bytes())?)
            }
        }
    }
}

/// Starts the log and reads the arguments, or exits with help. In a command's examples, `$0` stands for the program.
pub fn parse<Cli: CommandFactory + FromArgMatches>() -> Cli {
    logging::start();
    bus_error::explain();
    let command = Cli::command();
    let name = command.get_name().to_string();
    let command = command.mut_subcommands(|subcommand| {
        let examples = subcommand.get_after_help().map(|text| text.to_string().replace("$0", &name));
        subcommand.after_help(examples.unwrap_or_default())
    });
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// Says if this machine has a faster target than that of the artifact that the user named. Where a `MODEL` was
/// named, `path` is another, and its target has just been chosen.
fn suggest_target(device: &Device, named: &Path, path: &Path) {
    if named == path
        && let Ok(gpu) = LocalGpu::find()
        && let Some(faster) = gpu.faster_target(&device.artifact.manifest)
    {
        log::info!(
            "note: this artifact is for the target {}, and {gpu} has a faster one; compile with --target {}",
            device.artifact.manifest.device.target,
            faster.target
        );
    }
}

fn api_key(flag: Option<&String>) -> Option<String> {
    flag.cloned().or_else(|| std::env::var("EITRI_API_KEY").ok())
}

/// Prints a command's error, if any. It is no error if the reader of a pipe stopped reading, as `head` does.
pub fn report(result: Result<()>) -> ExitCode {
    let is_broken_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    let code = match result {
        Err(error) if !error.downcast_ref().is_some_and(is_broken_pipe) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    };
    logging::finish();
    code
}
