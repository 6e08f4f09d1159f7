//! Sends messages from one runtime to another, over loopback, with no executor.
//!
//! On a cluster the two halves would be two programs, and `transport.interfaces` would be left out.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use multirail::{ErrorKind, Handle, Result, Runtime};

const MESSAGE: usize = 1 << 20;
const MESSAGES: u8 = 32;

fn runtime() -> Result<Runtime> {
    Runtime::builder().set("transport.interfaces", "lo").build()
}

fn send(address: SocketAddr) -> Result<()> {
    let runtime = runtime()?;
    let device = &runtime.devices()[0];
    let sender = device.connect(&Handle::fetch(address, Duration::from_secs(10))?).wait()?;

    // The simple way, for when the receiver does not know the length.
    sender.send_bytes(b"hello".to_vec()).wait()?;

    // The fast way: register once, and use the region again each time that it comes back.
    let mut region = device.register(vec![0; MESSAGE])?;
    for number in 0..MESSAGES {
        region.fill(number);
        region = sender.send(region, ..).wait()?;
    }
    sender.close().wait()
}

fn main() -> Result<()> {
    let runtime = runtime()?;
    let device = &runtime.devices()[0];
    let mut listener = device.listen()?;
    let address = listener.publish("127.0.0.1:0")?;
    let sending = thread::spawn(move || send(address));

    let receiver = listener.accept().wait()?;
    assert_eq!(receiver.recv_bytes(1024).wait()?, "hello");

    // Four parts of one region keep four receives in flight.
    let parts = device.register(vec![0; 4 * MESSAGE])?.into_chunks(MESSAGE);
    let mut requests: Vec<_> = parts.into_iter().map(|part| receiver.recv(part, ..)).collect();
    for number in 0..MESSAGES {
        let (part, len) = requests.remove(0).wait()?;
        assert!(len == MESSAGE && part.iter().all(|&byte| byte == number));
        requests.push(receiver.recv(part, ..));
    }
    let end = requests.remove(0).wait().unwrap_err();
    assert_eq!(end.error.kind(), ErrorKind::Closed);

    sending.join().expect("the sender panicked")?;
    println!("received {MESSAGES} messages of {MESSAGE} bytes, and every byte is right");
    Ok(())
}
