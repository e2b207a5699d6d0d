//! The passive end: serves each client on a thread and a device handle of its own.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use veroce_proto::Settings;
use veroce_proto::units::format_size;

use super::control::{self, Control, Message};
use super::side::{Role, Side};
use super::{ping_pong, stream};

const MAX_CLIENTS: u64 = 64;

/// Something of which the clients together may hold only so much.
struct Budget {
    left: AtomicU64,
}

struct Share<'a>(&'a Budget, u64);

impl Budget {
    fn take(&self, amount: u64) -> Option<Share<'_>> {
        self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount)).ok()?;
        Some(Share(self, amount))
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.left.fetch_add(self.1, Relaxed);
    }
}

/// Serves until the process is stopped. A `private` listener leaves all reporting to its one client.
pub fn serve(
    address: Option<IpAddr>,
    port: u16,
    settings: Settings,
    max_memory: u64,
    private: bool,
) -> anyhow::Result<()> {
    let socket = bind(address, port)?;
    println!("listening on {}", socket.local_addr()?);
    let (seats, memory) = (Budget { left: MAX_CLIENTS.into() }, Budget { left: max_memory.into() });
    let (settings, memory) = (&settings, &memory);
    std::thread::scope(|threads| {
        loop {
            let Ok((stream, _)) = socket.accept() else {
                // Out of descriptors, most likely, until a client leaves.
                std::thread::sleep(Duration::from_millis(50));
                continue;
            };
            let Ok(mut control) = Control::new(stream, "the client") else { continue };
            let Some(seat) = seats.take(1) else {
                let _ =
                    control.send(&Message::Error(format!("it has {MAX_CLIENTS} clients; try again later")));
                continue;
            };
            // If no thread can be had, the client sees its connection close.
            let _ = std::thread::Builder::new().spawn_scoped(threads, move || {
                let outcome = session(&mut control, settings, memory).unwrap_or_else(|error| {
                    let reason = format!("{error:#}");
                    let _ = control.send(&Message::Error(reason.clone()));
                    reason
                });
                if !private {
                    eprintln!("{}: {}", control.peer, control::printable(&outcome));
                }
                drop(seat);
            });
        }
    })
}

fn bind(address: Option<IpAddr>, port: u16) -> anyhow::Result<TcpListener> {
    let everywhere = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let addresses = address.as_ref().map_or(&everywhere[..], std::slice::from_ref);
    let candidates: Vec<_> = addresses.iter().map(|address| SocketAddr::new(*address, port)).collect();
    TcpListener::bind(&candidates[..]).map_err(|error| {
        anyhow!("cannot listen on TCP port {port}: {error}\nhelp: choose another --port, and an address of this host")
    })
}

/// Runs one test, and says how it went.
fn session(control: &mut Control, own: &Settings, memory: &Budget) -> anyhow::Result<String> {
    let Message::Request { version, test, settings } = control.receive()? else {
        return Err(control.out_of_turn());
    };
    ensure!(
        version == control::VERSION,
        "the client's version differs\nhelp: run the same version of veroce on both hosts"
    );
    test.check()?;
    let settings = control::adopt_settings(own, &settings)?;
    let needed = Side::footprint(&test, Role::Listener);
    let share = memory.take(needed).with_context(|| {
        format!(
            "the test needs {}, and {} is left\nhelp: lower --size or --qps, or raise the listener's --max-memory",
            format_size(needed),
            format_size(memory.left.load(Relaxed))
        )
    })?;

    let mut side = Side::new(&settings, control.local, &test, Role::Listener)?;
    control.send(&Message::Offer(side.offer()))?;
    let Message::Offer(offer) = control.receive()? else { return Err(control.out_of_turn()) };
    side.connect(&offer, control.peer)?;
    control.send(&Message::Start)?;
    let counts = match test.latency {
        true => ping_pong::answer(&mut side, control)?,
        false => stream::absorb(&mut side, control)?,
    };
    let (mismatch, counters) = (side.verify(&counts).err().map(|error| error.to_string()), side.counters());
    let outcome = format!("{test} by {}: {}", settings.protocol, mismatch.as_deref().unwrap_or("done"));
    // The client's next test may need this memory as soon as it has the verdict.
    drop((side, share));
    control.send(&Message::Verdict { mismatch, counters })?;
    Ok(outcome)
}
