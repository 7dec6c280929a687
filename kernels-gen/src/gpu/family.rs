//! What differs between the GPU targets, apart from their matmuls.

use eitri_ir::Format;
use eitri_ir::artifact::{DeviceNeeds, Roofline};
use inkwell::targets::FileType;

use crate::emit::{Dialect, Machine};

const KERNEL_CALLING_CONVENTION: u32 = 71;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    Thor,
    Sm80,
}

impl Family {
    pub fn name(self) -> &'static str {
        match self {
            Self::Thor => "thor",
            Self::Sm80 => "sm80",
        }
    }

    /// The `.target` of its PTX.
    fn architecture(self) -> &'static str {
        match self {
            Self::Thor => "sm_110a",
            Self::Sm80 => "sm_80",
        }
    }

    /// The GPUs that get cubins: Thor, or Orin, Hopper and Spark. Drivers compile the PTX for others.
    pub fn cubin_architectures(self) -> &'static [&'static str] {
        match self {
            Self::Thor => &["sm_110a"],
            Self::Sm80 => &["sm_87", "sm_90", "sm_121"],
        }
    }

    pub(crate) fn needs(self) -> DeviceNeeds {
        DeviceNeeds { target: self.name().into(), architecture: self.architecture().into(), features: vec![] }
    }

    /// `docs/performance.md` gives the sources of these figures and of the tensor rates.
    pub(crate) fn roofline(self) -> Roofline {
        let (device, gigabytes_per_second) = match self {
            Self::Thor => ("Jetson AGX Thor", 260),
            Self::Sm80 => ("Jetson AGX Orin", 190),
        };
        Roofline { device: device.into(), gigabytes_per_second, launch_microseconds: 3 }
    }

    pub(super) fn mma_sync_teraflops(self) -> u32 {
        match self {
            Self::Thor => 65,
            Self::Sm80 => 32,
        }
    }

    /// The most that a block may have on every GPU of the family.
    pub(super) fn shared_bytes(self) -> usize {
        match self {
            Self::Thor => 227 << 10,
            Self::Sm80 => 99 << 10,
        }
    }

    /// The SMs that work is cut for where the cut decides the bits, and so cannot follow the device.
    pub(super) fn nominal_sm_count(self) -> usize {
        match self {
            Self::Thor => 20,
            Self::Sm80 => 48,
        }
    }

    /// The format in which activations of `format` are held. `mma.sync` takes bf16, which holds
    /// any element times its block scale exactly.
    pub(super) fn storage(self, format: Format) -> Format {
        if self == Self::Thor { format } else { Format::Bf16 }
    }

    /// The oldest PTX that has what we use, so that the most drivers read it.
    pub(super) fn machine<'a>(self, attributes: &'a [(&'a str, &'a str)]) -> Machine<'a> {
        Machine {
            triple: "nvptx64-nvidia-cuda",
            cpu: self.architecture(),
            features: if self == Self::Thor { "+ptx90" } else { "+ptx71" },
            attributes,
            calling_convention: KERNEL_CALLING_CONVENTION,
            output: FileType::Assembly,
            dialect: Dialect::Gpu,
        }
    }
}
