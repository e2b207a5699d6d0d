//! `listen`, `accept` and `connect`, over loopback.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use veroce_device::cm::{ConnectError, Connection, RejectReason};
use veroce_device::*;

const PATIENCE: Duration = Duration::from_secs(30);

struct End {
    device: Device,
    qp: QueuePair,
    cq: CompletionQueue,
}

impl End {
    /// Each test has an address, and so a device, of its own.
    fn new(address: &str, choices: &[(&str, &str)]) -> Self {
        let mut settings = Settings::default();
        [("device", address)]
            .iter()
            .chain(choices)
            .for_each(|(name, value)| settings.set(name, value).unwrap());
        let device = Device::open(&settings).unwrap();
        let cq = device.completion_queue(4).unwrap();
        let qp = device.protection_domain().unwrap().queue_pair(&QpSpec::new(Service::Rc), &cq, &cq).unwrap();
        Self { device, qp, cq }
    }

    fn listen(&self) -> cm::Listener {
        self.device.listen(SocketAddr::new(self.device.address(), 0)).unwrap()
    }
}

fn connect(client: &End, server: &End) -> (Connection, Connection) {
    let listener = server.listen();
    let address = listener.address();
    thread::scope(|scope| {
        let accepted = scope.spawn(move || listener.accept(&server.qp, b"welcome").unwrap());
        (client.device.connect(&client.qp, address, b"hello").unwrap(), accepted.join().unwrap())
    })
}

#[test]
fn a_connection_carries_data_through_loss_and_its_end_is_heard() {
    let lossy = [("impair", "loss=20%,duplicate=10%,seed=3")];
    let (client, server) = (End::new("127.0.7.1", &lossy), End::new("127.0.7.2", &lossy));
    let (outgoing, mut incoming) = connect(&client, &server);
    assert_eq!((outgoing.protocol(), incoming.peer().ip()), (Protocol::Veroce, client.device.address()));
    assert!(
        outgoing.private_data().starts_with(b"welcome\0") && incoming.private_data().starts_with(b"hello\0")
    );

    let [source, target] =
        [&client, &server].map(|end| end.qp.domain().allocate(50_000, Access::LOCAL_WRITE).unwrap());
    source.fill(.., 7).unwrap();
    client.qp.post_send(&SendRequest::new(1, Operation::Send, &[source.sge(..)])).unwrap();
    server.qp.post_receive(2, &[target.sge(..)]).unwrap();
    assert_eq!([&client, &server].map(|end| end.cq.wait(PATIENCE).unwrap().status), [Status::Success; 2]);
    assert_eq!(target.to_vec(..).unwrap(), [7; 50_000]);

    assert!(!incoming.wait_for_disconnect(Duration::ZERO));
    drop(outgoing);
    assert!(incoming.wait_for_disconnect(PATIENCE));
}

#[test]
fn each_handle_on_a_device_negotiates_by_its_own_settings() {
    let client = End::new("127.0.7.3", &[]);
    let server = End::new("127.0.7.3", &[("protocol", "rocev2"), ("mtu", "512")]);
    let _connections = connect(&client, &server);
    for attributes in [client.qp.attributes(), server.qp.attributes()] {
        assert_eq!((attributes.protocol, attributes.mtu), (Some(Protocol::RoceV2), Mtu::new(512)));
    }
}

#[test]
fn refusals_say_why() {
    let end = End::new("127.0.7.4", &[]);
    let listener = end.listen();
    let address = listener.address();
    assert!(matches!(end.device.listen(address), Err(Error::Connect(ConnectError::PortInUse { .. }))));
    let refusing = thread::spawn(move || listener.next_request(PATIENCE).unwrap().reject(b"full").unwrap());
    let Err(Error::Connect(ConnectError::Rejected { reason, private_data, .. })) =
        end.device.connect(&end.qp, address, b"")
    else {
        panic!()
    };
    assert_eq!((reason, &private_data[..4]), (RejectReason::CONSUMER, &b"full"[..]));
    refusing.join().unwrap();
    let error = end.device.connect(&end.qp, address, b"").err().unwrap().to_string();
    assert!(error.starts_with(&format!("{address} refused the connection: nothing listens")), "{error}");
}
