//! What the control socket does to a running engine.

use std::collections::BTreeMap;

use veroce_wire::Qpn;

use super::report::named;
use super::{DeviceReport, QpReport};
use crate::shared::Shared;
use crate::{DeviceCounters, Error, NetCounters};

pub(super) fn report(device: &Shared) -> Result<DeviceReport, Error> {
    let first = device.lock()?;
    let (mut report, later) = (DeviceReport::new(&first.interface, &first.settings), first.kin.later.clone());
    drop(first);
    for shard in std::iter::once(device).chain(later.iter().map(|shard| &**shard)) {
        add_shard(&mut report, shard)?;
    }
    report.qps.sort_by_key(|qp| qp.qpn);
    report.pid = std::process::id();
    report.command = std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().to_owned();
    Ok(report)
}

fn add_shard(report: &mut DeviceReport, shard: &Shared) -> Result<(), Error> {
    /// The datapath waits while the lock is held, so thousands of QPs are read a few at a time.
    const QPS_AT_ONCE: usize = 32;
    let engine = shard.lock()?;
    add(&mut report.counters, counters(engine.counters, engine.resources.network.counters()));
    let mut totals = engine.departed;
    engine.endpoint.qps().for_each(|(_, qp)| totals += qp.counters());
    let keys: Vec<_> = engine.endpoint.qps().map(|(key, _)| key).collect();
    drop(engine);
    add(&mut report.totals, named(totals.iter()));
    for keys in keys.chunks(QPS_AT_ONCE) {
        let engine = shard.lock_politely()?;
        let (now, endpoint) = (engine.clock.now(), &engine.endpoint);
        let keys = keys.iter().copied().filter(|key| endpoint.contains(*key));
        report.qps.extend(keys.map(|key| {
            let has_ring = endpoint.attached(key).attached.ring.is_some();
            QpReport::new(endpoint.qp(key), &endpoint.congestion(now, key), has_ring)
        }));
    }
    Ok(())
}

fn add(sums: &mut BTreeMap<String, u64>, more: BTreeMap<String, u64>) {
    more.into_iter().for_each(|(name, value)| *sums.entry(name).or_default() += value);
}

/// Says how many QPs took the changes.
pub(super) fn change(device: &Shared, qp: Option<Qpn>, changes: &[(String, String)]) -> Result<usize, Error> {
    device.lock()?.configure_device(qp, changes)
}

fn counters(device: DeviceCounters, network: NetCounters) -> BTreeMap<String, u64> {
    let DeviceCounters { dropped_icrc, dropped_malformed, dropped_no_qp } = device;
    let drops = [
        ("dropped_icrc", dropped_icrc),
        ("dropped_malformed", dropped_malformed),
        ("dropped_no_qp", dropped_no_qp),
    ];
    named(drops.into_iter().chain(network.iter()))
}
