//! What a shard does as its device closes or its process exits. It lets go of its lock whenever it waits.

use std::time::Duration;

use crate::engine::Engine;
use crate::shared::Guard;

/// How long to wait for peers to hear that their connections are over, which is five tries, and again for handshakes.
const LINGER: Duration = Duration::from_millis(350);
/// How long to wait for the packets that an impairment delays, which would otherwise die with the process.
const DRAIN: Duration = Duration::from_secs(1);
/// A reordered packet's delay starts when it is let go, which may be late.
const SLACK: Duration = Duration::from_millis(10);
const STEP: Duration = Duration::from_micros(200);
/// At exit `lock` gives up soon, and other threads may still be using the device.
const LOCK_TRIES: u32 = 32;

/// Sends what is posted or owed, acknowledges everything and ends every connection. It stops if `lock` fails.
pub(crate) fn say_farewell<'a>(lock: impl Fn() -> Option<Guard<'a>>) -> Option<Guard<'a>> {
    let mut engine = lock()?;
    engine.send_last_words();
    // Nothing repeats a lost message once we are gone.
    engine = linger(engine, &lock, LINGER, Engine::is_disconnecting)?;
    // A datagram has completed once it is sent, so its program may end while it still waits for a session.
    engine = linger(engine, &lock, LINGER, |engine| engine.resources.network.awaits_handshake())?;
    engine.resources.network.abandon_handshakes();
    // Not for the packets that are made from now on, of which there may be no end.
    let last = engine.resources.network.last_delayed(engine.clock.now() + DRAIN).map(|last| last + SLACK);
    linger(engine, &lock, DRAIN, |engine| {
        let network = &engine.resources.network;
        network.is_backlogged() || last.is_some_and(|last| network.last_delayed(last).is_some())
    })
}

/// Keeps the engine running for as long as it `is_waiting`, and at most for `patience`.
fn linger<'a>(
    mut engine: Guard<'a>,
    lock: impl Fn() -> Option<Guard<'a>>,
    patience: Duration,
    is_waiting: impl Fn(&Engine) -> bool,
) -> Option<Guard<'a>> {
    let end = engine.clock.now() + patience;
    while is_waiting(&engine) && engine.clock.now() < end {
        drop(engine);
        std::thread::sleep(STEP);
        engine = (0..LOCK_TRIES).find_map(|_| lock())?;
        engine.progress(true);
    }
    Some(engine)
}
