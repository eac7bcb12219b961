//! Writes a program's man pages and completions from its command line's definition. It is a
//! program of its own so that the shipped ones carry no generator.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory, Parser};
use clap_complete::Shell;
use clap_mangen::Man;

#[derive(Parser)]
struct Arguments {
    /// certmine or certmine-agent
    program: String,
    /// The directory that becomes /usr/share
    share: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { program, share } = Arguments::parse();
    let mut command = [certmine_master::cli::Cli::command(), certmine_agent::cli::Cli::command()]
        .into_iter()
        .find(|command| command.get_name() == program)
        .with_context(|| format!("there is no program {program}"))?
        .disable_help_subcommand(true);
    command.build();
    // The pages of `certmine agent` have the name certmine-agent too.
    let section = if program == "certmine" { "1" } else { "8" };
    write_pages(&command, section, &share.join(format!("man/man{section}")))?;

    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{program}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{program}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{program}")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &program, &mut script);
        write(&share.join(path), &script)?;
    }
    Ok(())
}

/// One page for the command, and one for each beneath it.
fn write_pages(command: &Command, section: &str, dir: &Path) -> Result<()> {
    let man = Man::new(command.clone().after_help(None::<&str>))
        .section(section)
        .source(concat!("certmine ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render(&mut page)?;
    // The generator would run the lines of the examples together.
    if let Some(examples) = command.get_after_help() {
        let lines = examples.to_string().replace('\\', r"\e").replace('-', r"\-");
        let lines = lines.replace('\'', r"\(aq").replace('\n', "\n\\&");
        page.extend(format!(".SH NOTES\n.nf\n\\&{lines}\n.fi\n").bytes());
    }
    write(&dir.join(man.get_filename()), &page)?;
    command
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .try_for_each(|command| write_pages(command, section, dir))
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
