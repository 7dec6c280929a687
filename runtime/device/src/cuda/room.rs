//! Whether a program fits a GPU's memory, and what to tell the user if it does not.

use anyhow::{Result, ensure};
use eitri_ir::human_bytes;

use crate::backend::Sizes;
use crate::host_memory::HostMemory;

const REMEDY: &str =
    "stop other programs, lower --context, --cache-memory or --parallel, or compile with --kv fp8";
const DROP_CACHES: &str = "`sync; echo 3 | sudo tee /proc/sys/vm/drop_caches`";
const L4T_RELEASE: &str = "/etc/nv_tegra_release";

pub struct Room {
    /// What is certainly free.
    free: usize,
    /// All of the host's memory, if the GPU shares it.
    shared_total: Option<usize>,
}

impl Room {
    pub fn of_gpu(free: usize, is_integrated: bool) -> Self {
        Self::new(free, is_integrated.then(HostMemory::read).flatten())
    }

    /// The driver counts the page cache as used. Linux knows how much of that it can give back.
    fn new(free: usize, host: Option<HostMemory>) -> Self {
        Self {
            free: host.map_or(free, |host| free.max(host.available)),
            shared_total: host.map(|host| host.total),
        }
    }

    /// It gives a warning for a program that may or may not fit. The driver keeps the memory of programs that
    /// have ended in pools that nothing counts as free, and only an allocation takes that back.
    pub fn check(&self, gpu: &str, weight_bytes: usize, sizes: &Sizes) -> Result<Option<String>> {
        let state = sizes.states.iter().fold(0, |sum: usize, &bytes| sum.saturating_add(bytes));
        let needed = state.saturating_add(weight_bytes + sizes.arena);
        if needed <= self.free {
            return Ok(None);
        }
        let [weights, cache, activations, free] =
            [weight_bytes, state, sizes.arena, self.free].map(human_bytes);
        // An entry point after the first finds the weights in place.
        let weights = if weight_bytes == 0 { "a further".into() } else { format!("{weights} for weights,") };
        let shortage = format!(
            "the model needs {weights} {cache} for its cache and {activations} for activations, and {gpu} has {free} free"
        );
        ensure!(self.shared_total.is_some_and(|total| needed <= total), "{shortage}; {REMEDY}");
        Ok(Some(format!(
            "{shortage}; trying all the same, since the driver may hold memory that it can use again"
        )))
    }
}

pub fn allocation_refusal(bytes: usize, is_integrated: bool) -> String {
    let refusal = format!("cannot get {} of GPU memory; {REMEDY}", human_bytes(bytes));
    if !is_integrated {
        return refusal;
    }
    let release = std::fs::read_to_string(L4T_RELEASE).unwrap_or_default();
    let release = release.lines().next().map_or("unknown", |line| line.trim_start_matches(['#', ' ']));
    format!(
        "{refusal}. If there should be enough, run {DROP_CACHES} and try again. \
         L4T 36.4.7 is known to refuse large allocations; this system's release is {release}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn check(host: Option<HostMemory>, weights: usize) -> Result<Option<String>> {
        Room::new(2 * GIB, host).check(
            "a GPU",
            weights,
            &Sizes { descriptor: 0, arena: 0, states: vec![GIB] },
        )
    }

    #[test]
    fn shared_memory_refuses_only_what_can_never_fit() {
        let host = Some(HostMemory { total: 128 * GIB, available: 50 * GIB });
        assert_eq!(check(host, 49 * GIB).unwrap(), None);
        assert!(check(host, 70 * GIB).unwrap().unwrap().contains("has 50.0 GiB free; trying all the same"));
        assert!(check(host, 128 * GIB).unwrap_err().to_string().contains("lower --context"));
    }

    #[test]
    fn a_gpu_with_its_own_memory_refuses_what_is_not_free() {
        assert_eq!(check(None, GIB).unwrap(), None);
        assert!(check(None, 2 * GIB).is_err());
    }
}
