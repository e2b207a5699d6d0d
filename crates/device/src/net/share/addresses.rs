//! How a process comes to receive on an address: on sockets of its group's, or else as another user's guest.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{MsgFlags, recv};

use super::attachment::START_TIME;
use super::connection::{Connection, Message};
use super::lock_file::LockFile;
use super::relay::Relay;
use super::socket_store::{Listener, SocketStore};
use super::{Group, JOIN_TIMEOUT, RETRY_PAUSE, guest_ports, unix};
use crate::net::{Descriptor, NetError, ports};

/// How long the last process of an earlier group may take to let go of the ports.
const HANDOVER: Duration = Duration::from_secs(2);
/// Once the device is open, a failure is tried again after this at first, and at last after that.
const RELISTEN: std::ops::RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(2);

impl Group {
    /// Receives on exactly these addresses from now on, and gives our sockets on those that are new.
    ///
    /// The first call waits, and fails unless all can be had. Later ones leave what fails to [`Self::must_listen`].
    pub(in crate::net) fn listen(&mut self, addresses: &[IpAddr]) -> Result<Vec<Listener>, NetError> {
        let (start, before) = (Instant::now(), self.held.clone());
        self.held.retain(|address| addresses.contains(address));
        self.guest_addresses.retain(|address| addresses.contains(address));
        for relay in &mut self.relays {
            relay.retain(|address| addresses.contains(address) && !self.held.contains(address));
        }
        let mut listeners = Vec::new();
        let outcome = loop {
            let outcome = self.try_listen(addresses, &mut listeners);
            let patience = match outcome {
                _ if self.is_open => break outcome,
                Err(NetError::Unanswered { .. }) => JOIN_TIMEOUT,
                Err(NetError::PortInUse { address })
                    if ports::UdpPorts::read().holder(address).is_some_and(|it| it.is_wildcard) =>
                {
                    break outcome;
                }
                Err(
                    NetError::PortInUse { .. } | NetError::OtherUser { .. } | NetError::OlderRelease { .. },
                ) => HANDOVER,
                Err(NetError::System { ref cause, .. })
                    if cause.kind() == io::ErrorKind::PermissionDenied =>
                {
                    HANDOVER
                }
                _ => break outcome,
            };
            if start.elapsed() > patience {
                break outcome;
            }
            std::thread::sleep(RETRY_PAUSE);
        };
        if !self.is_open {
            outcome?;
            self.await_stand_in()
                .map_err(NetError::cannot("start the process that stands in for the kernel"))?;
            return if self.is_open { Ok(listeners) } else { Err(self.unanswered()) };
        }
        if self.held != before {
            self.attachment.send(&Message::Addresses(self.held.clone()));
        }
        let pause = self.relisten_pause.map_or(*RELISTEN.start(), |pause| (pause * 2).min(*RELISTEN.end()));
        self.relisten_pause = outcome.is_err().then_some(pause);
        (self.relisten_at, self.udp_ports) = (None, ports::UdpPorts::default());
        Ok(listeners)
    }

    /// Whether packets to this address reach us.
    pub fn receives_on(&self, address: IpAddr) -> bool {
        self.shares_ports_on(address) && !self.lacks_guest_ports(address)
    }

    fn has_guest_slot(&self) -> bool {
        guest_ports::SLOTS.contains(&self.slot)
    }

    fn lacks_guest_ports(&self, address: IpAddr) -> bool {
        self.has_guest_slot() && !self.guest_addresses.contains(&address)
    }

    fn shares_ports_on(&self, address: IpAddr) -> bool {
        self.held.contains(&address) || self.relays.iter().any(|relay| relay.serves(address))
    }

    fn try_listen(&mut self, addresses: &[IpAddr], listeners: &mut Vec<Listener>) -> Result<(), NetError> {
        let mut outcome = Ok(());
        for &address in addresses {
            if self.lacks_guest_ports(address) {
                let bound = guest_ports::bind(self.slot, address, self.attachment.names.link);
                self.guest_addresses.extend(bound.is_ok().then_some(address));
                outcome = outcome.and(bound.map(|sockets| listeners.extend(sockets)));
            }
        }
        self.share_ports(addresses, listeners).and(outcome)
    }

    /// Has what comes to ports 4791 and 4794 for our slot reach us.
    fn share_ports(&mut self, addresses: &[IpAddr], listeners: &mut Vec<Listener>) -> Result<(), NetError> {
        let missing: Vec<_> =
            addresses.iter().copied().filter(|&address| !self.shares_ports_on(address)).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let taken = match self.acquire(&missing, listeners) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Err(self.unanswered()),
            Err(error) => {
                if error.kind() == io::ErrorKind::PermissionDenied {
                    self.attachment.send(&Message::Provide(missing));
                }
                return Err(NetError::cannot("open a UDP socket")(error));
            }
            Ok(taken) => taken,
        };
        taken.into_iter().map(|port| self.visit(port)).fold(Ok(()), Result::and)
    }

    /// Takes our sockets on those of these addresses that the group can have, and gives the ports that others have.
    fn acquire(
        &mut self,
        addresses: &[IpAddr],
        listeners: &mut Vec<Listener>,
    ) -> io::Result<Vec<SocketAddr>> {
        let store = self.attachment.handle.contents()?.store;
        let lock = self.slots.try_lock_store()?.ok_or(io::ErrorKind::WouldBlock)?;
        let mut store = SocketStore::open(&store, lock, self.attachment.names.link, self.attachment.owner)?;
        let (mut ours, mut taken) = (Vec::new(), Vec::new());
        for &address in addresses {
            store.acquire(address)?.map_or_else(|port| taken.push(port), |()| ours.push(address));
        }
        for listener in store.listeners(self.slot, &ours)? {
            // What is waiting was meant for the slot's last owner. The bound keeps a flood from holding us here.
            let discard = |_: &u32| recv(listener.socket.as_raw_fd(), &mut [], MsgFlags::empty()).is_ok();
            (0..1 << 16).take_while(discard).count();
            listeners.push(listener);
        }
        self.held.extend(ours);
        Ok(taken)
    }

    /// Becomes the guest of the user who has this port.
    fn visit(&mut self, port: SocketAddr) -> Result<(), NetError> {
        // Once the device is open its lock is held here, and the tables are given for the next try.
        let holder =
            if self.is_open { self.udp_ports.holder(port) } else { ports::UdpPorts::read().holder(port) };
        // The kernel's own sockets, such as Soft-RoCE's, are on the wildcard address.
        let Some(ports::Holder { uid, is_wildcard: false }) = holder else {
            return Err(NetError::PortInUse { address: port });
        };
        if uid != self.attachment.owner && self.ask_relay(uid, port.ip()).is_ok() {
            Ok(())
        } else if self.attachment.names.has_version_1(uid) {
            Err(NetError::OlderRelease { address: port, uid })
        } else if uid != self.attachment.owner {
            Err(NetError::OtherUser { address: port, uid })
        } else {
            Err(NetError::PortInUse { address: port })
        }
    }

    fn ask_relay(&mut self, uid: u32, address: IpAddr) -> io::Result<()> {
        let known = self.relays.iter().position(|relay| relay.uid == uid);
        let mut relay = match known {
            Some(index) => self.relays.swap_remove(index),
            None => {
                let connection = Connection::new(unix::connect_to(&self.attachment.names.group(uid)?)?);
                if unix::peer_uid(&connection.socket)? != uid {
                    return Err(io::ErrorKind::PermissionDenied.into());
                }
                connection.send_with(&Message::Attach { slot: self.slot }, &[])?;
                self.watch(&connection)?;
                Relay::new(uid, connection)
            }
        };
        relay.add(address);
        // Once the device is open its lock is held here, and `collect` takes the answer.
        if !self.is_open {
            match relay.connection.await_descriptor(HANDOVER) {
                Ok(Some(table)) => self.ports.add_file(uid, LockFile::open(&table)?),
                failure => {
                    self.unwatch(&relay.connection);
                    return Err(failure.err().unwrap_or(io::ErrorKind::TimedOut.into()));
                }
            }
            relay.on_ready();
        }
        let outcome = if relay.serves(address) { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) };
        self.relays.push(relay);
        outcome
    }

    /// A relay has answered, perhaps with its port table.
    pub(super) fn on_relay_ready(
        &mut self,
        now: veroce_proto::Instant,
        index: usize,
        table: Option<Descriptor>,
    ) {
        let relay = &mut self.relays[index];
        relay.on_ready();
        if let Some(Ok(table)) = table.as_ref().map(LockFile::open) {
            self.ports.add_file(relay.uid, table);
        }
        // If it refuses what it is asked next, the tries must still slow down.
        if !relay.awaits_ready() {
            self.relisten_pause.get_or_insert(RETRY_PAUSE);
            self.relisten_at = Some(now);
        }
    }

    /// Waits until a stand-in has our addresses, so that from the first request on none is lost.
    fn await_stand_in(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + JOIN_TIMEOUT;
        self.attachment.send(&Message::Addresses(self.held.clone()));
        while !self.is_open && Instant::now() < deadline {
            match self.attachment.connection.as_ref().map(|it| it.await_descriptor(START_TIME)) {
                Some(Ok(Some(_))) => self.is_open = true,
                Some(Ok(None)) => self.attachment.ensure_stand_in(&self.slots, self.is_open)?,
                Some(Err(error)) if error.raw_os_error() == Some(libc::EMFILE) => return Err(error),
                _ => self.reattach()?,
            }
        }
        self.attachment.confirm();
        Ok(())
    }

    fn unanswered(&self) -> NetError {
        NetError::Unanswered { netdev: self.netdev.clone() }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

    use super::*;
    use crate::net::{Inbox, tests::Host};

    #[test]
    fn an_open_guest_takes_a_relays_answer_whenever_it_comes() {
        let (host, now) = (Host::new(), veroce_proto::Instant::ZERO);
        let group = &mut host.join().unwrap().group;
        let (ours, theirs) =
            socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_NONBLOCK).unwrap();
        let [ours, mut theirs] = [ours, theirs].map(|socket| Connection::new(Descriptor::new(socket)));
        let (uid, mut inbox) = (group.attachment.owner + 1, Inbox::new().unwrap());
        group.relays.push(Relay::new(uid, ours));
        let addresses = [IpAddr::from([127, 0, 9, 1]), IpAddr::from([127, 0, 9, 2])];
        assert!(addresses.iter().all(|address| group.ask_relay(uid, *address).is_err()));
        for count in 1..=2 {
            assert!(!group.receives_on(addresses[count - 1]) && !group.must_listen(now));
            let mut buffer = [0; 64];
            let asked = theirs.receive(&mut buffer).unwrap();
            assert!(matches!(asked, Some((Message::Addresses(list), _)) if list == addresses[..count]));
            theirs.send(&Message::Ready);
            group.collect(now, &mut inbox);
            assert!(group.receives_on(addresses[count - 1]));
        }
        assert!(group.must_listen(now));
    }
}
