//! A stand-in's answers for a stopped process. Only an authentic one to an outstanding challenge is believed, and only once.

use std::net::IpAddr;
use std::time::Duration;

use veroce_seal::{Challenge, Challenger, Credential, Limits, Presence, Sealer};

use crate::wire::{key, keys};

const STOPPED: Presence = Presence::Stopped(Duration::from_millis(1234));
const SLOT: u8 = 7;
const LISTENER: u64 = 0x0106_1d4c;

fn host(number: u8) -> IpAddr {
    [10, 0, 0, number].into()
}

/// What the stand-in of a process with these keys is handed.
fn credentials(text: &str, address: IpAddr, slot: u8) -> Vec<Credential> {
    let process = Sealer::new(keys(text), slot, Limits::default()).unwrap();
    process.credentials(address).map(|it| Credential::parse(&it.to_bytes()).unwrap()).collect()
}

/// On host 1, asking about host 2.
struct Asker {
    sealer: Sealer,
    challenger: Challenger,
}

impl Asker {
    fn new(text: &str, subject: u64) -> Self {
        let sealer = Sealer::new(keys(text), 1, Limits::default()).unwrap();
        Self { sealer, challenger: Challenger::new(99, [host(1), host(2)], subject) }
    }

    fn challenge(&mut self) -> Vec<u8> {
        self.sealer.challenge(&mut self.challenger).unwrap()
    }

    fn ask(
        &mut self,
        credentials: &[Credential],
        addresses: [IpAddr; 2],
        presence: Presence,
    ) -> Option<Vec<u8>> {
        let challenge = Challenge::parse(&self.challenge()).unwrap();
        credentials.iter().find_map(|it| it.answer(&challenge, addresses, presence))
    }

    fn answer_of(&mut self, credentials: &[Credential], presence: Presence) -> Vec<u8> {
        self.ask(credentials, [host(1), host(2)], presence).unwrap()
    }

    fn hear(&mut self, packet: &[u8]) -> Option<Presence> {
        self.sealer.open_answer(Some(&mut self.challenger).filter(|it| it.is_addressed_by(packet)), packet)
    }

    /// Those that were forged, and those that were replayed.
    fn refusals(&self) -> (u64, u64) {
        (self.sealer.counters().dropped_forged, self.sealer.counters().dropped_replayed)
    }
}

#[test]
fn one_common_key_is_enough_and_no_session_is_needed() {
    let (common, theirs, ours) = (key(), key(), key());
    let held = credentials(&(theirs.clone() + &common), host(2), SLOT);
    for (subject, presence) in [(SLOT.into(), STOPPED), (LISTENER, Presence::Running)] {
        let mut asker = Asker::new(&(ours.clone() + &common), subject);
        let answer = asker.answer_of(&held, presence);
        assert_eq!(answer.len(), asker.challenge().len());
        assert_eq!((asker.hear(&answer), asker.refusals()), (Some(presence), (0, 0)));
        assert_eq!(asker.ask(&credentials(&theirs, host(2), SLOT), [host(1), host(2)], presence), None);
    }
}

#[test]
fn an_answer_counts_once_and_cannot_be_kept_for_later() {
    let key = key();
    let (held, mut asker) = (credentials(&key, host(2), SLOT), Asker::new(&key, SLOT.into()));
    let answers: Vec<_> = (0..17).map(|_| asker.answer_of(&held, STOPPED)).collect();
    assert_eq!(asker.hear(&answers[0]), None);
    assert_eq!([asker.hear(&answers[1]), asker.hear(&answers[1])], [Some(STOPPED), None]);
    assert_eq!(asker.refusals(), (0, 2));

    let mut later = Asker::new(&key, SLOT.into());
    later.challenge();
    assert_eq!((later.hear(&answers[2]), later.refusals()), (None, (0, 1)));
}

#[test]
fn an_answer_that_was_held_back_cannot_follow_a_later_one() {
    let key = key();
    let (held, mut asker) = (credentials(&key, host(2), SLOT), Asker::new(&key, SLOT.into()));
    let [early, middle, late] = [STOPPED, Presence::Running, STOPPED].map(|it| asker.answer_of(&held, it));
    assert_eq!(
        [middle, early, late].map(|it| asker.hear(&it)),
        [Some(Presence::Running), None, Some(STOPPED)]
    );
    assert_eq!(asker.refusals(), (0, 1));
}

#[test]
fn no_changed_answer_is_believed_or_spoils_the_true_one() {
    let key = key();
    let mut asker = Asker::new(&key, SLOT.into());
    let answer = asker.answer_of(&credentials(&key, host(2), SLOT), Presence::Running);
    let flipped = (0..8 * answer.len()).map(|bit| {
        let mut changed = answer.clone();
        changed[bit / 8] ^= 1 << (bit % 8);
        changed
    });
    let cut = (0..answer.len()).map(|len| answer[..len].to_vec());
    let others = [[&answer[..], &[0]].concat(), asker.challenge()];
    for (tries, forged) in (1..).zip(flipped.chain(cut).chain(others)) {
        assert_eq!(asker.hear(&forged), None, "{forged:02x?}");
        assert_eq!(asker.refusals().0 + asker.refusals().1, tries);
    }
    assert_eq!(asker.hear(&answer), Some(Presence::Running));
}

#[test]
fn a_credential_speaks_for_no_other_slot_or_address_and_an_answer_to_no_other_asker() {
    let key = key();
    let mut asker = Asker::new(&key, SLOT.into());
    for (slot, addresses) in [(SLOT + 1, [1, 2]), (SLOT, [1, 3]), (SLOT, [3, 2])] {
        let addresses = addresses.map(host);
        let answer = asker.ask(&credentials(&key, addresses[1], slot), addresses, STOPPED).unwrap();
        assert_eq!(asker.hear(&answer), None);
    }
    // Nor does it help to write the wanted address and slot on another's key.
    let wanted = credentials(&key, host(2), SLOT)[0].to_bytes();
    for (address, slot) in [(host(3), SLOT), (host(2), SLOT + 1)] {
        let (held, label) = (credentials(&key, address, slot)[0].to_bytes(), Credential::LEN - 32);
        let relabelled = Credential::parse(&[&wanted[..label], &held[label..]].concat()).unwrap();
        let answer = asker.answer_of(&[relabelled], STOPPED);
        assert_eq!(asker.hear(&answer), None);
    }
    assert_eq!(asker.refusals(), (5, 0));
}
