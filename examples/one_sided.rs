//! Moves the pages of a KV cache into another runtime's memory, which takes no part until it is told.

use multirail::{ErrorKind, Page, Result, Rights, Runtime, Token};

const PAGE: usize = 64 * 1024;
const PAGES: usize = 64;

#[tokio::main]
async fn main() -> Result<()> {
    let runtime = || Runtime::builder().set("transport.interfaces", "lo").build();
    let (prefill, decode) = (runtime()?, runtime()?);
    let (prefill, decode) = (&prefill.devices()[0], &decode.devices()[0]);

    // The owner grants a region, and passes the token on by any means.
    let grant = decode.register(vec![0; PAGES * PAGE])?.grant(Rights::ReadWrite)?;
    let token: Token = grant.token().to_string().parse()?;

    // One request writes every page, each to a place of its own, and then leaves a notice.
    let remote = prefill.remote(&token)?;
    let cache = prefill.register((0..PAGES * PAGE).map(|at| (at / PAGE) as u8).collect())?;
    let reversed: Vec<_> = (0..PAGES).map(|page| Page::new(page * PAGE, (PAGES - 1 - page) * PAGE, PAGE)).collect();
    let cache = remote.write(cache, &reversed, Some(42)).await?;
    assert_eq!(grant.notice().await?, 42);

    // A few bytes need no region, and reading works like writing.
    remote.write_inline(b"done", 0, None).await?;
    let cache = remote.read(cache, &[Page::new(0, 0, PAGE)]).await?;
    assert!(cache[..4] == *b"done" && cache[4..PAGE].iter().all(|&byte| usize::from(byte) == PAGES - 1));

    // Revoking gives the bytes back to their owner, and the token is then refused.
    let region = grant.revoke().await;
    assert!((4..PAGES * PAGE).all(|at| usize::from(region[at]) == PAGES - 1 - at / PAGE));
    assert_eq!(remote.write_inline(b"late", 0, None).await.unwrap_err().kind(), ErrorKind::Denied);

    println!("moved {PAGES} pages of {PAGE} bytes, and every byte is right");
    Ok(())
}
