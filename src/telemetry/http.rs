//! Just enough HTTP for Prometheus to fetch the metrics.

use std::io;
use std::net::{SocketAddr, TcpListener};

use super::server::Socket;

/// How many ports, from the configured one up, the runtimes of a host may take.
const PORTS: u16 = 64;

/// Takes the first port that is free.
pub(super) fn listen(first: SocketAddr) -> io::Result<(Socket, SocketAddr)> {
    let last = first.port().saturating_add(PORTS - 1);
    for port in first.port()..=last {
        match TcpListener::bind(SocketAddr::new(first.ip(), port)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => {
                let listener = outcome?;
                listener.set_nonblocking(true)?;
                let address = listener.local_addr()?;
                return Ok((Socket(listener.into()), address));
            }
        }
    }
    Err(io::Error::new(io::ErrorKind::AddrInUse, format!("every port up to {last} is in use")))
}

/// Returns `None` until the request's head is complete.
pub(super) fn answer(request: &[u8], metrics: impl FnOnce() -> String) -> Option<Vec<u8>> {
    let request = String::from_utf8_lossy(request);
    (request.contains("\r\n\r\n") || request.contains("\n\n")).then_some(())?;
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", metrics()),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics.\n".into()),
        _ => ("405 Method Not Allowed", String::new()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\n\
         Allow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    Some(if method == Some("HEAD") { head } else { head + &body }.into_bytes())
}
