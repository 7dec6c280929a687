//! The real Claude Code and Codex, with the settings of docs/agents.md, against a model that recites a script.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use eitri_tests::binaries::{Server, succeed};
use eitri_tests::reciter::{self, ANSWER};
use tempfile::TempDir;

const KEY: &str = "sesame";
const CONTEXT: &str = "65536";
const TASK: &str = "Run ./step until it says that it is done.";
/// On its fifth run, this prints the model's cue.
const STEP: &str = "#!/bin/sh\necho >> steps\necho step-$(wc -l < steps)\n";

/// A server, and a scratch home that holds the folder to work in.
struct Stage {
    server: Server,
    home: TempDir,
}

impl Stage {
    fn new(tool: &str, parameter: &str) -> Self {
        let script = reciter::calling(tool, parameter, "./step");
        let server = reciter::serve(&script, &["--context", CONTEXT, "--api-key", KEY]);
        let home = TempDir::new().unwrap();
        let step = home.path().join("work/step");
        fs::create_dir(home.path().join("work")).unwrap();
        fs::write(&step, STEP).unwrap();
        fs::set_permissions(&step, fs::Permissions::from_mode(0o755)).unwrap();
        Self { server, home }
    }

    fn agent(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("HOME", self.home.path());
        command.current_dir(self.home.path().join("work")).stdin(Stdio::null());
        command
    }

    /// Five turns call the tool, and the sixth answers.
    fn check(&self, name: &str, agent: &mut Command) {
        assert_eq!(succeed(agent).0.trim(), ANSWER.concat());
        assert_eq!(fs::read_to_string(self.home.path().join("work/steps")).unwrap().lines().count(), 5);
        for turn in 0..6 {
            let line = self.server.next_line();
            println!("{name}: {line}");
            let (prompt, rest) = line.split_once("prompt: ").unwrap().1.split_once(" tokens (").unwrap();
            let [prompt, cached] =
                [prompt, rest.split(' ').next().unwrap()].map(|count| count.parse::<f64>().unwrap());
            assert!(turn == 0 || cached >= 0.95 * prompt, "{line}");
        }
    }
}

pub fn claude_code_finishes_a_tool_loop(programs: &Path) {
    let stage = Stage::new("Bash", "command");
    let mut claude = stage.agent(&programs.join("claude"));
    claude.envs([
        ("ANTHROPIC_BASE_URL", &*stage.server.url),
        ("ANTHROPIC_API_KEY", KEY),
        ("ANTHROPIC_MODEL", "eitri"),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "eitri"),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", CONTEXT),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "8192"),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    ]);
    stage.check("Claude Code", claude.args(["-p", TASK, "--allowedTools", "Bash(./step)"]));
}

pub fn codex_finishes_a_tool_loop(programs: &Path) {
    let stage = Stage::new("exec_command", "cmd");
    let url = &stage.server.url;
    let config = format!(
        r#"model = "eitri"
model_provider = "eitri"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.eitri]
name = "Eitri"
base_url = "{url}/v1"
wire_api = "responses"
env_key = "EITRI_API_KEY"
"#
    );
    fs::create_dir(stage.home.path().join(".codex")).unwrap();
    fs::write(stage.home.path().join(".codex/config.toml"), config).unwrap();
    let mut codex = stage.agent(&programs.join("codex"));
    codex.env("EITRI_API_KEY", KEY).args([
        "exec",
        "--skip-git-repo-check",
        "--sandbox",
        "workspace-write",
        TASK,
    ]);
    stage.check("Codex", &mut codex);
}
