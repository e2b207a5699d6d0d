//! `veroce manual` and `veroce completions`: both are made from the command line's own definition.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write the manual pages: veroce.1, and one for each command
    Manual {
        /// Where to write them, such as ~/.local/share/man/man1
        #[arg(value_hint = clap::ValueHint::DirPath)]
        directory: PathBuf,
    },
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(veroce completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut cli = crate::Cli::command();
        match self {
            Self::Manual { directory } => std::fs::create_dir_all(&directory)
                .and_then(|()| clap_mangen::generate_to(cli, &directory))
                .with_context(|| format!("cannot write the manual to {}", directory.display()))?,
            Self::Completions { shell } => {
                // The generator panics if a write fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut cli, "veroce", &mut script);
                io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
