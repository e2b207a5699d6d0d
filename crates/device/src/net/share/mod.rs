//! One user's processes on one interface share ports 4791 and 4794, with no daemon.
//!
//! Each process has a *slot*, the top byte of its QP numbers, and the kernel [steers](steering) packets to
//! that slot's sockets. The sockets live in the [vault], so they outlast any one process, and a newcomer
//! reuses a dead one's. It gets the [keyring] at the [door], and its slot and services from the [ledger].
//! What the kernel cannot steer is passed on through a [mailbox].

mod door;
mod keyring;
mod ledger;
mod local;
mod mailbox;
mod steering;
mod vault;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::socket::{MsgFlags, recv};
use veroce_proto::Instant;

use self::keyring::{Keyring, Keys};
use self::ledger::Ledger;
pub(crate) use self::ledger::ServiceClaim;
use self::local::Names;
use self::mailbox::Mailbox;
pub(super) use self::steering::is_for_common_slot;
use self::steering::{Addressee, COMMON};
pub(super) use self::vault::Listener;
use self::vault::Vault;
use super::batch::{dest_qp, steering};
use super::inbox::Entry;
use super::{Descriptor, Inbox, Interface, NetError};

/// The most processes on one interface.
pub(super) const MAX_PROCESSES: u8 = 128;
/// Generous, since a hundred processes may be starting at once on two cores.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// This process's membership.
pub(super) struct Group {
    slot: u8,
    link: u32,
    netdev: String,
    mailbox: Mailbox,
    ledger: Arc<Ledger>,
    vault: Descriptor,
    door: Descriptor,
    keyring: Keyring,
    /// The entries of an inbox that is being sorted.
    unsorted: Vec<Entry>,
    /// Datagrams passed on to other processes.
    pub passed_on: u64,
}

impl Group {
    pub fn join(interface: &Interface) -> Result<Self, NetError> {
        let (link, netdev) = (interface.index(), interface.netdev().to_owned());
        let failed = NetError::cannot::<io::Error>("join the processes that share this interface");
        let names = Names::new(link);
        let keyring = door::enter(&names, &netdev)?;
        let Keys { door, vault, ledger } = keyring.keys().map_err(&failed)?;
        let ledger = Arc::new(Ledger::open(ledger.as_fd()).map_err(&failed)?);
        let Some((slot, mailbox)) = take_slot(&ledger, &names).map_err(&failed)? else {
            return Err(NetError::TooManyProcesses { netdev, limit: MAX_PROCESSES });
        };
        Ok(Self {
            slot,
            link,
            netdev,
            mailbox,
            ledger,
            vault,
            door,
            keyring,
            unsorted: Vec::new(),
            passed_on: 0,
        })
    }

    pub fn slot(&self) -> u8 {
        self.slot
    }

    /// Our own sockets on these addresses, then the common ones.
    pub fn listeners(&self, addresses: &[IpAddr]) -> Result<Vec<Listener>, NetError> {
        let mut vault = self.open_vault()?;
        let mut listeners = vault.listeners(self.slot, addresses)?;
        for listener in &listeners {
            // What is waiting was meant for the slot's last owner. The bound keeps a flood from holding us here.
            let discard = |_: &u32| recv(listener.socket.as_raw_fd(), &mut [], MsgFlags::empty()).is_ok();
            (0..1 << 16).take_while(discard).count();
        }
        listeners.extend(vault.listeners(COMMON, addresses)?);
        Ok(listeners)
    }

    pub fn claim_service(&self, service_id: u64) -> Result<ServiceClaim, NetError> {
        self.ledger.claim(service_id, self.slot)
    }

    /// The door and the mailbox.
    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.door.as_raw_fd(), self.mailbox.descriptor()]
    }

    pub fn answer_door(&self) {
        door::answer(&self.door, &self.keyring);
    }

    pub fn collect_mail(&self, inbox: &mut Inbox) {
        self.mailbox.receive(inbox);
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.mailbox.retry_at
    }

    #[inline]
    pub fn send_due_mail(&mut self, now: Instant) {
        if self.deadline().is_some_and(|due| due <= now) {
            self.mailbox.retry(now);
        }
    }

    /// Takes other processes' packets out of the inbox, and passes them on.
    ///
    /// They are CM requests, and packets that GRO put behind one of ours. Those for nobody stay, to be
    /// counted or refused.
    #[inline]
    pub fn sort(&mut self, now: Instant, inbox: &mut Inbox) {
        let is_ours = |packet| steering(dest_qp(packet)) == self.slot;
        if !inbox.datagrams().all(|it| it.bytes.chunks(it.segment_len).all(is_ours)) {
            self.sort_each(now, inbox);
        }
    }

    #[cold]
    fn sort_each(&mut self, now: Instant, inbox: &mut Inbox) {
        let mut unsorted = std::mem::replace(&mut inbox.entries, std::mem::take(&mut self.unsorted));
        for mut rest in unsorted.drain(..) {
            loop {
                let datagram = inbox.view(&rest);
                let addressee_of = |packet| Addressee::of(datagram.envelope.protocol, packet);
                let mut packets = datagram.bytes.chunks(datagram.segment_len).map(addressee_of);
                let addressee = packets.next().unwrap_or(Addressee::Slot(COMMON));
                let run = rest.split_off_front(1 + packets.take_while(|next| *next == addressee).count());
                if !self.pass_on(now, addressee, inbox, &run) {
                    inbox.entries.push(run);
                }
                if rest.range.is_empty() {
                    break;
                }
            }
        }
        self.unsorted = unsorted;
    }

    /// Whether the packets are another process's alone.
    fn pass_on(&mut self, now: Instant, addressee: Addressee, inbox: &Inbox, run: &Entry) -> bool {
        let owner = match addressee {
            Addressee::Slot(slot) => {
                Some(slot).filter(|&slot| slot != self.slot && self.ledger.is_taken(slot))
            }
            Addressee::Service(service_id) => self.ledger.claimant(service_id),
            Addressee::Everyone if run.is_seen_by_all => return false,
            Addressee::Everyone => {
                for slot in (1..=MAX_PROCESSES).filter(|&slot| self.ledger.is_taken(slot)) {
                    self.mailbox.send(now, slot, &inbox.view(run));
                }
                None
            }
        };
        if run.is_seen_by_all {
            // The owner has its own copy. If there is none, the first process answers for all.
            let is_ours = match addressee {
                Addressee::Service(service_id) => self.ledger.has_claimed(service_id),
                _ => addressee == Addressee::Slot(self.slot),
            };
            return !is_ours && (owner.is_some() || (1..self.slot).any(|slot| self.ledger.is_taken(slot)));
        }
        if let Some(slot) = owner {
            self.mailbox.send(now, slot, &inbox.view(run));
            self.passed_on += 1;
        }
        owner.is_some()
    }

    fn open_vault(&self) -> Result<Vault<'_>, NetError> {
        let failed = NetError::cannot::<io::Error>("share a UDP socket");
        let deadline = std::time::Instant::now() + JOIN_TIMEOUT;
        while std::time::Instant::now() < deadline {
            match self.ledger.try_lock_vault().map_err(&failed)? {
                Some(lock) => return Vault::open(&self.vault, lock, self.link).map_err(&failed),
                None => std::thread::sleep(RETRY_PAUSE),
            }
        }
        Err(NetError::Unanswered { netdev: self.netdev.clone() })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // A claim may outlive us, and would keep the ledger open.
        self.ledger.free_slot(self.slot);
    }
}

fn take_slot(ledger: &Ledger, names: &Names) -> io::Result<Option<(u8, Mailbox)>> {
    for slot in 1..=MAX_PROCESSES {
        if ledger.try_take_slot(slot)? {
            match Mailbox::open(names, slot) {
                // Its last owner is still on the way out.
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => ledger.free_slot(slot),
                mailbox => return Ok(Some((slot, mailbox?))),
            }
        }
    }
    Ok(None)
}
