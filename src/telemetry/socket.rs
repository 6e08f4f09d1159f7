//! The status socket: both of its ends, and how one finds the other.
//!
//! It is a Unix socket whose file is removed as soon as it is made. The process keeps a descriptor
//! of that file, and a client connects to `/proc/PID/fd/N`. So there is no name that another user
//! could take first and no file that a killed process could leave, the kernel lets only the owner
//! look, and it works across network and mount namespaces.
//!
//! A client sends one line. The answer is a line that says what is wrong, or `ok LENGTH` and a body.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::server::Socket;
use crate::credentials::{is_own_user, own_user};

const PREFIX: &str = ".multirail-status.";
const BACKLOG: i32 = 64;
/// Enough for the longest trace of many devices.
const ANSWER_MAX: u64 = 4 << 30;

/// What a client can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// A [`super::report::Runtime`] as JSON.
    Status,
    /// Events for [`super::trace::document`].
    Trace,
    /// Begins a trace, unless the process records one anyway.
    Record,
    /// Ends such a trace, and frees its memory.
    Rest,
}

impl Question {
    fn line(self) -> &'static [u8] {
        match self {
            Self::Status => b"status 1\n",
            Self::Trace => b"trace 1\n",
            Self::Record => b"record 1\n",
            Self::Rest => b"rest 1\n",
        }
    }
}

pub(super) struct Listener {
    pub(super) socket: Socket,
    _file: OwnedFd,
}

impl Listener {
    pub(super) fn open() -> io::Result<Self> {
        let in_memory = Self::open_in(Path::new("/dev/shm"));
        in_memory.or_else(|_| Self::open_in(Path::new("/tmp"))).or_else(|_| Self::open_in(&std::env::temp_dir()))
    }

    fn open_in(folder: &Path) -> io::Result<Self> {
        let secret = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let (path, socket) = (folder.join(format!("{PREFIX}{}.{secret:016x}", std::process::id())), unix_socket()?);
        // The file takes its mode from the socket.
        rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
        rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
        let file = rustix::fs::open(&path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
        std::fs::remove_file(&path)?;
        let file = file?;
        // In a folder that is not sticky, another user could have put a file in its place.
        let stat = rustix::fs::fstat(&file)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Socket || stat.st_uid != own_user() {
            return Err(io::Error::other(format!("{} was replaced as it was made", path.display())));
        }
        rustix::net::listen(&socket, BACKLOG)?;
        Ok(Self { socket: Socket(socket), _file: file })
    }
}

fn unix_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?)
}

/// Returns `None` until the line is complete.
pub(super) fn answer(line: &[u8], body: impl FnOnce(Question) -> Result<Vec<u8>, String>) -> Option<Vec<u8>> {
    line.contains(&b'\n').then_some(())?;
    let question = [Question::Status, Question::Trace, Question::Record, Question::Rest]
        .into_iter()
        .find(|question| question.line() == line);
    let unknown = || format!("it runs multirail {}; ask with that version's command", env!("CARGO_PKG_VERSION"));
    Some(match question.ok_or_else(unknown).and_then(body) {
        Ok(body) => [format!("ok {}\n", body.len()).as_bytes(), &body].concat(),
        Err(error) => (error + "\n").into_bytes(),
    })
}

/// The status sockets that process `pid` has made. `inner_pid` is what it calls itself in its own
/// namespace, which tells them from those that it has inherited.
pub fn find(pid: u32, inner_pid: u32) -> io::Result<Vec<PathBuf>> {
    let (start, mut found) = (format!("{PREFIX}{inner_pid}."), Vec::new());
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd"))? {
        let path = entry?.path();
        match std::fs::read_link(&path) {
            Ok(target) if target.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(start.as_bytes())) => {
                found.push(path);
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            _ => {}
        }
    }
    Ok(found)
}

/// Gives the body of the answer, or `TimedOut` after `limit`.
pub fn ask(path: &Path, question: Question, limit: Duration) -> io::Result<Vec<u8>> {
    let late = |error: io::Error| match error.kind() {
        io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
        _ => error,
    };
    let (until, socket) = (Instant::now() + limit, unix_socket()?);
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?).map_err(|error| late(error.into()))?;
    if !is_own_user(&socket) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "its socket is another user's"));
    }
    let (mut stream, mut answer) = (UnixStream::from(socket), Vec::new());
    stream.set_nonblocking(false)?;
    stream.write_all(question.line())?;
    Timed(stream, until).take(ANSWER_MAX).read_to_end(&mut answer).map_err(late)?;
    body_of(answer).map_err(io::Error::other)
}

fn body_of(mut answer: Vec<u8>) -> Result<Vec<u8>, String> {
    let end = answer.iter().position(|&byte| byte == b'\n').ok_or("it closed the connection")?;
    let line = String::from_utf8_lossy(&answer[..end]).into_owned();
    answer.drain(..=end);
    match line.strip_prefix("ok ") {
        Some(len) if len == answer.len().to_string() => Ok(answer),
        Some(_) => Err("its answer was cut short".into()),
        None => Err(line),
    }
}

/// Has one deadline for all of its reads.
struct Timed(UnixStream, Instant);

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.1.checked_duration_since(Instant::now()).filter(|left| !left.is_zero());
        self.0.set_read_timeout(Some(left.ok_or(io::ErrorKind::TimedOut)?))?;
        self.0.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_an_answer_passes_for_the_whole() {
        let whole = answer(Question::Trace.line(), |_| Ok(b"{},\n{},\n".into())).unwrap();
        assert!((0..whole.len()).all(|len| body_of(whole[..len].into()).is_err()));
        assert_eq!(body_of(whole).unwrap(), b"{},\n{},\n");
    }
}
