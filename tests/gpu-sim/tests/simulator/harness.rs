//! Wraps a few lines of PTX into a kernel, has ptxas confirm that it is valid, and runs it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use gpu_sim::{Counters, Fault, Gpu, Launch, TensorMap, TensorMapFields};

pub const OUTPUT_WORDS: usize = 4096;

/// A body sees its thread and block as `%t` and `%b`, its buffers as `%in` and `%out`, its own word of
/// each as `%my_in` and `%my_out`, a tensor map as `%map`, and 16 KiB of shared memory as `%s`, with
/// its own word at `%my_s`. `%leader` holds in thread 0.
const PRELUDE: &str = ".version 9.0
.target sm_110a
.address_size 64
.visible .entry test(.param .u64 in, .param .u64 out, .param .align 64 .b8 map[128]) {
.shared .align 1024 .b8 memory[16384];
.shared .align 8 .b64 barrier;
.reg .pred %leader, %p<4>;
.reg .b8 %c<4>;
.reg .b16 %h<4>;
.reg .b32 %t, %b, %s, %my_s, %r<16>;
.reg .b64 %in, %out, %my_in, %my_out, %map, %d<4>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; setp.eq.u32 %leader, %t, 0;
ld.param.u64 %in, [in]; ld.param.u64 %out, [out]; mov.u64 %map, map; cvta.param.u64 %map, %map;
mad.wide.u32 %my_in, %t, 4, %in; mad.wide.u32 %my_out, %t, 4, %out;
mov.u32 %s, memory; mad.lo.u32 %my_s, %t, 4, %s;
";

/// Waits for phase 0 of `barrier`.
pub const WAIT: &str =
    "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [barrier], 0; @!done bra again; }";
pub const INIT: &str = "@%leader mbarrier.init.shared.b64 [barrier], 1; fence.proxy.async; bar.sync 0;";

pub fn module(body: &str) -> String {
    format!("{PRELUDE}{body}\nret;\n}}\n")
}

pub fn thor(seed: u64) -> Gpu {
    Gpu::new("sm_110".parse().unwrap(), seed)
}

pub fn bytes_of(words: impl IntoIterator<Item = u32>) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

#[derive(Clone)]
pub struct Test {
    pub ptx: String,
    pub blocks: u32,
    pub threads: u32,
    pub input: Vec<u8>,
    /// Its address is taken as 0 for the input, or 1 for the output.
    pub map: Option<TensorMapFields>,
    pub is_cooperative: bool,
    pub rounds_loosely: bool,
}

impl Test {
    pub fn new(threads: u32, body: &str) -> Self {
        let ptx = module(body);
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("test.ptx"), &ptx).unwrap();
        let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv/bin/ptxas");
        let mut ptxas = Command::new(env::var_os("PTXAS").map_or(installed, PathBuf::from));
        let output = ptxas.current_dir(&folder).args(["-O0", "-arch", "sm_110a", "test.ptx"]).output();
        let output = output.expect("ptxas is missing; run scripts/test, or set PTXAS");
        assert!(output.status.success(), "{}{ptx}", String::from_utf8_lossy(&output.stderr));
        Self {
            ptx,
            blocks: 1,
            threads,
            input: bytes_of(0..OUTPUT_WORDS as u32),
            map: None,
            is_cooperative: false,
            rounds_loosely: false,
        }
    }

    pub fn launch(&self, gpu: &mut Gpu) -> (Launch, u64) {
        let kernel = gpu.load(&self.ptx).unwrap().kernels["test"].clone();
        let buffers =
            [&self.input[..], &[0; 4 * OUTPUT_WORDS]].map(|bytes| gpu.memory.upload(bytes).unwrap());
        let encode = |map: TensorMapFields| {
            TensorMap::new(&TensorMapFields { address: buffers[map.address as usize], ..map })
                .unwrap()
                .encode()
        };
        let map = self.map.clone().map_or([0; TensorMap::BYTES], encode);
        let params =
            kernel.pack_params(&[&buffers[0].to_le_bytes()[..], &buffers[1].to_le_bytes(), &map]).unwrap();
        let grid = [self.blocks, 1, 1];
        let block = [self.threads, 1, 1];
        (
            Launch {
                kernel,
                grid,
                block,
                dynamic_shared_bytes: 0,
                params,
                is_cooperative: self.is_cooperative,
            },
            buffers[1],
        )
    }

    pub fn run(&self, seed: u64) -> Result<(Vec<u32>, Counters), Fault> {
        let mut gpu = thor(seed);
        gpu.instruction_limit = 1_000_000;
        gpu.rounds_loosely = self.rounds_loosely;
        let (launch, out) = self.launch(&mut gpu);
        let counters = gpu.run(&launch)?;
        let (words, _) = gpu.memory.read(out, 4 * OUTPUT_WORDS).unwrap().as_chunks();
        Ok((words.iter().map(|&word| u32::from_le_bytes(word)).collect(), counters))
    }

    /// The first words of the output, which must be the same under several schedules.
    #[track_caller]
    pub fn output(&self, words: usize) -> Vec<u32> {
        let outputs: Vec<Vec<u32>> =
            (0..4).map(|seed| self.run(seed).unwrap_or_else(|fault| panic!("{fault}")).0).collect();
        assert!(outputs.iter().all(|output| *output == outputs[0]));
        outputs[0][..words].to_vec()
    }
}
