//! A survey in Prometheus's text format.

use std::collections::BTreeMap;

use veroce_device::control::{PathReport, QpReport};

use super::Survey;

/// The samples of each metric, which the format wants together.
#[derive(Default)]
struct Metrics(BTreeMap<String, String>);

pub fn render(survey: &Survey) -> String {
    let mut metrics = Metrics::default();
    metrics.add("silent_processes", "", Some(survey.silent.len() as f64));
    let mut seen = BTreeMap::new();
    for device in survey.reports() {
        let mut labels = format!("{},{}", label("pid", device.pid), label("device", &device.device));
        // A process may open one device twice, and no two samples may have the same labels.
        let opening = seen.entry(labels.clone()).and_modify(|count| *count += 1).or_insert(1);
        if *opening > 1 {
            labels += &format!(",{}", label("opening", opening));
        }
        let about = [labels.clone(), label("command", &device.command), label("netdev", &device.netdev)];
        metrics.add("device_info", &about.join(","), Some(1.0));
        metrics.add_counters("device", &labels, &device.counters);
        metrics.add_counters("transport", &labels, &device.totals);
        for qp in &device.qps {
            metrics.add_qp(&format!("{labels},{}", label("qp", format!("{:#08x}", qp.qpn))), qp);
        }
    }
    let family = |(name, samples): (&String, &String)| {
        format!("# TYPE {name} {}\n{samples}", if name.ends_with("_total") { "counter" } else { "gauge" })
    };
    metrics.0.iter().map(family).collect()
}

impl Metrics {
    fn add_qp(&mut self, labels: &str, qp: &QpReport) {
        let peer = qp.peer.map(|peer| peer.to_string()).unwrap_or_default();
        let about = [
            ("service", &qp.service),
            ("protocol", &qp.protocol),
            ("state", &qp.state),
            ("peer", &peer),
            ("cc", &qp.cc),
        ];
        let about = about.map(|(name, value)| label(name, value)).join(",");
        self.add("qp_info", &format!("{labels},{about}"), Some(1.0));
        self.add("qp_in_flight_bytes", labels, Some(qp.in_flight_bytes as f64));
        self.add_pace("qp", labels, qp.window_bytes, qp.rate_bps, qp.rtt_us);
        self.add_counters("qp", labels, &qp.counters);
        for path in &qp.paths {
            self.add_path(&format!("{labels},{}", label("path", path.port)), path);
        }
    }

    fn add_path(&mut self, labels: &str, path: &PathReport) {
        self.add("path_info", &format!("{labels},{}", label("state", &path.state)), Some(1.0));
        self.add_pace("path", labels, path.window_bytes, path.rate_bps, path.rtt_us);
        self.add("path_network_rtt_seconds", labels, path.network_rtt_us.map(seconds));
        self.add("path_host_delay_seconds", labels, path.host_delay_us.map(seconds));
        self.add("path_packets_sent_total", labels, Some(path.packets_sent as f64));
        self.add("path_packets_lost_total", labels, Some(path.packets_lost as f64));
        self.add("path_marks_total", labels, Some(path.marks as f64));
    }

    fn add_pace(
        &mut self,
        of: &str,
        labels: &str,
        window: Option<u64>,
        bps: Option<u64>,
        rtt_us: Option<f64>,
    ) {
        self.add(&format!("{of}_window_bytes"), labels, window.map(|bytes| bytes as f64));
        self.add(&format!("{of}_rate_bytes_per_second"), labels, bps.map(|bps| bps as f64 / 8.0));
        self.add(&format!("{of}_rtt_seconds"), labels, rtt_us.map(seconds));
    }

    fn add_counters(&mut self, of: &str, labels: &str, counters: &BTreeMap<String, u64>) {
        for (name, &count) in counters {
            let (name, labels) = match name.strip_prefix("dropped_") {
                Some(reason) => ("dropped", format!("{labels},{}", label("reason", reason))),
                None => (name.as_str(), labels.to_owned()),
            };
            self.add(&format!("{of}_{name}_total"), &labels, Some(count as f64));
        }
    }

    fn add(&mut self, name: &str, labels: &str, value: Option<f64>) {
        let Some(value) = value else { return };
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        *self.0.entry(format!("veroce_{name}")).or_default() += &format!("veroce_{name}{labels} {value}\n");
    }
}

fn label(name: &str, value: impl ToString) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

fn seconds(microseconds: f64) -> f64 {
    (microseconds * 1e3).round() / 1e9
}
