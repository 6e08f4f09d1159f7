//! Tagged messaging: rank 0 hands out numbers to add up, and takes the answers as they come.
//!
//! All ranks share one process and the loopback interface here. On a cluster each makes its own
//! member, and the handles go round by whatever means the launcher has.

use multirail::{Destination, Device, Filter, Group, Result, Runtime};

const RANKS: u32 = 4;
const WORK: i32 = 1;
const ANSWER: i32 = 2;
/// Large enough to be cut into stripes.
const WORK_MAX: usize = 3 << 20;

#[tokio::main]
async fn main() -> Result<()> {
    let runtime = Runtime::builder().set("transport.interfaces", "lo").build()?;
    let device = &runtime.devices()[0];

    let members = (0..RANKS).map(|_| device.member()).collect::<Result<Vec<_>>>()?;
    let table: Vec<_> = members.iter().map(|member| member.handle()).collect();
    let mut ranks = Vec::new();
    for member in members {
        let (device, group) = (device.clone(), member.join(table.clone())?);
        ranks.push(match group.rank() {
            0 => tokio::spawn(lead(device, group)),
            _ => tokio::spawn(work(device, group)),
        });
    }
    for rank in ranks {
        rank.await.expect("a rank panicked")?;
    }
    Ok(())
}

fn share(rank: u32) -> Vec<u8> {
    (0..WORK_MAX / rank as usize).map(|at| (at % 251) as u8).collect()
}

fn sum(bytes: &[u8]) -> u64 {
    bytes.iter().copied().map(u64::from).sum()
}

async fn lead(device: Device, group: Group) -> Result<()> {
    // Requests run from the moment they are made, so all workers get their shares at once.
    let send = |rank| group.send_bytes(Destination::rank(rank).tag(WORK), share(rank));
    let sends: Vec<_> = (1..group.size()).map(send).collect();

    let mut answer = device.register(vec![0; 8])?;
    for _ in 1..group.size() {
        let status;
        (answer, status) = group.recv(Filter::any().tag(ANSWER), answer, ..).await?;
        let expected = sum(&share(status.source));
        assert_eq!(answer[..status.len], expected.to_le_bytes());
        println!("rank {} added its share up to {expected}", status.source);
    }
    for send in sends {
        send.await?;
    }
    group.close().await
}

async fn work(device: Device, group: Group) -> Result<()> {
    let buffer = device.register(vec![0; WORK_MAX])?;
    let (buffer, status) = group.recv(Filter::any().source(0).tag(WORK), buffer, ..).await?;
    let answer = sum(&buffer[..status.len]).to_le_bytes();
    group.send_bytes(Destination::rank(0).tag(ANSWER), answer.to_vec()).await?;
    // A small send completes once it is copied. Closing waits until rank 0 has it.
    group.close().await
}
