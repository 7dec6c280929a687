//! The two commands, run as a user would run them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::Value;

/// Cargo builds a package's binaries only for its own tests, so this asks for them.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut build = Command::new(env!("CARGO"));
    // Naming the tests keeps features as `cargo test` had them, so nothing is built twice.
    build.args(["build", "--quiet", "--workspace", "--bins", "--tests", "--examples"]);
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST"))
    {
        build.env_remove(name);
    }
    assert!(build.current_dir(env!("CARGO_MANIFEST_DIR")).status().unwrap().success());
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
});

/// Only the tests of self-calibration can afford it.
pub const NO_SELF_CALIBRATION: [(&str, &str); 1] = [("EITRI_SELF_CALIBRATION", "off")];

pub fn eitri() -> Command {
    let mut command = without_gpus("eitri");
    command.envs(NO_SELF_CALIBRATION);
    command
}

/// The same with the defaults that a user gets.
pub fn calibrating_eitri() -> Command {
    let mut command = without_gpus("eitri");
    command.env_remove(NO_SELF_CALIBRATION[0].0);
    command
}

pub fn runner() -> Command {
    without_gpus("eitri-runner")
}

/// A real GPU would change what a command chooses and says.
fn without_gpus(program: &str) -> Command {
    let mut command = Command::new(FOLDER.join(program));
    command.env("CUDA_VISIBLE_DEVICES", "-1");
    command
}

/// `command` under a limit, given as `ulimit` takes it.
pub fn limited(limit: &str, command: &Command) -> Command {
    let mut outer = Command::new("sh");
    outer.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]);
    outer.arg(command.get_program()).args(command.get_args());
    outer.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    outer
}

pub fn example(name: &str) -> Command {
    Command::new(FOLDER.join("examples").join(name))
}

/// `command` with the simulator as its CUDA driver, which is as strict about copies as any driver may be.
pub fn simulated(arch: &str, flags: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(FOLDER.join("gpu-sim"));
    outer
        .envs(NO_SELF_CALIBRATION)
        .args(["exec", "--late-copies", "--arch", arch])
        .args(flags)
        .arg("--")
        .arg(command.get_program())
        .args(command.get_args());
    outer
}

/// `ptxas`, `nvdisasm` or `nginx`, where the variable of that name says or `scripts/setup` put it.
pub fn installed(name: &str) -> PathBuf {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../.venv/bin").join(name);
    let path = std::env::var_os(name.to_uppercase()).map_or(installed, PathBuf::from);
    assert!(path.exists(), "{} is missing; run scripts/test, or set {}", path.display(), name.to_uppercase());
    path
}

/// One of `tests/clients`, with the packages that `scripts/setup` installed.
pub fn client(script: &str) -> Command {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new(tests.join("../.venv/bin/python"));
    command.arg(tests.join("clients").join(script)).env("HF_HUB_OFFLINE", "1").env("no_proxy", "127.0.0.1");
    command
}

/// Stdout and stderr of a command that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?} failed: {err}");
    (out, err)
}

/// Asserts that a command fails without a panic, and says all of `phrases`.
#[track_caller]
pub fn assert_refused(command: &mut Command, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{command:?} ended with {}: {message}",
        output.status
    );
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "expected {phrases:?} in: {message}");
}

/// `eitri-runner serve` on a free loopback port.
pub struct Server {
    pub process: Child,
    pub url: String,
    /// The lines of its log before the greeting.
    pub warnings: Vec<String>,
    pub progress: Vec<String>,
    pub notes: Vec<String>,
    /// The line that says where it serves.
    pub greeting: String,
    /// The lines of its log after that.
    pub log: std::sync::Mutex<mpsc::Receiver<String>>,
    pub agent: ureq::Agent,
}

impl Server {
    pub fn start(artifact: &Path, flags: &[&str]) -> Self {
        Self::start_with(runner(), artifact, flags)
    }

    pub fn start_with(mut command: Command, artifact: &Path, flags: &[&str]) -> Self {
        command.arg("serve").arg(artifact).args(["--port", "0"]).args(flags);
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let (sender, log) = mpsc::channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut warnings = vec![];
        let mut progress = vec![];
        let mut notes = vec![];
        let greeting = loop {
            match log.recv().unwrap() {
                line if line.starts_with("warning: ") => warnings.push(line),
                line if line.starts_with("uploading ") => progress.push(line),
                line if ["note: ", "using the target "].iter().any(|start| line.starts_with(start)) => {
                    notes.push(line)
                }
                line => break line,
            }
        };
        let url = greeting[greeting.find("http://").expect(&greeting)..].into();
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Self { process, url, warnings, progress, notes, greeting, log: log.into(), agent }
    }

    /// The log's next line. Reports of progress are passed over, since they depend on the machine's speed.
    pub fn next_line(&self) -> String {
        let log = self.log.lock().unwrap();
        let mut lines = std::iter::repeat_with(|| log.recv_timeout(Duration::from_secs(60)).unwrap());
        lines.find(|line| !line.contains(" prefill: ")).unwrap()
    }

    pub fn get(&self, route: &str) -> (u16, Value) {
        let mut response = self.agent.get(format!("{}{route}", self.url)).call().unwrap();
        (response.status().into(), serde_json::from_reader(response.body_mut().as_reader()).unwrap())
    }

    /// Returns zero for a metric that has no sample yet.
    pub fn metric(&self, name: &str) -> f64 {
        let mut response = self.agent.get(format!("{}/metrics", self.url)).call().unwrap();
        let text = response.body_mut().read_to_string().unwrap();
        text.lines()
            .find_map(|line| line.strip_prefix(&format!("eitri_{name} "))?.parse().ok())
            .unwrap_or(0.0)
    }

    #[track_caller]
    pub fn await_metric(&self, name: &str, value: f64) {
        for _ in 0..6000 {
            if self.metric(name) == value {
                return;
            }
            thread::sleep(Duration::from_millis(10));
        }
        panic!("{name} is {}", self.metric(name));
    }

    /// Sends SIGTERM.
    pub fn terminate(&self) {
        succeed(Command::new("sh").args(["-c", &format!("kill -TERM {}", self.process.id())]));
    }

    pub fn post_text(&self, route: &str, body: &str) -> (u16, String) {
        let mut response = self.agent.post(format!("{}{route}", self.url)).send(body).unwrap();
        (response.status().into(), response.body_mut().read_to_string().unwrap())
    }

    /// The reply to a request that must succeed.
    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, text) = self.post_text(route, &body.to_string());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

/// Runs `eitri compile` with these flags, and returns the artifact and what the command said.
#[track_caller]
pub fn compile_with(model: &Path, flags: &str) -> (tempfile::TempPath, String) {
    compile_using(Path::new(""), model, flags)
}

/// The same, with cubins from `ptxas` unless that is empty.
pub fn compile_using(ptxas: &Path, model: &Path, flags: &str) -> (tempfile::TempPath, String) {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let (_, said) = succeed(
        eitri()
            .env("PTXAS", ptxas)
            .arg("compile")
            .arg(model)
            .args(flags.split_whitespace())
            .arg("-o")
            .arg(&path),
    );
    (path, said)
}

pub fn bundle(artifact: &Path, runner: impl AsRef<OsStr>, folder: &Path) -> Command {
    let mut command = eitri();
    command.arg("bundle").arg(artifact).arg("--runner").arg(runner).arg("-o").arg(folder);
    command
}
