//! `veroce stat`.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant, SystemTime};

use serde_json::json;
use veroce_proto::units::parse_duration;

use super::{Selection, Survey, prometheus, tables};

#[derive(clap::Args)]
pub struct Stat {
    #[command(flatten)]
    selection: Selection,
    /// List the paths however many there are
    #[arg(long)]
    paths: bool,
    /// Repeat until interrupted, and show throughput [default: 1s]
    #[arg(long, short, value_name = "INTERVAL", num_args = 0..=1, default_missing_value = "1s", value_parser = parse_interval)]
    watch: Option<Duration>,
    /// Write one JSON object, or with --watch one a line
    #[arg(long)]
    json: bool,
    /// Write Prometheus text
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

impl Stat {
    pub fn run(&self) -> anyhow::Result<()> {
        let mut out = std::io::stdout().lock();
        let mut earlier: Option<(Survey, Instant)> = None;
        loop {
            let (survey, now) = (self.selection.survey()?, Instant::now());
            let text = if self.json {
                let devices: Vec<_> = survey.reports().collect();
                let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
                let silent = &survey.silent;
                format!(
                    "{}\n",
                    json!({ "version": 1, "unix_seconds": time, "devices": devices, "silent": silent })
                )
            } else if self.prometheus {
                prometheus::render(&survey)
            } else {
                const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
                let start = match (self.watch, &earlier) {
                    (Some(_), _) if out.is_terminal() => CLEAR_SCREEN,
                    (_, Some(_)) => "\n",
                    _ => "",
                };
                let earlier = earlier.as_ref().map(|(survey, then)| (survey, now - *then));
                start.to_owned() + &tables::render(&survey, earlier, self.paths)
            };
            out.write_all(text.as_bytes())?;
            out.flush()?;
            let Some(interval) = self.watch else { return Ok(()) };
            earlier = Some((survey, now));
            std::thread::sleep(interval);
        }
    }
}

/// A bare number is in seconds, as for watch(1).
fn parse_interval(text: &str) -> Result<Duration, String> {
    let with_unit = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.to_owned() };
    match parse_duration(&with_unit) {
        Ok(interval) if interval < Duration::from_millis(10) => Err("the least interval is 10ms".to_owned()),
        outcome => outcome.map_err(|error| error.to_string()),
    }
}
