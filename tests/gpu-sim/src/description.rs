//! A launch described by three files of one name: `.json`, `.ptx` and `.safetensors`.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::SafeTensors;
use serde::Deserialize;

use crate::float::Float;
use crate::memory::from_bytes;
use crate::{Arch, Counters, Gpu, Launch, TensorMap, TensorMapFields};

pub struct Description {
    launch: Fields,
    pub ptx: String,
    tensors: Vec<u8>,
}

#[derive(Deserialize)]
struct Fields {
    target: String,
    entry: String,
    grid: [u32; 3],
    block: [u32; 3],
    #[serde(default)]
    dynamic_shared_bytes: usize,
    #[serde(default)]
    cooperative: bool,
    params: Vec<Param>,
    output: Output,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Param {
    #[serde(alias = "s32", alias = "i32")]
    U32 {
        value: i64,
    },
    #[serde(alias = "s64", alias = "i64")]
    U64 {
        value: serde_json::Number,
    },
    F32 {
        value: f32,
    },
    Pointer {
        tensor: String,
    },
    TensorMap(MapParam),
}

#[derive(Deserialize)]
struct MapParam {
    tensor: String,
    data_type: String,
    global_dim: Vec<u64>,
    global_strides: Vec<u64>,
    box_dim: Vec<u32>,
    element_strides: Vec<u32>,
    interleave: String,
    swizzle: String,
    oob_fill: String,
}

#[derive(Deserialize)]
struct Output {
    tensor: String,
    dtype: String,
    shape: Vec<usize>,
    expected: String,
    atol: f64,
}

/// A launch whose output matched.
pub struct Outcome {
    pub numbers: usize,
    pub max_error: f64,
    pub counters: Counters,
}

impl Description {
    pub fn read(path: &Path) -> Result<Self> {
        let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let json = read(path)?;
        let launch = serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json))
            .with_context(|| {
                format!("{} does not describe a launch; see docs/simulator.md", path.display())
            })?;
        let ptx = String::from_utf8_lossy(&read(&path.with_extension("ptx"))?).into();
        Ok(Self { launch, ptx, tensors: read(&path.with_extension("safetensors"))? })
    }

    /// The architecture that it was compiled for.
    pub fn arch(&self) -> Result<Arch> {
        self.launch.target.parse().map_err(|reason| anyhow!("{reason}; choose one with --arch"))
    }

    /// A fault comes back as a [`crate::Fault`].
    pub fn run(&self, gpu: &mut Gpu) -> Result<Outcome> {
        let Fields { entry, grid, block, dynamic_shared_bytes, cooperative, params, output, .. } =
            &self.launch;
        let tensors = SafeTensors::deserialize(&self.tensors).context("cannot read the .safetensors file")?;
        let expected = tensors.tensor(&output.expected).context("cannot find the expected output")?;
        ensure!(
            (expected.dtype().to_string(), expected.shape()) == (output.dtype.clone(), &output.shape),
            "the output is described as {} {:?}, but `{}` is {} {:?}",
            output.dtype,
            output.shape,
            output.expected,
            expected.dtype(),
            expected.shape()
        );

        let mut addresses: HashMap<&str, u64> = HashMap::new();
        for (name, tensor) in tensors.iter().filter(|(name, _)| *name != output.expected) {
            addresses
                .insert(name, gpu.memory.upload(tensor.data()).context("the tensors do not fit the device")?);
        }
        if !addresses.contains_key(&*output.tensor) {
            addresses.insert(
                &output.tensor,
                gpu.memory.allocate(expected.data().len()).context("the output does not fit the device")?,
            );
        }

        let module = gpu.load(&self.ptx)?;
        let kernel =
            module.kernels.get(entry).with_context(|| format!("the PTX has no kernel `{entry}`"))?.clone();
        let values: Vec<Vec<u8>> =
            params.iter().map(|param| param.bytes(&addresses)).collect::<Result<_>>()?;
        let params = kernel.pack_params(&values).map_err(|reason| anyhow!(reason))?;
        let counters = gpu.run(&Launch {
            kernel,
            grid: *grid,
            block: *block,
            dynamic_shared_bytes: *dynamic_shared_bytes,
            params,
            is_cooperative: *cooperative,
        })?;

        let actual = gpu.memory.read(addresses[&*output.tensor], expected.data().len());
        let actual = actual
            .map_err(|problem| anyhow!("the kernel did not write all of its output: {}", problem.detail))?;
        let (numbers, max_error) = output.compare(actual, expected.data())?;
        Ok(Outcome { numbers, max_error, counters })
    }
}

impl Param {
    fn bytes(&self, addresses: &HashMap<&str, u64>) -> Result<Vec<u8>> {
        let address = |name: &str| {
            addresses
                .get(name)
                .copied()
                .with_context(|| format!("the .safetensors file has no input `{name}`"))
        };
        Ok(match self {
            Self::U32 { value } => {
                ensure!((i32::MIN.into()..=u32::MAX.into()).contains(value), "{value} does not fit 32 bits");
                (*value as u32).to_le_bytes().into()
            }
            Self::U64 { value } => (value.as_i128().with_context(|| format!("{value} is not an integer"))?
                as u64)
                .to_le_bytes()
                .into(),
            Self::F32 { value } => value.to_le_bytes().into(),
            Self::Pointer { tensor } => address(tensor)?.to_le_bytes().into(),
            Self::TensorMap(map) => map
                .encode(address(&map.tensor)?)
                .with_context(|| format!("in the tensor map of `{}`", map.tensor))?,
        })
    }
}

impl MapParam {
    fn encode(&self, address: u64) -> Result<Vec<u8>> {
        let code = |name: &str, known: &[&str]| {
            let code = known.iter().position(|&candidate| candidate == name).map(|code| code as u32);
            code.with_context(|| format!("`{name}` is not one of {}", known.join(", ")))
        };
        let fields = TensorMapFields {
            address,
            data_type: TensorMap::data_type_code(&self.data_type)
                .with_context(|| format!("the data type `{}` is not simulated", self.data_type))?,
            dims: self.global_dim.clone(),
            strides: self.global_strides.clone(),
            box_dims: self.box_dim.clone(),
            element_strides: self.element_strides.clone(),
            interleave: code(&self.interleave, &["NONE"])?,
            swizzle: code(&self.swizzle, &["NONE", "32B", "64B", "128B"])?,
            oob_fill: code(&self.oob_fill, &["NONE", "NAN_REQUEST_ZERO_FMA"])?,
        };
        Ok(TensorMap::new(&fields)?.encode().into())
    }
}

impl Output {
    /// How many numbers there are, and the largest error. NaN matches only NaN.
    fn compare(&self, actual: &[u8], expected: &[u8]) -> Result<(usize, f64)> {
        let (size, decode): (usize, fn(u64) -> f64) = match self.dtype.as_str() {
            "F64" => (8, f64::from_bits),
            "F32" => (4, |code| Float::F32.decode(code)),
            "F16" => (2, |code| Float::F16.decode(code)),
            "BF16" => (2, |code| Float::BF16.decode(code)),
            "F8_E4M3" => (1, |code| Float::E4M3.decode(code)),
            "I32" => (4, |code| (code as i32).into()),
            "U32" => (4, |code| code as f64),
            "U8" => (1, |code| code as f64),
            other => bail!("outputs of type {other} cannot be compared; use F32"),
        };
        let numbers =
            |bytes: &[u8]| bytes.chunks(size).map(|bytes| decode(from_bytes(bytes))).collect::<Vec<_>>();
        let actual = numbers(actual);
        let expected = numbers(expected);
        let error =
            |(&a, &b): (&f64, &f64)| if a == b || (a.is_nan() && b.is_nan()) { 0.0 } else { (a - b).abs() };
        let errors: Vec<f64> = actual.iter().zip(&expected).map(error).collect();
        let wrong: Vec<usize> =
            (0..errors.len()).filter(|&index| errors[index].is_nan() || errors[index] > self.atol).collect();
        if let Some(&first) = wrong.first() {
            bail!(
                "the output does not match: {} of {} numbers are off by more than {}; the first, at index {first}, is {} and should be {}",
                wrong.len(),
                errors.len(),
                self.atol,
                actual[first],
                expected[first]
            );
        }
        Ok((errors.len(), errors.into_iter().fold(0.0, f64::max)))
    }
}
