//! Runs an aarch64 artifact's kernels under qemu, with no need to cross-build the runner.
//!
//! All that the kernels can reach lies in one image of memory. For each step, `clients/launch.c` gets
//! the image and the launches, and gives the image back.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use eitri_ir::STEP;
use eitri_ir::artifact::{Arg, Artifact, Entry, Launch, Manifest, Port, Schedule, StateLayout};
use eitri_ir::interp::Rows;
use eitri_ir::step::{Descriptor, Segment, Step};
use tempfile::TempDir;

use crate::binaries::succeed;
use crate::runners::Runner;

pub const QEMU: &str = "qemu-aarch64";
/// Like Orin's cores, this one has dot products and none of the later extensions.
const ORIN_LIKE_CPU: &str = "cortex-a76";
const PAGE_TABLE: [u32; 4] = [2, 0, 3, 1];
/// qemu translates code again after each write to its page, so no two parts of the image share a page.
const PART_ALIGNMENT: usize = 1 << 16;

/// Makes a command that runs an aarch64 program under qemu.
pub fn emulated(program: &Path) -> Command {
    emulated_on(qemu_cpu(), program)
}

/// The same on a CPU that has every extension, and so `i8mm`.
pub fn emulated_with_i8mm(program: &Path) -> Command {
    emulated_on("max", program)
}

fn emulated_on(cpu: &str, program: &Path) -> Command {
    let mut command = Command::new(QEMU);
    command.args(["-cpu", cpu]).arg(program);
    command
}

/// Chooses qemu's CPU model. On Ubuntu 22.04, only the model named `max` has dot products.
fn qemu_cpu() -> &'static str {
    static CPU: LazyLock<&str> = LazyLock::new(|| {
        let listing = Command::new(QEMU).args(["-cpu", "help"]).output();
        let listing = listing.expect("qemu-aarch64 is missing; run scripts/test").stdout;
        if String::from_utf8_lossy(&listing).contains(ORIN_LIKE_CPU) {
            return ORIN_LIKE_CPU;
        }
        eprintln!("warning: this qemu has no {ORIN_LIKE_CPU}, so instructions that Orin lacks go unnoticed");
        "max"
    });
    &CPU
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Described {
    descriptor: Descriptor,
    segment: Segment,
    page_table: [u32; 4],
}

/// The `step` of a model that takes only tokens. The offsets point into `image`, which starts with the artifact.
pub struct Emulated {
    folder: TempDir,
    manifest: Manifest,
    entry: Entry,
    image: Vec<u8>,
    descriptor: usize,
    scratch: usize,
    arena: usize,
    states: Vec<usize>,
}

impl Emulated {
    pub fn load(artifact: &Path) -> Self {
        let folder = TempDir::new().unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("clients/launch.c");
        let flags = ["-static", "-O1", "-Wall", "-Werror", "-o", "launch"];
        succeed(Command::new("aarch64-linux-gnu-gcc").current_dir(&folder).args(flags).arg(source));

        let manifest = Artifact::open(artifact).unwrap().manifest;
        let entry = manifest.entry(STEP).unwrap().clone();
        let mut image = fs::read(artifact).unwrap();
        let mut reserve = |bytes: usize| {
            let offset = image.len().next_multiple_of(PART_ALIGNMENT);
            image.resize(offset + bytes, 0);
            offset
        };
        let scratch_bytes = manifest.kernels.iter().map(|kernel| match kernel.schedule {
            Schedule::Cpu { scratch_bytes, .. } => scratch_bytes,
            Schedule::Gpu { .. } => panic!("{} is not a CPU kernel", kernel.name),
        });
        let descriptor = reserve(size_of::<Described>());
        let scratch = reserve(scratch_bytes.max().unwrap());
        let arena = reserve(entry.plans.iter().map(|plan| plan.arena_bytes).max().unwrap());
        let states = entry.states.iter().map(|layout| match *layout {
            StateLayout::Paged { page_bytes } => reserve(PAGE_TABLE.len() * page_bytes),
            StateLayout::Slotted { log_bytes, slot_bytes } => reserve(log_bytes + slot_bytes),
            StateLayout::Shared { bytes } => reserve(bytes),
        });
        let states = states.collect();
        Self { folder, manifest, entry, image, descriptor, scratch, arena, states }
    }

    fn describe(&mut self, step: &Step, accepted: usize) {
        let mut described = Described::zeroed();
        described.descriptor.clear();
        described.segment = described.descriptor.push(step, 0);
        described.segment.accepted = accepted as u32;
        described.segment.page_table = std::mem::offset_of!(Described, page_table) as u64;
        described.page_table = PAGE_TABLE;
        self.image[self.descriptor..][..size_of::<Described>()]
            .copy_from_slice(bytemuck::bytes_of(&described));
    }

    fn launch(&mut self, step: &Step, launches: &[Launch]) {
        let mut words = vec![self.descriptor, self.scratch];
        for launch in launches {
            let kernel = &self.manifest.kernels[launch.kernel];
            let Schedule::Cpu { grid, .. } = kernel.schedule else { unreachable!("loading checked it") };
            let tasks = grid.tasks(step.count(grid.extent));
            words.extend([kernel.code.offset + kernel.entry_offset, tasks, launch.args.len()]);
            words.extend(launch.args.iter().map(|arg| match *arg {
                Arg::Descriptor => self.descriptor,
                Arg::Weights(span) => self.manifest.weights.unwrap().offset + span.offset,
                Arg::Arena(offset) => self.arena + offset,
                Arg::State(index) => self.states[index],
            }));
        }
        let input = self.folder.path().join("input");
        let parts = [&self.image.len().to_le_bytes(), &self.image[..], bytemuck::cast_slice(&words)];
        fs::write(&input, parts.concat()).unwrap();

        let has_i8mm = self.manifest.device.features.iter().any(|feature| feature == "i8mm");
        let program = self.folder.path().join("launch");
        let mut command = if has_i8mm { emulated_with_i8mm(&program) } else { emulated(&program) };
        let output = command.stdin(File::open(input).unwrap()).output().unwrap();
        assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        self.image = output.stdout;
    }

    fn read(&self, step: &Step, port: &Port) -> Rows {
        let row = |index: usize| {
            let start = self.arena + port.offset + index * port.row_bytes;
            let (words, _) = self.image[start..].as_chunks();
            words[..port.words].iter().map(|&word| f32::from_le_bytes(word)).collect()
        };
        (0..step.count(port.extent)).map(row).collect()
    }
}

impl Runner for Emulated {
    fn step(&mut self, step: &Step, inputs: &[Rows]) -> Vec<Rows> {
        assert!(inputs.is_empty());
        let plan = self.entry.plans.iter().find(|plan| step.rows.len() <= plan.max_rows).unwrap().clone();
        self.describe(step, step.rows.len() - 1);
        self.launch(step, &plan.launches);
        plan.outputs.iter().map(|port| self.read(step, port)).collect()
    }

    fn commit(&mut self, tree: &Step, accepted: usize) {
        self.describe(tree, accepted);
        self.launch(tree, &self.entry.commit.clone());
    }
}
