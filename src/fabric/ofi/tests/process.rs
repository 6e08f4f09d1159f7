//! Effects on the whole process. Each test runs itself again in a process of its own.

use std::process::Command;

use super::rerun::alone;
use super::*;

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn descriptors_stay_flat_while_endpoints_and_fabrics_come_and_go() {
    alone(|| {
        drop(Side::open(Kind::Native));
        let at_start = open_descriptors();
        let mut pair = Pair::open(Kind::Native);
        let idle = open_descriptors();
        for _ in 0..10 {
            closing::interrupt_connections(&mut pair);
        }
        pair.until(|_| open_descriptors() == idle);

        // One socket is accepted, and has not been heard from.
        let to = pair.control();
        taken(pair.a.fabric.send_packet(Route::Control, to, &[]));
        pair.b.poll();
        drop(pair);
        assert_eq!(open_descriptors(), at_start);
    });
}

#[test]
fn a_child_program_inherits_no_network_socket() {
    alone(|| {
        let list = || String::from_utf8(Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap().stdout);
        // This process has itself inherited those of the tests that run beside it. They may enter the table later.
        let before = list().unwrap();
        let clean = || {
            let (listing, table) = (list().unwrap(), std::fs::read_to_string("/proc/net/tcp").unwrap());
            let inodes = table.lines().filter_map(|line| line.split_whitespace().nth(9));
            inodes.map(|inode| format!("socket:[{inode}]")).all(|it| !listing.contains(&it) || before.contains(&it))
        };
        let mut pair = Pair::open(Kind::Native);
        assert!(clean());
        let to = pair.control();
        pair.deliver(Route::Control, to);
        pair.until(|pair| pair.a.fabric.may_sleep() && pair.b.fabric.may_sleep() && clean());
    });
}

#[test]
fn a_forked_child_that_drops_a_fabric_leaves_its_parent_connected() {
    alone(|| {
        let mut pair = Pair::open(Kind::Native);
        let to = pair.control();
        pair.deliver(Route::Control, to);
        // SAFETY: the only other thread is the harness, which waits and holds no lock.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                drop(pair);
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        pair.deliver(Route::Control, to);
    });
}
