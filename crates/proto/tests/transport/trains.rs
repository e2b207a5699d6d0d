//! Packets that are accounted for at once have the same result as packets that come one by one.

use veroce_proto::{Access, Failure, Operation, ReceiveRequest, SendRequest, Sge, Status};
use veroce_wire::Psn;

use crate::rig::{MTU, Pair, Setup, packets, us};

/// Runs what `post` starts with trains and without, checks that both end alike, and returns the first.
fn both_ways(seed: u64, post: impl Fn(&mut Pair)) -> Pair {
    let [with, without] = [Some(0), None].map(|trains| {
        let mut pair = Setup::veroce().with(|it| it.first_psns = [Psn::new(0xFF_FFF0); 2]).pair();
        (pair.a.trains, pair.b.trains, pair.batching) = (trains, trains, us(20));
        (pair.link.faults.loss, pair.link.rng) = (0.01 * (seed % 4) as f64, fastrand::Rng::with_seed(seed));
        post(&mut pair);
        pair.run_until_idle();
        pair
    });
    assert_eq!(with.now, without.now, "seed {seed}");
    for (one, other) in [(&with.a, &without.a), (&with.b, &without.b)] {
        assert_eq!(one.qp().counters(), other.qp().counters(), "seed {seed}");
        assert_eq!((&one.host.completions, &one.host.events), (&other.host.completions, &other.host.events));
        assert!(one.host.bytes == other.host.bytes, "seed {seed}");
    }
    with
}

#[test]
fn writes_reads_and_sends_in_any_pieces_end_alike() {
    for seed in 0..40 {
        let pair = both_ways(seed, |pair| {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut cut = |whole: Sge| {
                let len = rng.u32(..=whole.len);
                [
                    Sge { len, ..whole },
                    Sge { address: whole.address + u64::from(len), len: whole.len - len, ..whole },
                ]
            };
            for round in 0..9 {
                let (at, len) = (pair.a.opposite(), packets(60) + round * 77);
                let (ours, theirs) = (pair.a.buffer(len), pair.b.buffer(len));
                let operation =
                    [Operation::Write(at), Operation::Read(at), Operation::Send][round as usize % 3];
                if operation == Operation::Send {
                    pair.b.offer(ReceiveRequest::new(0, &cut(theirs)));
                }
                pair.a.post_request(SendRequest::new(0, operation, &cut(ours)));
            }
        });
        assert_eq!(pair.a.statuses(), [Status::Success; 9]);
        let used = ..pair.a.opposite().address as usize;
        assert!(pair.a.host.bytes[used] == pair.b.host.bytes[used], "seed {seed}");
        assert!(seed % 4 > 0 || pair.a.trains > Some(2) && pair.b.trains > Some(5), "seed {seed}");
    }
}

#[test]
fn a_train_that_runs_out_of_its_memory_fails_at_the_packet_that_does() {
    for room in (5..30).map(packets) {
        let pair = both_ways(0, |pair| {
            let at = pair.b.register(7, 0, room.into(), Access::FULL);
            pair.a.post(Operation::Write(at), packets(40));
        });
        let Some(Failure::RemoteAccess(violation)) = pair.b.failure() else { panic!("it was not refused") };
        assert_eq!((violation.address, violation.len), (room.into(), MTU.into()));

        let pair = both_ways(0, |pair| {
            pair.b.post_receive(room);
            pair.a.post_send(packets(40));
        });
        assert_eq!(pair.b.failure(), Some(Failure::ReceiveTooShort((room + MTU).into(), room.into())));
    }
}
