//! The allocators that are compared, and the programs that measure them. Each program prints one JSON
//! object, with the keys of `devheap replay --json` where they mean the same.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use devheap_sim::CostModel;
use serde_json::Value;
use xshell::Shell;

use super::inputs::Input;
use crate::build;

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    TorchDefault,
    TorchExpandable,
    Devheap,
    DevheapSegments,
    DevheapThroughC,
    OffsetAllocator,
    GpuAllocator,
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::TorchDefault => "PyTorch default",
            Self::TorchExpandable => "PyTorch expandable",
            Self::Devheap => "devheap",
            Self::DevheapSegments => "devheap, no virtual memory",
            Self::DevheapThroughC => "devheap through C",
            Self::OffsetAllocator => "offset-allocator",
            Self::GpuAllocator => "gpu-allocator",
        }
    }

    pub fn is_torch(self) -> bool {
        matches!(self, Self::TorchDefault | Self::TorchExpandable)
    }
}

#[derive(Clone, Copy)]
pub enum Measure {
    /// One replay from an empty heap.
    Cold,
    /// The same, and the search for the smallest device.
    Memory,
    Time,
    Threads(usize),
}

pub struct Programs {
    pub devheap: PathBuf,
    pub bench: PathBuf,
    /// PyTorch's peer, or why it cannot be built.
    pub torch_peer: Result<PathBuf>,
}

impl Programs {
    pub fn build(sh: &Shell, with_torch: bool) -> Result<Self> {
        let devheap = build::program(sh, "devheap-cli", "")?;
        let bench = build::program(sh, "devheap-bench", "gpu-allocator")?;
        if !with_torch {
            return Ok(Self { devheap, bench, torch_peer: Err(anyhow!("no section needs it")) });
        }
        eprintln!("Building PyTorch's peer; the first time, this downloads about 550 MB");
        let printed = output_of(Command::new("sh").arg(sh.current_dir().join("xtask/torch-peer/build.sh")));
        Ok(Self { devheap, bench, torch_peer: printed.map(|path| path.trim_end().into()) })
    }

    /// Those of `wanted` that can run here.
    pub fn available(&self, wanted: &[Contender]) -> Vec<Contender> {
        wanted.iter().copied().filter(|contender| self.torch_peer.is_ok() || !contender.is_torch()).collect()
    }

    /// Measures each contender in turn.
    pub fn measure(&self, contenders: &[Contender], measure: Measure, trace: &Input) -> Result<Vec<Figures>> {
        self.measure_on(None, contenders, measure, trace)
    }

    /// As [`Self::measure`], on a device of `capacity` bytes instead of 1 TiB. Only devheap's command and PyTorch
    /// take one.
    pub fn measure_on(
        &self,
        capacity: Option<u64>,
        contenders: &[Contender],
        measure: Measure,
        trace: &Input,
    ) -> Result<Vec<Figures>> {
        eprintln!("Measuring {}", trace.name);
        let one = |&contender: &Contender| {
            let mut command = self.command(contender, measure)?;
            let figures = Figures::of(
                command.args(capacity.map(|bytes| format!("--capacity={bytes}"))).arg(&trace.path),
            )?;
            // PyTorch's peer exits 0 with the figures of the rows that fitted.
            ensure!(figures.0["oom"] != true, "{} ran out of memory on {}", contender.name(), trace.name);
            Ok(figures)
        };
        contenders.iter().map(one).collect()
    }

    fn command(&self, contender: Contender, measure: Measure) -> Result<Command> {
        use Contender::*;
        let (program, arguments) = match (contender, measure) {
            (TorchDefault | TorchExpandable, _) => return self.torch_command(contender, measure),
            (DevheapThroughC, Measure::Time) => (&self.bench, "through-c".into()),
            (_, Measure::Threads(count)) => (&self.bench, format!("threads {} {count}", contender.name())),
            (Devheap | DevheapSegments, Measure::Cold) => (&self.devheap, "replay --json".into()),
            (Devheap | DevheapSegments, Measure::Memory) => {
                (&self.devheap, "replay --json --min-capacity".into())
            }
            (Devheap | DevheapSegments, Measure::Time) => (&self.devheap, "replay --json --time".into()),
            (_, Measure::Cold | Measure::Memory) => (&self.bench, format!("footprint {}", contender.name())),
            (_, Measure::Time) => (&self.bench, format!("time {}", contender.name())),
        };
        let mut command = Command::new(program);
        command
            .args(arguments.split(' '))
            .args((contender == DevheapSegments).then_some("--no-virtual-memory"));
        Ok(command)
    }

    fn torch_command(&self, contender: Contender, measure: Measure) -> Result<Command> {
        let mut command = Command::new(self.torch_peer.as_ref().ok().context("PyTorch's peer is not built")?);
        // The user's own PyTorch settings must not change the result.
        command.env_clear();
        if contender == Contender::TorchExpandable {
            command.env("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True");
        }
        match measure {
            Measure::Cold => command.arg("--no-timing"),
            Measure::Memory => command.args(["--no-timing", "--min-capacity"]),
            Measure::Time => &mut command,
            Measure::Threads(count) => command.args(["--no-timing", &format!("--threads={count}")]),
        };
        Ok(command)
    }
}

/// What one run reported.
pub struct Figures(Value);

impl Figures {
    pub fn of(command: &mut Command) -> Result<Self> {
        let printed = output_of(command)?;
        Ok(Self(serde_json::from_str(&printed).with_context(|| format!("{command:?} printed no JSON"))?))
    }

    pub fn get(&self, key: &str) -> Result<f64> {
        self.0[key].as_f64().with_context(|| format!("no figure `{key}` in {}", self.0))
    }

    pub fn over_peak_live(&self, key: &str) -> Result<f64> {
        Ok(self.get(key)? / self.get("peak_live_bytes")?)
    }

    /// The modelled time of the driver calls. The simulator has applied its default costs to devheap's, and the
    /// same are applied here to those that PyTorch's peer counted.
    pub fn driver_millis(&self) -> Result<f64> {
        if let Some(micros) = self.0["driver_micros"].as_f64() {
            return Ok(micros / 1e3);
        }
        let millis = CostModel::default().calls().map(|(call, cost)| {
            let (calls, bytes) = (self.get(&format!("{call}_calls"))?, self.get(&format!("{call}_bytes"))?);
            Ok(cost.time(calls as u64, bytes as u64).as_secs_f64() * 1e3)
        });
        millis.into_iter().sum()
    }
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed with {}\n{}", output.status, complaint.trim_end());
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pytorchs_calls_are_charged_as_devheaps_are() {
        let mut counts = json!({});
        for (call, _) in CostModel::default().calls() {
            let pages = if ["create", "map", "set_access"].contains(&call) { 50 } else { 0 };
            counts[format!("{call}_calls")] = json!(pages);
            counts[format!("{call}_bytes")] = json!(pages * (20 << 20));
        }
        for figures in [counts, json!({ "driver_micros": 50.0 * 92.8 })] {
            assert!((Figures(figures).driver_millis().unwrap() - 4.64).abs() < 1e-9);
        }
        assert!(Figures(json!({ "driver_micros": null, "create_calls": 1 })).driver_millis().is_err());
    }
}
