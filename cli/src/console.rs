//! Writing to stdout and stderr, neither of which may still have a reader.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::LazyLock;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::Result;

/// Draws on stderr, and only if that is a terminal. It is global because a plugin's log callback has no context.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes a command's result. A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn deliver(mut output: impl Write, text: &str) -> Result<()> {
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the output: {error}").into()),
        _ => Ok(()),
    }
}

/// Writes a line to stderr, in one piece so that the lines of two processes do not mix.
pub(crate) fn note(message: impl Display) {
    let line = format!("multirail: {}\n", harmless(&message.to_string()));
    // There is nowhere left to report a failure.
    let _ = BARS.suspend(|| io::stderr().write_all(line.as_bytes()));
}

/// `text`, which may come from a plugin or another host, without anything that a terminal would act on.
pub(crate) fn harmless(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// A bar that disappears when it is dropped.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").expect("the template is valid");
    BARS.add(ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::AndClear))
}

/// Which edge the cells of a table share.
#[derive(Clone, Copy)]
pub(crate) enum Align {
    Left,
    Right,
}

/// Lays `rows` out in columns.
pub(crate) fn table<const N: usize>(rows: &[[String; N]], align: Align) -> String {
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let pad = |(cell, width): (&String, usize)| match align {
        Align::Left => format!("{cell:<width$}"),
        Align::Right => format!("{cell:>width$}"),
    };
    let line = |row: &[String; N]| row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}
