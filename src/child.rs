//! A second `veroce` process that cannot outlive this one, however this one ends.

use std::io::{BufRead, BufReader, Lines, Read};
use std::process::{ChildStdout, Command, Stdio};

use anyhow::Context;
use nix::unistd::Pid;

/// Killed when dropped.
pub struct Child(std::process::Child);

impl Child {
    /// Runs this program with `arguments`, which must make it call [`exit_with_parent`]. Also gives what it prints.
    pub fn start<'a>(
        arguments: impl IntoIterator<Item = &'a str>,
    ) -> anyhow::Result<(Self, Lines<BufReader<ChildStdout>>)> {
        let started = std::env::current_exe().and_then(|program| {
            Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
        });
        let mut child = Self(started.context("cannot start a second process")?);
        let output = child.0.stdout.take().context("the second process has no output")?;
        Ok((child, BufReader::new(output).lines()))
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id().cast_signed())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Ends this process when its standard input closes, as the kernel makes it when the parent dies.
pub fn exit_with_parent() {
    std::thread::spawn(|| {
        while std::io::stdin().read(&mut [0; 64]).is_ok_and(|len| len > 0) {}
        std::process::exit(0)
    });
}
