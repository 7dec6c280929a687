//! Runs nvdisasm on a cubin, and reads its listing.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use half::f16;

use super::opcodes::Opcode;
use super::operands::{Operand, predicate};
use super::{
    Arithmetic, Control, Flow, Instruction, Op, Predicate, SCOREBOARDS, Source, TRUE_PREDICATE, ZERO_REGISTER,
};

pub fn disassemble(nvdisasm: &Path, cubin: &[u8]) -> Result<Vec<Instruction>> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, cubin)?;
    let output = Command::new(nvdisasm)
        .args(["--print-code", "--print-instruction-encoding", "--no-dataflow"])
        .arg(file.path())
        .output();
    let output =
        output.with_context(|| format!("cannot run {}; run scripts/setup --gpu", nvdisasm.display()))?;
    ensure!(output.status.success(), "nvdisasm failed: {}", String::from_utf8_lossy(&output.stderr));
    parse(&String::from_utf8_lossy(&output.stdout))
}

/// An instruction takes two lines. The first has its address and its text, and the second the high half of its bits.
fn parse(listing: &str) -> Result<Vec<Instruction>> {
    let mut labels = HashMap::new();
    let mut statements = vec![];
    let mut lines = listing.lines().map(str::trim);
    while let Some(line) = lines.next() {
        if let Some(label) = line.strip_suffix(':') {
            labels.insert(label, statements.len());
        } else if let Some((_, rest)) = line.split_once("*/").filter(|_| line.starts_with("/*")) {
            let text = rest.split(';').next().unwrap_or_default().trim();
            let digits = lines.next().unwrap_or_default().trim_start_matches("/* 0x").trim_end_matches(" */");
            statements.push((
                text,
                u64::from_str_radix(digits, 16).with_context(|| format!("`{text}` has no encoding"))?,
            ));
        }
    }
    let read =
        |(text, bits)| instruction(text, control(bits), &labels).with_context(|| format!("in `{text}`"));
    statements.into_iter().map(read).collect()
}

/// The fields lie where they have since Volta (Jia et al., "Dissecting the NVIDIA Volta GPU architecture").
fn control(high_bits: u64) -> Control {
    let field = |first: u32, bits: u32| high_bits >> (first - 64) & ((1 << bits) - 1);
    let scoreboard = |first| Some(field(first, 3) as usize).filter(|&index| index < SCOREBOARDS);
    Control {
        stall: field(105, 4).max(1),
        result_scoreboard: scoreboard(110),
        operand_scoreboard: scoreboard(113),
        wait_mask: field(116, 6) as u8,
    }
}

fn instruction(text: &str, control: Control, labels: &HashMap<&str, usize>) -> Result<Instruction> {
    let (guard, rest) = match text.strip_prefix('@').and_then(|guarded| guarded.split_once(' ')) {
        Some((guard, rest)) => (predicate(guard).context("its guard is no predicate")?, rest),
        None => (Predicate { index: TRUE_PREDICATE, is_negated: false }, text),
    };
    let (opcode, operands) = rest.split_once(' ').unwrap_or((rest, ""));
    let opcode = Opcode(opcode);
    let (op, pipe) = opcode.meaning(operands)?;
    let mut read = Instruction {
        text: text.into(),
        op,
        pipe,
        control,
        guard,
        results: 0..0,
        result_predicates: vec![],
        sources: vec![],
        conditions: vec![],
        addresses: vec![],
        target: 0,
    };
    let mut awaits_result = opcode.result_count() > 0;
    for operand in operands.split(", ").map(str::trim).map(Operand::parse) {
        let is_leading = read.sources.is_empty() && read.addresses.is_empty();
        match operand {
            Operand::Predicate(own)
                if is_leading && read.result_predicates.len() < opcode.result_predicate_count() =>
            {
                read.result_predicates.push(own.index);
            }
            Operand::Source(Source::Register(first)) if is_leading && awaits_result => {
                awaits_result = false;
                if first != ZERO_REGISTER {
                    read.results = first..first + opcode.result_count();
                }
            }
            Operand::Predicate(own) => read.conditions.push(own),
            Operand::Source(source) => read.sources.push(source),
            Operand::Address(address) => read.addresses.push(address),
            Operand::Label(label) => read.target = labels.get(label).copied().unwrap_or_default(),
            Operand::Other => {}
        }
    }
    if let Some(word) = packed_halves(opcode, operands) {
        read.op = Op::Arithmetic(Arithmetic::Move);
        read.sources = vec![Source::Immediate(word)];
    }
    ensure!(
        op != Op::Flow(Flow::BlockBarrier) || operands == "0x0",
        "the time model knows only barrier 0 of a whole block"
    );
    Ok(read)
}

/// ptxas also writes a small integer as zero times zero plus two f16s, to use an idle pipe.
fn packed_halves(opcode: Opcode, operands: &str) -> Option<u32> {
    let (_, halves) = operands.split_once("-RZ, RZ, ").filter(|_| opcode.name() == "HFMA2")?;
    let (high, low) = halves.split_once(", ")?;
    let bits =
        |number: &str| number.trim().parse().ok().map(|number| u32::from(f16::from_f64(number).to_bits()));
    Some(bits(high)? << 16 | bits(low)?)
}
