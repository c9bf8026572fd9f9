//! The program on stand-in drivers, from a folder that holds nothing but itself.

use std::process::Command;
use std::{env, fs};

use devheap_standin::Library;
use tempfile::TempDir;

struct Run {
    status: Option<i32>,
    log: String,
    report: Option<String>,
}

fn gpu_check(options: &str, standin_settings: &str) -> Run {
    gpu_check_with(options, |command| {
        command.envs(Some(("DEVHEAP_STANDIN", standin_settings)).filter(|(_, settings)| !settings.is_empty()))
    })
}

fn gpu_check_with(options: &str, adjust: impl FnOnce(&mut Command) -> &mut Command) -> Run {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let program = folder.path().join("gpu-check");
    fs::hard_link(env!("CARGO_BIN_EXE_gpu-check"), &program).unwrap();
    let mut command = Command::new(program);
    command
        .args(options.split_whitespace())
        .current_dir(&folder)
        .env_clear()
        .env(
            "LD_LIBRARY_PATH",
            env::join_paths([Library::Cuda, Library::Xre4].map(Library::directory)).unwrap(),
        )
        .env("VK_ICD_FILENAMES", folder.path().join("none.json"));
    let output = adjust(&mut command).output().unwrap();
    let report = fs::read_to_string(folder.path().join("gpu-check.md")).ok();
    Run { status: output.status.code(), log: String::from_utf8(output.stderr).unwrap(), report }
}

#[track_caller]
fn assert_reports(run: Run, status: i32, phrases: &[&str]) {
    assert_eq!(run.status, Some(status), "{}", run.log);
    let report = run.report.unwrap();
    for phrase in phrases {
        assert!(report.contains(phrase), "no {phrase:?} in\n{report}");
    }
}

#[test]
fn a_stand_in_is_refused_outside_a_rehearsal() {
    for options in ["", "--device cuda:0", "--device host", "--rehearse --device cuda:2"] {
        let Run { status, log, report } = gpu_check(options, "");
        assert_eq!((status, report), (Some(2), None), "{log}");
        assert!(
            log.contains("real device") && (log.contains("not a GPU") || options.contains("rehearse")),
            "{log}"
        );
    }
}

#[test]
fn a_rehearsal_runs_every_check_and_says_what_it_is() {
    let phrases = [
        "# devheap gpu-check: REHEARSAL",
        "## cuda:1: CUDA stand-in 1",
        "## xpu:0: ",
        "not a GPU",
        "Driver version ",
        "| conformance | passed |",
        "| replay | passed |",
        "| offload | passed |",
        "as fast as cuMemAllocAsync; the target of 5 is not judged",
        "| Create a page of 2.0 MiB |",
        "| Unmap a page of 2.0 MiB |",
        "| mapping | skipped |",
        "| pytorch | skipped | devheap serves PyTorch only on CUDA devices |",
        "- vulkan: ",
    ];
    assert_reports(gpu_check("--rehearse --quick --device cuda:1 --device xpu:0", ""), 0, &phrases);
}

#[test]
fn a_failing_check_hides_no_other() {
    // Only the replay makes this many calls.
    let options = "--rehearse --quick --device cuda --check replay --check mapping";
    let phrases = ["1 check FAILED", "| replay | FAILED |", "the device is lost", "| mapping | measured |"];
    assert_reports(gpu_check(options, "fail_call=5000:719"), 1, &phrases);
}

#[test]
fn a_check_that_hangs_is_stopped() {
    let options = "--rehearse --quick --device cuda --check replay --time-limit 1";
    let run = gpu_check(options, "latency_us=3600000000");
    assert_reports(run, 1, &["| replay | FAILED | stopped at the time limit of 1s |"]);
}

#[test]
fn the_pytorch_check_is_skipped_with_no_python_and_fails_with_a_broken_one() {
    let run = |python| gpu_check(&format!("--rehearse --device cuda --check pytorch --python {python}"), "");
    assert_reports(run("./absent"), 0, &["| pytorch | skipped | there is no ./absent; see --python |"]);
    assert_reports(run("/bin/false"), 1, &["| pytorch | FAILED | training with the default allocator ended"]);
}

#[test]
#[ignore = "needs PyTorch: `cargo xtask test --pytorch` runs it"]
fn pytorch_trains_under_each_allocator_and_nothing_is_judged() {
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("{name} is not set"));
    let run = gpu_check_with("--rehearse --quick --device cuda:1 --check pytorch", |command| {
        command
            .arg("--python")
            .arg(variable("DEVHEAP_PYTORCH_PYTHON"))
            .env("PYTHONPATH", variable("PYTHONPATH"))
            .env("LD_PRELOAD", Library::Cuda.path())
            .env("LD_LIBRARY_PATH", devheap_standin::pytorch_directory())
    });
    let phrases = ["| pytorch | measured |", "not a GPU's figures", "| devheap: peak reserved |"];
    assert_reports(run, 0, &phrases);
}
