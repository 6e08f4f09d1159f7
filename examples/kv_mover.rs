//! A prefill worker pushes the pages of KV caches to a decode worker, which hangs, dies and returns.
//!
//! The decode worker is this program again, in a process of its own.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use multirail::{Device, ErrorKind, Page, Pool, Remote, Rights, Runtime};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tokio::task::JoinSet;
use tokio::time::timeout;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const PAGE: usize = 16 * 1024;
const PROMPTS: u8 = 8;
const PAGES_PER_PROMPT: usize = 32;
const POOL: usize = PROMPTS as usize * PAGES_PER_PROMPT * PAGE;
const PATIENCE: Duration = Duration::from_secs(2);

/// The pages of prompts lie mixed in both pools, as an allocator leaves them.
fn pages_of(prompt: u8) -> Vec<Page> {
    let offsets = (usize::from(prompt) * PAGE..POOL).step_by(usize::from(PROMPTS) * PAGE);
    offsets.map(|at| Page::new(at, POOL - PAGE - at, PAGE)).collect()
}

fn bytes_at(offset: usize) -> Range<usize> {
    offset..offset + PAGE
}

/// Prints its token, and ends once it has been sent every prompt.
async fn decode(device: &Device) -> Result<()> {
    let pool = device.pool(vec![0; POOL])?;
    let grant = pool.grant(Rights::Write)?;
    println!("{}", grant.token());
    for _ in 0..PROMPTS {
        let notice = timeout(30 * PATIENCE, grant.notice()).await??;
        // Other prompts may still be landing in the same pool.
        for page in pages_of(notice.bytes[0]) {
            assert!(pool.view(bytes_at(page.remote()))?.iter().all(|&byte| byte == notice.bytes[0] + 1));
        }
    }
    Ok(())
}

fn start_decode(device: &Device) -> Result<(Child, Arc<Remote>)> {
    let mut child = Command::new(std::env::current_exe()?).arg("decode").stdout(Stdio::piped()).spawn()?;
    let mut token = String::new();
    BufReader::new(child.stdout.take().ok_or("no pipe")?).read_line(&mut token)?;
    Ok((child, device.remote(&token.parse()?)?.into()))
}

/// Fills a prompt's pages and sends them. `None` if that has timed out.
async fn push(pool: Pool, remote: Arc<Remote>, prompt: u8) -> multirail::Result<Option<()>> {
    let pages = pages_of(prompt);
    for page in &pages {
        // A request that has timed out may hold the page for a moment more.
        pool.released(bytes_at(page.local())).await;
        pool.view_mut(bytes_at(page.local()))?.fill(prompt + 1);
    }
    timeout(PATIENCE, remote.write_from(&pool, &pages, Some(&[prompt]))).await.ok().transpose()
}

async fn prefill(device: &Device) -> Result<()> {
    let pool = device.pool(vec![0; POOL])?;
    let (mut child, remote) = start_decode(device)?;
    push(pool.clone(), remote.clone(), 0).await?.ok_or("the first prompt timed out")?;

    kill_process(Pid::from_child(&child), Signal::STOP)?;
    waitpid(Some(Pid::from_child(&child)), WaitOptions::UNTRACED)?;
    assert!(push(pool.clone(), remote.clone(), 1).await?.is_none());
    println!("decode hangs: a request has timed out, and the pool lives on");

    child.kill()?;
    child.wait()?;
    let error = remote.notify(b"are you there?").await.err().ok_or("a dead peer has answered")?;
    assert_eq!(error.kind(), ErrorKind::PeerLost);
    println!("decode has died: {error}");

    let (mut child, remote) = start_decode(device)?;
    let pushes = JoinSet::from_iter((0..PROMPTS).map(|prompt| push(pool.clone(), remote.clone(), prompt)));
    for outcome in pushes.join_all().await {
        outcome?.ok_or("a prompt timed out")?;
    }
    assert!(child.wait()?.success());
    println!("decode is back: it has {PROMPTS} prompts of {PAGES_PER_PROMPT} pages, and every byte is right");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let runtime = Runtime::builder().set("transport.interfaces", "lo").build()?;
    let device = &runtime.devices()[0];
    if std::env::args().nth(1).is_some() { decode(device).await } else { prefill(device).await }
}
