//! Records packets as the Ethernet frames that they are on the wire.
//!
//! Each process has a file to itself: in a shared one, a packet between two of them would look duplicated,
//! and a killed writer could leave half a record in the middle.

use std::fs::{File, TryLockError};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use veroce_wire::icrc::Icrc;

use super::frame::{self, Ethernet};
use super::{Datagram, Descriptor, Interface, NetError};
use crate::after_unlock::{self, Key};

const NANOSECOND_MAGIC: u32 = 0xA1B2_3C4D;
const SNAP_LEN: u32 = 262_144;
const ETHERNET: u32 = 1;

struct Sink {
    setting: PathBuf,
    process: u32,
    /// Writers take turns, since a pipe would interleave them.
    file: Mutex<Descriptor>,
    /// The records that wait for a thread to let go of its shard, and how many datagrams they are.
    unwritten: Mutex<(Vec<u8>, u64)>,
    /// Datagrams that could not be written.
    failures: AtomicU64,
}

impl Sink {
    fn write(&self) {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let (records, count) =
            std::mem::take(&mut *self.unwritten.lock().unwrap_or_else(PoisonError::into_inner));
        if write_all(&file, &records).is_err() {
            self.failures.fetch_add(count, Relaxed);
        }
    }
}

/// Never closed, so that a program which opens a device twice does not start its file again.
static SINKS: Mutex<Vec<Arc<Sink>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Sent,
    Received,
}

pub(super) struct Recorder {
    sink: Arc<Sink>,
    mac: [u8; 6],
}

impl Recorder {
    pub fn open(path: &Path, interface: &Interface) -> Result<Self, NetError> {
        let (mut sinks, process) = (SINKS.lock().unwrap_or_else(PoisonError::into_inner), std::process::id());
        let sink = match sinks.iter().find(|it| it.setting == path && it.process == process) {
            Some(sink) => Arc::clone(sink),
            None => {
                let file =
                    create(path).map_err(|cause| NetError::Capture { path: path.to_owned(), cause })?;
                let sink = Arc::new(Sink {
                    setting: path.to_owned(),
                    process,
                    file: Mutex::new(file),
                    unwritten: Mutex::default(),
                    failures: AtomicU64::new(0),
                });
                sinks.push(Arc::clone(&sink));
                sink
            }
        };
        Ok(Self { sink, mac: interface.mac() })
    }

    /// The datagrams that could not be written.
    pub fn failures(&self) -> u64 {
        self.sink.failures.load(Relaxed)
    }

    /// Has the calling thread write all that has been recorded, once it holds no shard.
    pub fn write_soon(&self) {
        let sink = Arc::clone(&self.sink);
        after_unlock::schedule(Some(Key::Capture(Arc::as_ptr(&sink).addr())), move || sink.write());
    }

    pub fn record(&mut self, direction: Direction, datagram: &Datagram<'_>, link: Option<Ethernet>) {
        let envelope = &datagram.envelope;
        let is_exact = link.is_some();
        let link = link.unwrap_or(match direction {
            Direction::Sent => {
                Ethernet { source: self.mac, destination: stand_in(envelope.destination), tag: None }
            }
            Direction::Received => {
                Ethernet { source: stand_in(envelope.source), destination: self.mac, tag: None }
            }
        });
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut unwritten = self.sink.unwritten.lock().unwrap_or_else(PoisonError::into_inner);
        for (index, packet) in datagram.bytes.chunks(datagram.segment_len).enumerate() {
            let guess = datagram.ipv4_id.unwrap_or(0).wrapping_add(index as u16);
            // A socket does not show the IPv4 ID, but the ICRC of an undamaged packet gives it away.
            let solve = || Icrc::new(envelope, packet.len()).solve_id(guess, packet).unwrap_or(guess);
            let id = if datagram.ipv4_id.is_none() && envelope.is_ipv4() { solve() } else { guess };
            let mut headers = [0; frame::MAX_HEADERS_LEN];
            let headers = link.encode(envelope, packet.len(), id, &mut headers);
            if !is_exact && !envelope.is_ipv4() && envelope.protocol.udp_port().is_some() {
                frame::fill_udp6_checksum(headers, packet);
            }
            let len = (headers.len() + packet.len()) as u32;
            let record = [time.as_secs() as u32, time.subsec_nanos(), len, len].map(u32::to_le_bytes);
            for part in [record.as_flattened(), headers, packet] {
                unwritten.0.extend_from_slice(part);
            }
        }
        unwritten.1 += 1;
        drop(unwritten);
        self.write_soon();
    }
}

/// Starts `path`, or if another process is writing that, the first free of `name.2.pcap`, `name.3.pcap`...
fn create(path: &Path) -> io::Result<Descriptor> {
    let (mut candidate, mut number) = (path.to_owned(), 1);
    let file = loop {
        let file = File::options().append(true).create(true).open(&candidate)?;
        if !matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            break file;
        }
        number += 1;
        candidate = path.with_extension(match path.extension() {
            Some(extension) => format!("{number}.{}", extension.display()),
            None => number.to_string(),
        });
    };
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    let file = Descriptor::new(file);
    let version_2_4 = 2 | 4 << 16;
    write_all(
        &file,
        [NANOSECOND_MAGIC, version_2_4, 0, 0, SNAP_LEN, ETHERNET].map(u32::to_le_bytes).as_flattened(),
    )?;
    Ok(file)
}

fn write_all(file: &Descriptor, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(file, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(nix::errno::Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// A socket does not show the peer's Ethernet address, so it gets a local one made from its IP address.
fn stand_in(address: IpAddr) -> [u8; 6] {
    let [.., a, b, c, d] = super::gid(address);
    [2, 0, a, b, c, d]
}
