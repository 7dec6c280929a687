//! Resolves names through nested scopes, and gives each register that is used a slot.

use std::collections::{HashMap, HashSet};

use super::Decoded;
use crate::ptx::{Operand, Registers, Scope, Space, Statement};
use crate::state::Register;

/// What a register holds when a warp starts.
#[derive(Clone, Copy)]
pub enum Preset {
    Unwritten { bits: u32 },
    Constant(u64),
    Special(Special),
}

#[derive(Clone, Copy)]
pub enum Special {
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    OfLane(fn(u32) -> u32),
    Warp,
    Sm,
    SmCount,
    DynamicSharedBytes,
}

impl Special {
    fn named(name: &str) -> Option<Self> {
        let (base, axis) = name
            .split_once('.')
            .map_or((name, None), |(base, axis)| (base, ["x", "y", "z"].iter().position(|&a| a == axis)));
        Some(match (base, axis) {
            ("%tid", Some(axis)) => Self::Thread(axis),
            ("%ntid", Some(axis)) => Self::BlockSize(axis),
            ("%ctaid", Some(axis)) => Self::Block(axis),
            ("%nctaid", Some(axis)) => Self::GridSize(axis),
            _ => match name {
                "%laneid" => Self::OfLane(|lane| lane),
                "%lanemask_eq" => Self::OfLane(|lane| 1 << lane),
                "%lanemask_lt" => Self::OfLane(|lane| (1 << lane) - 1),
                "%lanemask_le" => Self::OfLane(|lane| u32::MAX >> (31 - lane)),
                "%lanemask_gt" => Self::OfLane(|lane| u32::MAX << lane << 1),
                "%lanemask_ge" => Self::OfLane(|lane| u32::MAX << lane),
                "WARP_SZ" => Self::OfLane(|_| 32),
                "%warpid" => Self::Warp,
                "%smid" => Self::Sm,
                "%nsmid" => Self::SmCount,
                "%dynamic_smem_size" => Self::DynamicSharedBytes,
                _ => return None,
            },
        })
    }
}

pub enum Meaning {
    Register(Register),
    Special(Register),
    Variable(Space, u64),
}

/// A scope of `None` is the module's.
type Scoped = (Option<usize>, String);

pub struct Names<'s> {
    scopes: &'s [Scope<'s>],
    variables: HashMap<Scoped, (Space, u64)>,
    registers: HashMap<Scoped, Register>,
    constants: HashMap<u64, Register>,
    presets: Vec<Preset>,
}

impl<'s> Names<'s> {
    pub fn new(scopes: &'s [Scope<'s>]) -> Self {
        Self {
            scopes,
            variables: HashMap::new(),
            registers: HashMap::new(),
            constants: HashMap::new(),
            presets: vec![],
        }
    }

    pub fn define(&mut self, scope: Option<usize>, name: &str, space: Space, address: u64) {
        self.variables.insert((scope, name.into()), (space, address));
    }

    pub fn presets(&self) -> &[Preset] {
        &self.presets
    }

    /// Moves every slot that has been given out.
    pub fn renumber(&mut self, numbers: &[u32]) {
        for register in self.registers.values_mut().chain(self.constants.values_mut()) {
            register.slot = numbers[register.slot as usize];
        }
    }

    fn outwards(&self, scope: usize) -> impl Iterator<Item = usize> + use<'s> {
        let scopes = self.scopes;
        std::iter::successors(Some(scope), move |&scope| scopes[scope].parent)
    }

    pub(super) fn resolve(&mut self, scope: usize, name: &str) -> Decoded<Meaning> {
        for scope in self.outwards(scope).map(Some).chain([None]) {
            let key = (scope, name.to_string());
            if let Some(&(space, address)) = self.variables.get(&key) {
                return Ok(Meaning::Variable(space, address));
            }
            let declared = scope.and_then(|scope| {
                self.scopes[scope].registers.iter().find(|registers| declares(registers, name))
            });
            if let Some(&Registers { bits, .. }) = declared {
                return Ok(Meaning::Register(self.slot(key, bits, Preset::Unwritten { bits })));
            }
        }
        let special = Special::named(name).ok_or_else(|| {
            format!("`{name}` is not declared, or is a special register that is not simulated")
        })?;
        Ok(Meaning::Special(self.slot((None, name.into()), 32, Preset::Special(special))))
    }

    /// Where results that the program discards go.
    pub(super) fn sink(&mut self) -> Register {
        self.slot((None, "_".into()), 64, Preset::Constant(0))
    }

    fn slot(&mut self, key: Scoped, bits: u32, preset: Preset) -> Register {
        *self.registers.entry(key).or_insert_with(|| allocate(&mut self.presets, bits, preset))
    }

    pub(super) fn constant(&mut self, value: u64) -> Register {
        *self
            .constants
            .entry(value)
            .or_insert_with(|| allocate(&mut self.presets, 64, Preset::Constant(value)))
    }

    pub(super) fn label(&self, scope: usize, name: &str) -> Decoded<usize> {
        let found = self
            .outwards(scope)
            .flat_map(|scope| &self.scopes[scope].labels)
            .find(|(label, _)| *label == name);
        found.map(|&(_, index)| index).ok_or_else(|| format!("there is no label `{name}`"))
    }

    pub(super) fn branch_table(&self, scope: usize, name: &str) -> Decoded<Vec<usize>> {
        let found = self
            .outwards(scope)
            .flat_map(|scope| &self.scopes[scope].branch_tables)
            .find(|(table, _)| *table == name);
        found
            .ok_or_else(|| format!("there is no branch table `{name}`"))?
            .1
            .iter()
            .map(|label| self.label(scope, label))
            .collect()
    }
}

fn allocate(presets: &mut Vec<Preset>, bits: u32, preset: Preset) -> Register {
    presets.push(preset);
    Register { slot: presets.len() as u32 - 1, bits }
}

fn declares(registers: &Registers, name: &str) -> bool {
    match registers.count {
        None => registers.name == name,
        Some(count) => name
            .strip_prefix(registers.name)
            .and_then(|index| index.parse::<usize>().ok())
            .is_some_and(|index| index < count),
    }
}

pub fn mentioned_names<'t>(statements: &[Statement<'t>]) -> HashSet<&'t str> {
    let mut names = HashSet::new();
    let mut pending: Vec<&Operand> = statements.iter().flat_map(|statement| &statement.operands).collect();
    while let Some(operand) = pending.pop() {
        match operand {
            Operand::Name(name, _) => _ = names.insert(*name),
            Operand::Vector(items) | Operand::Brackets(items) => pending.extend(items),
            _ => {}
        }
    }
    names
}
