//! Loads a module: lays out its variables, and decodes each kernel's instructions.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::arch::{Arch, DEFAULT_SHARED_BYTES, PTX_VERSION, RESERVED_SHARED_BYTES, Target};
use crate::fault::{Fault, FaultKind};
use crate::isa::{self, Instruction, Names, Preset, Role};
use crate::memory::Global;
use crate::ptx::{self, Entry, Space, SyntaxError, Variable};

const MAX_PARAM_BYTES: usize = 32_764;
const MAX_LOCAL_BYTES: usize = 512 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("{0}")]
    Syntax(#[from] SyntaxError),
    #[error("in kernel `{kernel}` at {error}")]
    Kernel { kernel: String, error: SyntaxError },
    #[error("the module has PTX {0}.{1}, and the simulated driver reads up to {major}.{minor}", major = PTX_VERSION.0, minor = PTX_VERSION.1)]
    TooNew(u32, u32),
    #[error("the module is for `{target}`, which {arch} cannot run")]
    WrongTarget { target: String, arch: Arch },
    #[error("the variable `{0}` has no size, or does not fit the device's memory")]
    Variable(String),
}

pub struct Module {
    pub kernels: HashMap<String, Arc<Kernel>>,
    /// The address and size of each global variable.
    pub variables: HashMap<String, (u64, usize)>,
}

pub struct Kernel {
    pub name: String,
    pub(crate) params: Vec<Range<usize>>,
    pub(crate) instructions: Vec<Instruction>,
    /// What each register holds at the start.
    pub(crate) registers: Vec<Preset>,
    /// The launch's dynamic shared memory begins after this many bytes.
    pub(crate) static_shared_bytes: usize,
    pub(crate) local_bytes: usize,
    pub(crate) required_block: Option<[u32; 3]>,
    pub(crate) max_threads: Option<usize>,
    pub(crate) max_registers: Option<usize>,
    line: u32,
    text: Arc<str>,
}

impl Module {
    pub fn load(text: &str, arch: Arch, global: &mut Global) -> Result<Self, LoadError> {
        let source = ptx::parse(text)?;
        if source.version > PTX_VERSION {
            return Err(LoadError::TooNew(source.version.0, source.version.1));
        }
        let target = source.target.parse().ok().filter(|&target| arch.runs(target));
        let target = target.ok_or_else(|| LoadError::WrongTarget { target: source.target.into(), arch })?;

        let mut variables = HashMap::new();
        for variable in source.variables.iter().filter(|variable| variable.space == Space::Global) {
            let mut bytes = variable.initial.clone();
            bytes.resize(variable.bytes.unwrap_or(bytes.len()), 0);
            let address = global.upload(&bytes).ok_or_else(|| LoadError::Variable(variable.name.into()))?;
            variables.insert(variable.name.to_string(), (address, bytes.len()));
        }
        let text: Arc<str> = text.into();
        let load = |entry: &Entry| match Kernel::of(entry, &source.variables, &variables, target, &text) {
            Ok(kernel) => Ok((entry.name.to_string(), Arc::new(kernel))),
            Err(error) => Err(LoadError::Kernel { kernel: entry.name.into(), error }),
        };
        Ok(Self { kernels: source.entries.iter().map(load).collect::<Result<_, _>>()?, variables })
    }
}

/// Gives variables of one state space consecutive, aligned addresses.
struct Layout(usize);

impl Layout {
    fn place(&mut self, variable: &Variable) -> Range<usize> {
        let start = self.0.next_multiple_of(variable.alignment);
        self.0 = start + variable.bytes.unwrap_or(0);
        start..self.0
    }
}

impl Kernel {
    fn of(
        entry: &Entry,
        outer: &[Variable],
        globals: &HashMap<String, (u64, usize)>,
        target: Target,
        text: &Arc<str>,
    ) -> Result<Self, SyntaxError> {
        let refuse = |cause: String| Err(SyntaxError { line: entry.line, cause });
        let mut names = Names::new(&entry.scopes);
        for (name, &(address, _)) in globals.iter() {
            names.define(None, name, Space::Global, address);
        }
        let mut shared = Layout(RESERVED_SHARED_BYTES);
        let mut local = Layout(0);
        let mut params = Layout(0);
        let param_ranges: Vec<Range<usize>> = entry.params.iter().map(|param| params.place(param)).collect();
        for (param, range) in entry.params.iter().zip(&param_ranges) {
            names.define(None, param.name, Space::Param, range.start as u64);
        }

        // A module's shared variables take room only in the kernels that name them.
        let mentioned = isa::mentioned_names(&entry.statements);
        let outer = outer
            .iter()
            .filter(|variable| variable.space == Space::Shared && mentioned.contains(variable.name));
        let inner = entry
            .scopes
            .iter()
            .enumerate()
            .flat_map(|(index, scope)| scope.variables.iter().map(move |v| (Some(index), v)));
        let mut variables: Vec<(Option<usize>, &Variable)> =
            outer.map(|variable| (None, variable)).chain(inner).collect();
        // Arrays without a size come last, and all start at the same, most aligned, address.
        variables.sort_by_key(|(_, variable)| {
            variable.bytes.is_none().then_some(std::cmp::Reverse(variable.alignment))
        });
        for (scope, variable) in variables {
            let layout = if variable.space == Space::Shared { &mut shared } else { &mut local };
            names.define(scope, variable.name, variable.space, layout.place(variable).start as u64);
        }
        let static_shared_bytes = shared.0 - RESERVED_SHARED_BYTES;
        for (space, bytes, limit) in [
            ("static shared", static_shared_bytes, DEFAULT_SHARED_BYTES),
            ("parameter", params.0, MAX_PARAM_BYTES),
            ("local", local.0, MAX_LOCAL_BYTES),
        ] {
            if bytes > limit {
                return refuse(format!("it has {bytes} bytes of {space} memory, and may have {limit}"));
            }
        }

        let mut required_block = None;
        let mut max_threads = None;
        let mut max_registers = None;
        for (name, numbers) in &entry.directives {
            let shape = [0, 1, 2].map(|axis| numbers.get(axis).copied().unwrap_or(1));
            match *name {
                ".reqntid" => required_block = Some(shape),
                ".maxntid" => {
                    max_threads =
                        Some(shape.iter().fold(1usize, |all, &side| all.saturating_mul(side as usize)))
                }
                ".maxnreg" => max_registers = Some(shape[0] as usize),
                ".minnctapersm" => {}
                other => return refuse(format!("`{other}` is not simulated")),
            }
        }

        let (instructions, registers) = decode(entry, &mut names, target)?;
        Ok(Self {
            name: entry.name.into(),
            params: param_ranges,
            instructions,
            registers,
            static_shared_bytes,
            local_bytes: local.0,
            required_block,
            max_threads,
            max_registers,
            line: entry.line,
            text: text.clone(),
        })
    }

    pub(crate) fn param_bytes(&self) -> usize {
        self.params.last().map_or(0, |param| param.end)
    }

    /// Lays out one value for each parameter.
    pub fn pack_params(&self, values: &[impl AsRef<[u8]>]) -> Result<Vec<u8>, String> {
        let given: Vec<usize> = values.iter().map(|value| value.as_ref().len()).collect();
        let wanted: Vec<usize> = self.params.iter().map(Range::len).collect();
        if given != wanted {
            return Err(format!(
                "kernel `{}` takes parameters of {wanted:?} bytes, not {given:?}",
                self.name
            ));
        }
        let mut packed = vec![0; self.param_bytes()];
        for (range, value) in self.params.iter().zip(values) {
            packed[range.clone()].copy_from_slice(value.as_ref());
        }
        Ok(packed)
    }

    /// Without a line, the fault is the kernel's as a whole.
    pub(crate) fn fault(
        &self,
        kind: FaultKind,
        line: Option<u32>,
        place: Option<[[u32; 3]; 2]>,
        detail: String,
    ) -> Fault {
        let line = line.unwrap_or(self.line);
        let words = self.text.lines().nth(line as usize - 1).unwrap_or("").split_whitespace();
        let source_line = words.collect::<Vec<_>>().join(" ").chars().take(160).collect();
        Fault { kind, kernel: self.name.clone(), line, source_line, place, detail }
    }
}

/// Instructions hold their slots, so they are decoded once to learn the registers' lives, and again.
fn decode(
    entry: &Entry,
    names: &mut Names,
    target: Target,
) -> Result<(Vec<Instruction>, Vec<Preset>), SyntaxError> {
    let decode_all = |names: &mut Names| -> Result<Vec<Instruction>, SyntaxError> {
        let decode = |statement| {
            isa::decode(statement, names, target).map_err(|cause| SyntaxError { line: statement.line, cause })
        };
        entry.statements.iter().map(decode).collect()
    };
    let mut drafts = decode_all(names)?;
    mark_polls(&mut drafts);
    let labels: Vec<usize> =
        entry.scopes.iter().flat_map(|scope| &scope.labels).map(|&(_, index)| index).collect();
    let (numbers, presets) = isa::share_slots(&drafts, names.presets(), &labels);
    names.renumber(&numbers);
    let instructions = decode_all(names)?
        .into_iter()
        .zip(drafts)
        .map(|(new, draft)| Instruction { role: draft.role, ..new });
    Ok((instructions.collect(), presets))
}

/// Finds strong reads that a loop repeats unchanged until their result lets it end. Knowing them
/// ahead shows a wait for another block even in a run where that block happened to go first.
fn mark_polls(instructions: &mut [Instruction]) {
    for end in 0..instructions.len() {
        let Role::Branch(start) = instructions[end].role else { continue };
        let body = start..end + 1;
        for candidate in body.clone() {
            if instructions[candidate].role == Role::StrongRead
                && decides_loop(instructions, candidate, &body)
            {
                instructions[candidate].role = Role::Poll;
            }
        }
    }
}

fn decides_loop(instructions: &[Instruction], read: usize, body: &Range<usize>) -> bool {
    let read = &instructions[read];
    let inside = &instructions[body.clone()];
    let carries_over = |register: &u32| {
        inside.iter().any(|other| other.writes.contains(register) && !other.reads.is_empty())
    };
    if read.reads.iter().any(carries_over) {
        return false;
    }
    let mut tainted: HashSet<u32> = read.writes.iter().copied().collect();
    // One thread often polls, and tells the rest of its block through shared memory.
    let mut is_stored = false;
    for instruction in inside.iter().chain(inside) {
        let is_tainted = instruction.reads.iter().any(|register| tainted.contains(register));
        is_stored |= is_tainted && instruction.role == Role::SharedStore;
        if is_tainted || (is_stored && instruction.role == Role::SharedLoad) {
            tainted.extend(&instruction.writes);
        }
    }
    let ends_or_repeats =
        |role: Role| matches!(role, Role::Branch(to) if to == body.start || !body.contains(&to));
    inside.iter().any(|other| {
        ends_or_repeats(other.role) && other.guard.is_some_and(|guard| tainted.contains(&guard.register.slot))
    })
}
