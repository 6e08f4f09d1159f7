use multirail::{ErrorKind, Page, Rights, Token};

use super::lifetime::{Fate, LEN, Stage, each_stage_and_fate, watched};
use super::{Pair, finish, pattern, patterned, runtime, wait_for};

/// More than a link has in flight at once.
fn pages(len: usize) -> Vec<Page> {
    (0..LEN).step_by(len).map(|at| Page::new(at, LEN - len - at, len)).collect()
}

fn reversed(bytes: &[u8], len: usize) -> Vec<u8> {
    bytes.rchunks(len).flatten().copied().collect()
}

#[test]
fn batches_of_small_and_large_pages_land_before_their_notice_and_read_back() {
    for pair in Pair::of_each_kind() {
        for len in [1024, 16 * 1024, LEN] {
            let grant = patterned(&pair.devices[1], 0, LEN).grant(Rights::ReadWrite).unwrap();
            let token: Token = serde_json::from_str(&serde_json::to_string(&grant.token()).unwrap()).unwrap();
            let remote = pair.devices[0].remote(&token).unwrap();
            let write = remote.write(patterned(&pair.devices[0], 1, LEN), &pages(len), Some(7));
            drop(grant.notice());
            assert_eq!(finish(grant.notice()).unwrap(), 7);
            // SAFETY: the notice has come, and no other write is under way.
            assert!(unsafe { std::slice::from_raw_parts(grant.as_ptr(), LEN) } == reversed(&pattern(1, LEN), len));
            assert!(finish(write).is_ok() && grant.bytes().is_none());
            let read = finish(remote.read(patterned(&pair.devices[0], 2, LEN), &pages(len))).unwrap();
            assert!(*read == pattern(1, LEN));
        }
    }
}

#[test]
fn a_grant_reaches_only_its_own_part_with_its_own_rights() {
    let pair = Pair::new(&[]);
    let mut parts = patterned(&pair.devices[1], 1, 300).into_chunks(100);
    let (readable, writable) =
        (parts.remove(0).grant(Rights::Read).unwrap(), parts.remove(0).grant(Rights::Write).unwrap());
    let [reader, writer] = [&readable, &writable].map(|grant| pair.devices[0].remote(&grant.token()).unwrap());
    let local = || patterned(&pair.devices[0], 2, 200);

    assert_eq!(finish(reader.write_inline(b"x", 0, None)).unwrap_err().kind(), ErrorKind::Denied);
    assert_eq!(finish(writer.read(local(), &[Page::new(0, 0, 1)])).unwrap_err().error.kind(), ErrorKind::Denied);
    let twice = [Page::new(0, 0, 10), Page::new(50, 9, 1)];
    for pages in [&[Page::new(0, 1, 100)][..], &[Page::new(199, 0, 2)], &[Page::new(0, usize::MAX, 2)], &twice] {
        assert_eq!(finish(writer.write(local(), pages, None)).unwrap_err().error.kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(finish(writer.write_inline(&[0; 513], 0, None)).unwrap_err().kind(), ErrorKind::InvalidInput);

    finish(writer.write_inline(b"end", 97, None)).unwrap();
    let mut expected = pattern(1, 300);
    expected[197..200].copy_from_slice(b"end");
    assert_eq!([readable.bytes().unwrap(), &finish(writable.revoke()), &parts[0]].concat(), expected);
}

#[test]
fn a_revoked_stale_or_damaged_token_is_an_error_at_the_initiator() {
    let (ours, theirs) = (runtime(&[("timeouts.peer", "2s")]), runtime(&[]));
    let (device, owner) = (&ours.devices()[0], &theirs.devices()[0]);
    let grant = patterned(owner, 1, LEN).grant(Rights::ReadWrite).unwrap();
    let (text, used) = (grant.token().to_string(), device.remote(&grant.token()).unwrap());
    finish(used.write_inline(&[], 0, None)).unwrap();
    // The same memory under a new grant must not answer to the old token.
    let again = finish(grant.revoke()).grant(Rights::ReadWrite).unwrap();
    for remote in [used, device.remote(&text.parse().unwrap()).unwrap()] {
        for pages in [&pages(LEN)[..], &[]] {
            let failure = finish(remote.write(patterned(device, 2, LEN), pages, None)).unwrap_err();
            assert!(failure.error.kind() == ErrorKind::Denied && failure.to_string().contains("revoked"), "{failure}");
            assert_eq!(finish(remote.read(failure.buffer, pages)).unwrap_err().error.kind(), ErrorKind::Denied);
        }
    }
    for bad in [&text[..text.len() - 4], &text[..160], &format!("{text}AAAA")] {
        assert_eq!(bad.parse::<Token>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    let stale = device.remote(&again.token()).unwrap();
    drop(theirs);
    assert_eq!(finish(stale.write_inline(b"x", 0, None)).unwrap_err().kind(), ErrorKind::PeerLost);
    assert!(*finish(again.revoke()) == pattern(1, LEN));
}

#[test]
fn a_batch_may_be_dropped_forgotten_or_cancelled_at_any_stage() {
    let pair = Pair::new(&[("transport.eager_limit", "0")]);
    for (seed, (stage, fate)) in each_stage_and_fate() {
        let grant = patterned(&pair.devices[1], 99, LEN).grant(Rights::Write).unwrap();
        let (before, (region, freed)) = (pair.delivered(), watched(&pair.devices[0], pattern(seed, LEN)));
        let write = pair.devices[0].remote(&grant.token()).unwrap().write(region, &pages(4096), Some(seed));
        pair.reach(stage, before);
        match fate.befall(write).map(finish) {
            Some(Err(failure)) => {
                assert_eq!(failure.error.kind(), ErrorKind::Cancelled);
                let notice = grant.notice();
                assert!(
                    *failure.buffer == pattern(seed, LEN)
                        && finish(grant.revoke()).len() == LEN
                        && finish(notice).is_err()
                );
            }
            _ => assert!(
                finish(grant.notice()).unwrap() == seed
                    && *finish(grant.revoke()) == reversed(&pattern(seed, LEN), 4096)
            ),
        }
        if fate != Fate::Forget {
            wait_for("the buffer to be freed", freed);
        }
    }
}

#[test]
fn nothing_lands_after_a_revoke_in_the_middle_of_a_batch() {
    for pair in Pair::of_each_kind() {
        pair.runtimes[0].set("transport.eager_limit", "0").unwrap();
        let grant = patterned(&pair.devices[1], 0, LEN).grant(Rights::Write).unwrap();
        let write = pair.devices[0].remote(&grant.token()).unwrap().write(
            patterned(&pair.devices[0], 1, LEN),
            &pages(256),
            None,
        );
        pair.reach(Stage::Moving, 0);
        let region = finish(grant.revoke());
        let when_revoked = region.to_vec();
        match finish(write) {
            Ok(_) => assert!(when_revoked == reversed(&pattern(1, LEN), 256)),
            Err(failure) => assert_eq!(failure.error.kind(), ErrorKind::Denied),
        }
        assert!(*region == when_revoked);
    }
}
