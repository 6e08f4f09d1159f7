//! One question and one answer for each connection, on a thread that no client can hold up.

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketFlags, accept_with, recv, send, shutdown};

/// One more than this pushes out the client that has been still for longest.
const CLIENTS_MAX: usize = 8;
const QUESTION_MAX: usize = 8 << 10;
/// How long a client has to ask, and then to take each further piece of the answer.
const PATIENCE: Duration = Duration::from_secs(10);
/// With no descriptor to spare, the listener stays readable and would keep the thread spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// Tells every thread of a monitor to end. It stays set.
pub(super) struct Stop(OwnedFd);

impl Stop {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub(super) fn set(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Sleeps for at most `limit`, and returns whether it is set.
    pub(super) fn wait(&self, limit: Option<Duration>) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        sleep(&mut fds, limit);
        !fds[0].revents().is_empty()
    }
}

fn sleep(fds: &mut [PollFd<'_>], limit: Option<Duration>) {
    if poll(fds, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref()).is_err_and(|it| it != Errno::INTR) {
        std::thread::sleep(ACCEPT_PAUSE);
    }
}

/// A socket that is shut down as it closes, since a forked child may have a copy that would keep it open.
pub(super) struct Socket(pub(super) OwnedFd);

impl Drop for Socket {
    fn drop(&mut self) {
        _ = shutdown(&self.0, Shutdown::Both);
    }
}

struct Client {
    socket: Socket,
    question: Vec<u8>,
    /// With how much of it has been sent.
    answer: Option<(Vec<u8>, usize)>,
    until: Instant,
}

/// Runs until `stop`. `listener` must not block. `answer` gives `None` while a question is incomplete.
pub(super) fn serve(
    listener: &Socket,
    stop: &Stop,
    admits: impl Fn(&OwnedFd) -> bool,
    answer: impl Fn(&[u8]) -> Option<Vec<u8>>,
) {
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let mut fds = vec![PollFd::new(&stop.0, PollFlags::IN), PollFd::new(&listener.0, PollFlags::IN)];
        let awaits = |client: &Client| if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
        fds.extend(clients.iter().map(|client| PollFd::new(&client.socket.0, awaits(client))));
        let deadline = clients.iter().map(|client| client.until).min();
        sleep(&mut fds, deadline.map(|at| at.saturating_duration_since(Instant::now())));
        let knocked = !fds[1].revents().is_empty();

        // An answer can take seconds, so `stop` is looked at before each.
        clients.retain_mut(|client| !stop.wait(Some(Duration::ZERO)) && client.advance(&answer));
        if stop.wait(Some(Duration::ZERO)) {
            return;
        }
        match knocked.then(|| accept_with(&listener.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(Socket)) {
            Some(Ok(socket)) if admits(&socket.0) => {
                clients.sort_by_key(|client| std::cmp::Reverse(client.until));
                clients.truncate(CLIENTS_MAX - 1);
                clients.push(Client { socket, question: Vec::new(), answer: None, until: Instant::now() + PATIENCE });
            }
            None | Some(Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED)) => {}
            Some(Err(_)) => _ = stop.wait(Some(ACCEPT_PAUSE)),
        }
    }
}

impl Client {
    /// Does what needs no waiting. Returns whether there is more to do.
    fn advance(&mut self, answer: impl Fn(&[u8]) -> Option<Vec<u8>>) -> bool {
        let outcome = self.converse(answer);
        outcome.unwrap_or_else(|error| matches!(error, Errno::AGAIN | Errno::INTR) && Instant::now() < self.until)
    }

    fn converse(&mut self, answer: impl Fn(&[u8]) -> Option<Vec<u8>>) -> Result<bool, Errno> {
        while self.answer.is_none() && self.question.len() < QUESTION_MAX {
            let mut piece = [0; 1024];
            let (count @ 1.., _) = recv(&self.socket.0, &mut piece, RecvFlags::empty())? else { break };
            self.question.extend(&piece[..count]);
            self.answer = answer(&self.question).map(|bytes| (bytes, 0));
        }
        let Some((bytes, sent)) = &mut self.answer else { return Ok(false) };
        *sent += send(&self.socket.0, &bytes[*sent..], SendFlags::NOSIGNAL)?;
        self.until = Instant::now() + PATIENCE;
        Ok(*sent < bytes.len())
    }
}
