//! Results on stdout; errors and progress on stderr. A closed stream never causes a panic.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// An error here is only ever shown, so it is its message.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// For `map_err`: says what could not be done to which file.
pub fn cannot<'a, E: Display>(action: &'a str, path: &'a Path) -> impl Fn(E) -> String + 'a {
    move |cause| format!("cannot {action} {}: {cause}", path.display())
}

pub fn print(text: impl Display) -> Result {
    Ok(writeln!(io::stdout(), "{text}").map_err(cannot("write to", Path::new("stdout")))?)
}

pub fn note(text: impl Display) {
    // One write, since the ranks of a benchmark share the stream.
    _ = io::stderr().write_all(format!("batch-transport: {text}\n").as_bytes());
}

pub fn exit_code(outcome: Result) -> ExitCode {
    outcome.map_err(note).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// A bar that shows only on a terminal, and is wiped when dropped.
fn bar(label: impl Display, len: u64, counts: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} {{wide_bar}} {counts}"));
    ProgressBar::new(len)
        .with_style(style.expect("a valid template"))
        .with_message(label.to_string())
        .with_finish(ProgressFinish::AndClear)
}

pub fn byte_bar(label: impl Display, len: u64) -> ProgressBar {
    bar(label, len, "{bytes}/{total_bytes} {bytes_per_sec} {eta}")
}

pub fn count_bar(label: impl Display, len: u64) -> ProgressBar {
    bar(label, len, "{pos}/{len}")
}
