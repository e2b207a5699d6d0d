use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::*;

fn ring() -> (Writer, Reader, File) {
    let (writer, file) = Writer::create().unwrap();
    (writer, Reader::open(&file).unwrap(), file.as_fd().try_clone_to_owned().unwrap().into())
}

/// Packet `number` has a length and bytes that follow from its number.
fn len_of(number: u32) -> usize {
    [0, 1, 64, 65, 4095, 4096, 4096][number as usize % 7]
}

fn push(writer: &mut Writer, number: u32) -> bool {
    let fill = |headers: &mut Headers, payload: &mut [u8]| {
        headers[..4].copy_from_slice(&number.to_ne_bytes());
        payload.fill(number as u8);
        Ok::<(), ()>(())
    };
    writer.push(len_of(number), fill).is_some()
}

/// Reads what is published, and checks that it goes on from `next`.
fn drain(reader: &mut Reader, next: &mut u32) {
    reader.refresh().unwrap();
    while let Some(Record { headers, payload, .. }) = reader.pop().unwrap() {
        assert_eq!(
            (&headers[..4], payload),
            (&next.to_ne_bytes()[..], &vec![*next as u8; len_of(*next)][..])
        );
        *next += 1;
    }
}

#[test]
fn packets_cross_between_threads_in_order_and_no_wake_up_is_missed() {
    const PACKETS: u32 = 100_000;
    let (mut writer, mut reader, _) = ring();
    let (bell, rings) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for number in 0..PACKETS {
            while !push(&mut writer, number) {
                std::thread::yield_now();
            }
            if writer.publish() {
                _ = bell.send(());
            }
        }
    });
    let mut next = 0;
    while next < PACKETS {
        if reader.ask_to_be_woken() {
            rings.recv().expect("the writer ended, and left the reader asleep");
        }
        drain(&mut reader, &mut next);
    }
}

#[test]
fn trains_are_cut_to_fit_narrow_and_wide_blocks() {
    for (window, mtu) in [(32 << 10, Mtu::MIN), (32 << 10, Mtu::MAX), (WIDE_WINDOW, Mtu::MAX)] {
        let (mut writer, mut reader, _) = ring();
        writer.trim(window);
        let (mut sent, mut received, mut longest) = (0, 0, 0);
        let bytes_of = |first: u32, packets: u32| {
            (first..first + packets).flat_map(move |it| vec![it as u8; mtu.bytes() as usize])
        };
        while received < 2000 {
            while let room @ 1.. = window as u32 / mtu.bytes() - (sent - received) {
                let fill = |packets, _: &mut Headers, room: &mut [u8]| {
                    room.copy_from_slice(&bytes_of(sent, packets).collect::<Vec<_>>());
                    Ok::<(), ()>(())
                };
                sent += writer.push_train(mtu, room.min(15), fill).unwrap().unwrap();
            }
            writer.publish();
            reader.refresh().unwrap();
            let record = reader.pop().unwrap().unwrap();
            let packets = record.payload.len() as u32 / mtu.bytes();
            assert!(
                record.mtu == Some(mtu) && record.payload.iter().copied().eq(bytes_of(received, packets))
            );
            (received, longest) = (received + packets, longest.max(packets));
        }
        assert_eq!(longest, if mtu == Mtu::MAX && window < WIDE_WINDOW { 4 } else { 15 });
        assert!(
            writer.touched.count_ones() as usize * BLOCK
                <= window as usize * 5 / 4 + 2 * WIDE as usize * BLOCK
        );
    }
}

#[test]
fn a_record_that_is_unpublished_or_half_written_is_never_read() {
    let (mut writer, mut reader, _) = ring();
    let mut next = 0;
    push(&mut writer, 0);
    drain(&mut reader, &mut next);
    assert_eq!(next, 0);
    assert_eq!(writer.push(100, |_, _| Err("unmapped")), Some(Err("unmapped")));
    push(&mut writer, 1);
    writer.publish();
    drain(&mut reader, &mut next);
    assert_eq!(next, 2);
}

#[test]
fn a_full_ring_refuses_and_its_pages_go_back_once_it_is_read() {
    let (mut writer, mut reader, file) = ring();
    let resident = || file.metadata().unwrap().blocks() as usize * 512;
    let mut next = 0;
    for number in 0..1000 {
        push(&mut writer, number);
        writer.publish();
        drain(&mut reader, &mut next);
    }
    assert!(resident() <= (2 * BLOCK).next_multiple_of(page_size()));
    let end = (1000..).find(|number| !push(&mut writer, *number)).unwrap();
    writer.publish();
    writer.trim(0);
    assert!(resident() > LEN / 2);
    drain(&mut reader, &mut next);
    assert_eq!(next, end);
    writer.trim(0);
    assert!(resident() <= 3 * BLOCK || page_size() > 4096);
    assert!(push(&mut writer, end));
}

#[test]
fn scribbles_end_in_an_error_or_in_wrong_bytes_and_never_in_a_panic() {
    let mut corrupt = 0;
    for seed in 0..300 {
        let (mut writer, mut reader, file) = ring();
        let mut rng = fastrand::Rng::with_seed(seed);
        let outcome = (0..200).try_for_each(|number| {
            push(&mut writer, number);
            writer.publish();
            let places = [Word::Published as usize, Word::BlocksLeft as usize, reader.cursor.at];
            let values = [
                rng.u32(..),
                rng.u32(..5000),
                LINK | rng.u32(..4) << 29 | rng.u32(..200),
                rng.u32(..8) << MTU_SHIFT | rng.u32(..400) << 8,
                0,
            ];
            if rng.u8(..10) == 0 {
                let (place, value) = (rng.choice(places).unwrap(), rng.choice(values).unwrap());
                file.write_at(&value.to_ne_bytes(), place as u64).unwrap();
            }
            reader.refresh()?;
            while let Some(record) = reader.pop()? {
                let len = record.payload.len() as u32;
                assert!(
                    record
                        .mtu
                        .map_or(len <= Mtu::MAX.bytes(), |mtu| len > 0 && len.is_multiple_of(mtu.bytes()))
                );
            }
            Ok::<(), Corrupt>(())
        });
        corrupt += u32::from(outcome.is_err());
    }
    assert!(corrupt > 200, "{corrupt}");
}

#[test]
fn only_a_whole_file_that_cannot_shrink_is_mapped() {
    let (_, _, file) = ring();
    assert!(file.set_len(0).is_err());
    for (len, seals) in [(LEN, SealFlag::empty()), (LEN - 1, SealFlag::F_SEAL_SHRINK)] {
        let file = Descriptor::new(memfd_create("other", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        nix::unistd::ftruncate(&file, len as libc::off_t).unwrap();
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
        assert!(Reader::open(&file).is_err());
    }
}
