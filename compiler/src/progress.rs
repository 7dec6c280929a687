//! Progress bars on stderr. They vanish when dropped, and draw nothing unless it is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub fn steps(label: &str, total: usize) -> ProgressBar {
    bar(label, total as u64, "{percent:>3}% {eta}")
}

pub fn bytes(label: &str, total: u64) -> ProgressBar {
    bar(label, total, "{bytes}/{total_bytes} {bytes_per_sec} {eta}")
}

fn bar(label: &str, total: u64, figures: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg:24!}} [{{bar:30}}] {figures}"))
        .expect("a valid template");
    let bar = ProgressBar::new(total).with_style(style.progress_chars("=> "));
    bar.with_message(label.to_string()).with_finish(ProgressFinish::AndClear)
}
