//! A server lends a buffer, and a client reads it with one RDMA Read, over loopback:
//!
//! ```text
//! cargo run -p veroce-device --example connect
//! ```

use std::net::SocketAddr;
use std::time::Duration;

use veroce_device::cm::Listener;
use veroce_device::{
    Access, Device, Error, Operation, QpSpec, Remote, SendRequest, Service, Settings, Status,
};

const GREETING: &[u8] = b"hello from the server's memory";
const PATIENCE: Duration = Duration::from_secs(10);

fn serve(device: &Device, listener: &Listener) -> Result<(), Error> {
    let (domain, cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let buffer = domain.allocate(GREETING.len(), Access::REMOTE_READ)?;
    buffer.write(0, GREETING)?;

    // The handshake's private data tells the client where the buffer is.
    let Remote { address, rkey } = buffer.remote(0);
    let place = [&address.to_be_bytes()[..], &rkey.to_be_bytes()].concat();
    let qp = domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq)?;
    let mut connection = listener.accept(&qp, &place)?;
    connection.wait_for_disconnect(PATIENCE);
    Ok(())
}

fn fetch(device: &Device, server: SocketAddr) -> Result<(), Error> {
    let (domain, cq) = (device.protection_domain()?, device.completion_queue(1)?);
    let qp = domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq)?;
    let connection = device.connect(&qp, server, b"")?;

    let place = connection.private_data();
    let address = u64::from_be_bytes(std::array::from_fn(|at| place[at]));
    let rkey = u32::from_be_bytes(std::array::from_fn(|at| place[8 + at]));
    let copy = domain.allocate(GREETING.len(), Access::LOCAL_WRITE)?;
    qp.post_send(&SendRequest::new(1, Operation::Read(Remote { address, rkey }), &[copy.sge(..)]))?;
    assert_eq!(cq.wait(PATIENCE)?.status, Status::Success);

    let text = copy.to_vec(..)?;
    println!("read {:?} from {server} over {}", String::from_utf8_lossy(&text), connection.protocol());
    Ok(())
}

fn main() -> Result<(), Error> {
    let mut settings = Settings::default();
    settings.set("device", "lo")?;
    let device = Device::open(&settings)?;
    let listener = device.listen(SocketAddr::new(device.address(), 0))?;
    let (server, address) = (device.clone(), listener.address());
    let serving = std::thread::spawn(move || serve(&server, &listener));
    fetch(&device, address)?;
    serving.join().expect("the server does not panic")
}
