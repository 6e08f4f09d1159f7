//! `multirail generate`: man pages and shell completions, made from the definitions that parse the command line.

use std::path::Path;

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::{Result, console};

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/multirail"),
    (Shell::Zsh, "zsh/site-functions/_multirail"),
    (Shell::Fish, "fish/vendor_completions.d/multirail.fish"),
];

/// Writes them under `share`, where `man` and the shells look.
pub(crate) fn run(command: Command, share: &Path) -> Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let source = format!("multirail {}", env!("CARGO_PKG_VERSION"));
    for page in [&command].into_iter().chain(command.get_subcommands()) {
        let (page, mut text) = (Man::new(page.clone()).source(&source), Vec::new());
        page.render(&mut text)?;
        write(&share.join("man/man1").join(page.get_filename()), &text)?;
    }
    for (shell, file) in COMPLETIONS {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut command, "multirail", &mut text);
        write(&share.join(file), &text)?;
    }
    Ok(())
}

fn write(path: &Path, text: &[u8]) -> Result<()> {
    let written = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, text));
    written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    console::deliver(std::io::stdout(), &format!("{}\n", path.display()))
}
