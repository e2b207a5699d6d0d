//! Four threads count to 4,000 with Fetch-and-Add on one word, whose owner makes no call at all. A tenth of
//! the packets are lost and a tenth duplicated, and each addition still counts once.
//!
//! ```text
//! cargo run --release --example counter
//! ```

use std::time::Duration;

use veroce_device::{
    Access, Device, Error, Operation, ProtectionDomain, QpSpec, Remote, SendRequest, Service, Settings,
};

fn main() -> Result<(), Error> {
    let mut settings = Settings::default();
    settings.set("device", "lo")?;
    settings.set("impair", "loss=10%,duplicate=10%,seed=7")?;
    let domain = Device::open(&settings)?.protection_domain()?;
    let counter = domain.allocate(8, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC)?;

    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..4).map(|_| scope.spawn(|| count(&domain, counter.remote(0), 1000))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a counting thread panicked"))
    })?;

    let mut total = [0; 8];
    counter.read(0, &mut total)?;
    assert_eq!(u64::from_ne_bytes(total), 4000);
    println!("the counter reads 4000");
    Ok(())
}

fn count(domain: &ProtectionDomain, counter: Remote, times: u64) -> Result<(), Error> {
    let device = domain.device();
    let cq = device.completion_queue(1)?;
    let spec = QpSpec::new(Service::Rc);
    let (client, owner) = (domain.queue_pair(&spec, &cq, &cq)?, domain.queue_pair(&spec, &cq, &cq)?);
    let (here, there) = (client.endpoint(device.address())?, owner.endpoint(device.address())?);
    client.connect(&here, &there)?;
    owner.connect(&there, &here)?;

    let previous = domain.allocate(8, Access::LOCAL_WRITE)?;
    for id in 0..times {
        client.post_send(&SendRequest::new(id, Operation::FetchAdd(counter, 1), &[previous.sge(..)]))?;
        cq.wait(Duration::from_secs(30))?;
    }
    Ok(())
}
