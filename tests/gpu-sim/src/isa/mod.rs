//! What each instruction means. A decoder checks a statement's modifiers and operands, and returns
//! the closure that carries it out. Whatever no decoder took is an error, never a no-op.

mod approximate;
mod atomic;
mod bulk;
mod control;
mod convert;
mod copy;
mod decoder;
mod integer;
mod load_store;
mod matrix;
mod mbarrier;
mod mma;
mod moves;
mod names;
mod product;
mod real;
mod slots;
mod tcgen05;
mod types;
mod warp;

use decoder::Decoder;
use multiversion::multiversion;
pub use names::{Names, Preset, Special, mentioned_names};
pub use slots::share_slots;

use crate::arch::{Target, WARP};
use crate::fault::Checked;
use crate::ptx::Statement;
use crate::state::{Context, Flow, Lanes, Register};

pub type Action = Box<dyn Fn(&mut Context) -> Checked<Flow> + Send + Sync>;
/// The error says why a statement cannot be run.
type Decoded<T = Action> = Result<T, String>;

pub struct Instruction {
    pub line: u32,
    pub guard: Option<Predicate>,
    pub meeting: Meeting,
    pub role: Role,
    /// The registers, other than constants, that it reads and writes.
    pub reads: Vec<u32>,
    pub writes: Vec<u32>,
    pub action: Action,
}

/// The lanes that must reach an instruction before any runs it.
#[derive(Clone, Copy, PartialEq)]
pub enum Meeting {
    None,
    Members(Register),
    LiveLanes,
    WholeWarp,
}

/// What the search for spin loops needs to know of an instruction.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Other,
    Branch(usize),
    SharedLoad,
    SharedStore,
    StrongRead,
    /// A strong read that its loop repeats until the value changes.
    Poll,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub register: Register,
    is_negated: bool,
}

impl Predicate {
    /// The lanes where it is true.
    #[inline]
    pub fn holds(self, registers: &[Lanes]) -> u32 {
        let values = &registers[self.register.slot as usize];
        let set = (0..WARP).fold(0, |mask, lane| mask | (values[lane] as u32 & 1) << lane);
        if self.is_negated { !set } else { set }
    }
}

pub fn decode(statement: &Statement, names: &mut Names, target: Target) -> Result<Instruction, String> {
    let mut d = Decoder::new(statement, names, target);
    let decoded = meaning(&mut d).and_then(|action| d.finish(action));
    decoded.map_err(|cause| format!("`{}`: {cause}", statement.opcode))
}

fn meaning(d: &mut Decoder) -> Decoded {
    match d.mnemonic {
        "add" | "sub" | "mul" | "mad" | "div" | "min" | "max" | "abs" | "neg" | "setp"
            if d.has_float_type() =>
        {
            real::decode(d)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" => {
            real::decode(d)
        }
        "add" | "sub" | "mul" | "mad" | "div" | "rem" | "min" | "max" | "abs" | "neg" | "dp4a" => {
            integer::arithmetic(d)
        }
        "and" | "or" | "xor" | "not" | "lop3" | "shl" | "shr" | "shf" => integer::logic(d),
        "popc" | "clz" | "brev" | "bfind" | "bfe" | "bfi" | "prmt" => integer::bit_field(d),
        "setp" => integer::compare(d),
        "mov" => moves::mov(d),
        "selp" => moves::select(d),
        "cvta" => moves::convert_address(d),
        "cvt" => convert::decode(d),
        "ld" => load_store::load(d),
        "st" => load_store::store(d),
        "prefetch" | "createpolicy" => load_store::cache_hint(d),
        "atom" | "red" => atomic::decode(d),
        "bra" | "brx" | "ret" | "exit" | "trap" => control::transfer(d),
        "bar" | "barrier" => control::barrier(d),
        "fence" | "membar" => control::fence(d),
        "nanosleep" | "setmaxnreg" | "griddepcontrol" => control::scheduling_hint(d),
        "shfl" | "vote" | "elect" | "redux" | "match" | "activemask" => warp::decode(d),
        "mbarrier" => mbarrier::decode(d),
        "cp" => copy::decode(d),
        "ldmatrix" | "stmatrix" | "movmatrix" => matrix::decode(d),
        "mma" => mma::decode(d),
        "tcgen05" => tcgen05::decode(d),
        _ => Err("the simulator does not know this instruction".into()),
    }
}

fn action(run: impl Fn(&mut Context) -> Checked<Flow> + Send + Sync + 'static) -> Decoded {
    Ok(Box::new(run))
}

/// An instruction whose result in each lane depends only on that lane's operands.
fn lanewise<const N: usize>(
    result: Register,
    operands: [Register; N],
    f: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Decoded {
    action(move |c| {
        map_lanes(c, result, operands, &f);
        Ok(Flow::Next)
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma", "x86_64+avx2+fma"))]
fn map_lanes<const N: usize, F: Fn([u64; N]) -> u64>(
    c: &mut Context,
    result: Register,
    operands: [Register; N],
    f: &F,
) {
    let mut sources = [c.get(result); N];
    for (source, register) in sources.iter_mut().zip(operands) {
        *source = c.get(register);
    }
    let mut values = [0; WARP];
    for (lane, value) in values.iter_mut().enumerate() {
        let mut own = [0; N];
        for (own, source) in own.iter_mut().zip(&sources) {
            *own = source[lane];
        }
        *value = f(own);
    }
    c.set(result, &values);
}

/// A known instruction that cannot change what a correct program computes.
fn no_effect() -> Decoded {
    action(|_| Ok(Flow::Next))
}
