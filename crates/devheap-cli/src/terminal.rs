//! What people see: sizes, tables, complaints and progress.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;

use crate::status::{Failure, Result};

/// Prints the report. A reader that has gone, as `head` does, is no failure.
pub(crate) fn print(out: &mut dyn Write, report: impl Display) -> Result<()> {
    match write!(out, "{report}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::BadInput(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

/// Prints one object in plain ASCII, which reads back the same and holds nothing that a terminal would act on.
pub(crate) fn print_json(out: &mut dyn Write, object: &Value) -> Result<()> {
    let mut text = String::new();
    for unit in object.to_string().encode_utf16() {
        match unit {
            ..0x7f => text.push(char::from(unit as u8)),
            _ => text += &format!("\\u{unit:04x}"),
        }
    }
    print(out, format_args!("{text}\n"))
}

pub(crate) fn complain(text: impl Display) {
    // There is nowhere left to report a failure to print.
    let _ = writeln!(io::stderr(), "devheap: {text}");
}

/// Shows the libraries' warnings, or what `RUST_LOG` asks for, unless the process has a logger already.
pub fn log_to_stderr() {
    _ = env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn"))
        // A message may quote a driver.
        .format(|out, record| {
            writeln!(out, "[{} {}] {}", record.level(), record.target(), escaped(record.args()))
        })
        .try_init();
}

/// Text from a driver or a file, on one line and with nothing that a terminal would act on.
pub fn escaped(text: impl Display) -> String {
    text.to_string().escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
}

pub(crate) fn size(bytes: u64) -> String {
    format!("{:.2}", ByteSize(bytes).display().iec())
}

/// A time as JSON has it.
pub(crate) fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

pub(crate) fn millis(time: Duration) -> String {
    format!("{:.2} ms", time.as_secs_f64() * 1e3)
}

pub(crate) fn counted(count: u64, thing: &str) -> String {
    format!("{} {thing}{}", HumanCount(count), if count == 1 { "" } else { "s" })
}

/// The last part of a path, as text.
pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().escape_debug().to_string()
}

/// A bar on standard error that shows only on a terminal, and is wiped when it is dropped.
pub(crate) fn progress(task: impl Into<String>, len: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%").expect("the template is valid");
    ProgressBar::new(len).with_style(style).with_message(task.into()).with_finish(ProgressFinish::AndClear)
}

/// Labels, figures and remarks in three aligned columns.
#[derive(Default)]
pub(crate) struct Table(Vec<(&'static str, String, String)>);

impl Table {
    pub(crate) fn row(&mut self, label: &'static str, figure: impl Display, remark: impl Display) {
        self.0.push((label, figure.to_string(), remark.to_string()));
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let labels = self.0.iter().map(|(label, ..)| label.len()).max().unwrap_or(0);
        let figures = self.0.iter().map(|(_, figure, _)| figure.len()).max().unwrap_or(0);
        self.0.iter().try_for_each(|(label, figure, remark)| {
            writeln!(f, "{}", format!("  {label:labels$}  {figure:>figures$}  {remark}").trim_end())
        })
    }
}
