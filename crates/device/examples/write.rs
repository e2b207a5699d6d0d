//! Writes 64 MiB through a network that loses and reorders packets, and checks what arrives.
//!
//! ```text
//! cargo run --release --example write
//! ```

use std::time::Duration;

use veroce_device::{Access, Device, Error, Operation, QpSpec, SendRequest, Service, Settings};

const LEN: usize = 64 << 20;

fn main() -> Result<(), Error> {
    let mut settings = Settings::default();
    settings.set("device", "lo")?;
    settings.set("impair", "loss=2%,reorder=5%,seed=7")?;
    let device = Device::open(&settings)?;
    let domain = device.protection_domain()?;
    let cq = device.completion_queue(1)?;

    // Programs on two hosts would send each other these endpoints, which print as one line.
    let spec = QpSpec::new(Service::Rc);
    let (writer, target) = (domain.queue_pair(&spec, &cq, &cq)?, domain.queue_pair(&spec, &cq, &cq)?);
    let (here, there) = (writer.endpoint(device.address())?, target.endpoint(device.address())?);
    writer.connect(&here, &there)?;
    target.connect(&there, &here)?;

    let message: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
    let source = domain.allocate(LEN, Access::empty())?;
    source.write(0, &message)?;
    let destination = domain.allocate(LEN, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;

    writer.post_send(&SendRequest::new(1, Operation::Write(destination.remote(0)), &[source.sge(..)]))?;
    let completion = cq.wait(Duration::from_secs(30))?;
    assert!(destination.to_vec(..)? == message, "the Write ended in {}", completion.status);

    let counters = writer.counters();
    println!(
        "{LEN} bytes arrived intact: {} packets, {} of them resent",
        counters.packets_sent, counters.packets_retransmitted
    );
    Ok(())
}
