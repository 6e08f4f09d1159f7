use std::net::TcpListener;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use multirail::{ErrorKind, Handle};
use tokio::task::JoinHandle;

use super::{MIB, PATIENCE, Pair, finish, pattern, patterned, runtime, wait_for};

#[test]
fn every_kind_of_send_meets_every_kind_of_receive_in_order() {
    for Pair { sender, receiver, devices, runtimes: _runtimes } in Pair::of_each_kind() {
        let lens = [0, 1, 8192, 8193, 300_000].into_iter().flat_map(|len| (0..4).map(move |kinds| (len, kinds)));
        let (mut sends, mut byte_sends) = (Vec::new(), Vec::new());
        for (seed, (len, kinds)) in (0..).zip(lens.clone()) {
            if kinds & 1 == 0 {
                let padded = [&[9; 3], &*pattern(seed, len), &[9; 2]].concat();
                sends.push(sender.send(devices[0].register(padded).unwrap(), 3..3 + len));
            } else {
                byte_sends.push(sender.send_bytes(pattern(seed, len)));
            }
        }
        for (seed, (len, kinds)) in (0..).zip(lens) {
            if kinds & 2 == 0 {
                let (region, got) = finish(receiver.recv(devices[1].register(vec![7; len + 9]).unwrap(), 5..)).unwrap();
                assert!(got == len && *region == [&[7; 5], &*pattern(seed, len), &[7; 4]].concat());
            } else {
                assert!(finish(receiver.recv_bytes(len)).unwrap() == pattern(seed, len));
            }
        }
        assert!(
            sends.into_iter().all(|send| finish(send).is_ok())
                && byte_sends.into_iter().all(|send| finish(send).is_ok())
        );
    }
}

#[test]
fn a_message_too_large_gives_both_sizes_and_the_stream_goes_on() {
    let pair = Pair::new(&[]);
    for len in [100, 100_000] {
        let sends = [1, 2].map(|seed| pair.sender.send_bytes(pattern(seed, len)));
        let failure = finish(pair.receiver.recv(patterned(&pair.devices[1], 0, 60), ..)).unwrap_err();
        assert_eq!(failure.error.kind(), ErrorKind::TooLarge { message: len, buffer: 60 });
        assert!(failure.to_string().contains(&format!("{len} bytes does not fit a buffer of 60")), "{failure}");
        assert_eq!(*failure.buffer, pattern(1, len)[..60]);
        let error = finish(pair.receiver.recv_bytes(len - 1)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TooLarge { message: len, buffer: len - 1 });
        assert!(sends.into_iter().all(|send| finish(send).is_ok()));
        pair.check_next_message(3);
    }
}

#[test]
fn bad_arguments_and_limits_give_the_buffer_back() {
    let pair = Pair::new(&[]);
    for (device, range, cause) in [(0, 5..11, "5..11"), (1, 0..1, "another device")] {
        let failure = finish(pair.sender.send(patterned(&pair.devices[device], 1, 10), range)).unwrap_err();
        assert!(failure.error.kind() == ErrorKind::InvalidInput && failure.to_string().contains(cause), "{failure}");
        assert_eq!(*failure.buffer, pattern(1, 10));
    }
    let _open: Vec<_> = (0..256).map(|_| pair.receiver.recv_bytes(1)).collect();
    assert_eq!(finish(pair.receiver.recv_bytes(1)).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn what_was_sent_before_a_close_still_arrives() {
    let Pair { sender, receiver, runtimes: [sending, receiving], .. } = Pair::new(&[]);
    (0..50).for_each(|seed| _ = finish(sender.send_bytes(pattern(seed, 100))).unwrap());
    finish(sender.close()).unwrap();
    drop(sending);
    assert!((0..50).all(|seed| finish(receiver.recv_bytes(100)).unwrap() == pattern(seed, 100)));
    let error = finish(receiver.recv_bytes(100)).unwrap_err();
    let rail = receiving.devices()[0].info().rails[0].name.as_str();
    assert!(error.peer().unwrap().contains(&std::process::id().to_string()) && error.rails() == [rail], "{error:?}");
}

#[test]
fn handles_travel_as_text_json_and_over_a_rendezvous() {
    let runtime = runtime(&[]);
    let mut listener = runtime.devices()[0].listen().unwrap();
    let (text, address) = (listener.handle().to_string(), listener.publish("127.0.0.1:0").unwrap());
    let json: Handle = serde_json::from_str(&serde_json::to_string(&listener.handle()).unwrap()).unwrap();
    for handle in [format!(" {text}\r\n").parse().unwrap(), json, Handle::fetch(address, PATIENCE).unwrap()] {
        assert!(finish(runtime.devices()[0].connect(&handle)).is_ok() && finish(listener.accept()).is_ok());
    }
    for bad in ["", "no handle!", &text[..100], &text.repeat(50), &format!("{}AAAA", &text[..156])] {
        assert_eq!(bad.parse::<Handle>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let handle = listener.handle();
    drop(listener);
    assert_eq!(finish(runtime.devices()[0].connect(&handle)).unwrap_err().kind(), ErrorKind::Refused);
    assert!(TcpListener::bind(address).is_ok(), "the rendezvous port is still taken");
}

#[test]
fn fetching_from_a_server_that_says_nothing_ends_in_time_and_names_it() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = mute.local_addr().unwrap();
    let error = Handle::fetch(address, Duration::from_millis(100)).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(&address.to_string()), "{error}");
    assert_eq!(Handle::fetch("no port", PATIENCE).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn tunables_change_while_traffic_runs_and_other_settings_do_not() {
    let pair = Pair::new(&[("transport.shared_memory", "false")]);
    let striped = || pair.devices[0].stats().unwrap().rails[0].bytes_sent;
    for (limit, expected) in [("8K", 0), ("0", 1000)] {
        pair.runtimes[0].set("transport.eager_limit", limit).unwrap();
        let receive = pair.receiver.recv_bytes(1000);
        finish(pair.sender.send_bytes(pattern(1, 1000))).unwrap();
        assert!(finish(receive).is_ok() && striped() == expected);
    }
    let send = pair.sender.send_bytes(pattern(2, 8 * MIB));
    let mut receive = pair.receiver.recv_bytes(8 * MIB);
    let mut stripes = ["4K", "1M"].into_iter().cycle();
    let bytes = wait_for("the message", || {
        pair.runtimes[0].set("transport.stripe_max", stripes.next()?).unwrap();
        receive.test()
    });
    assert!(bytes.unwrap() == pattern(2, 8 * MIB) && finish(send).is_ok());
    for (key, value) in [("transport.protocol", "sendrecv"), ("timeouts.peer", "soon"), ("timeout.peer", "1s")] {
        assert_eq!(pair.runtimes[0].set(key, value).unwrap_err().kind(), ErrorKind::Config);
    }
}

#[test]
fn a_future_is_woken_once_by_the_runtime_alone() {
    struct Count(AtomicUsize);
    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::SeqCst);
        }
    }
    for pair in Pair::of_each_kind() {
        let (wakes, mut receive) = (Arc::new(Count(AtomicUsize::new(0))), pair.receiver.recv_bytes(MIB));
        let waker = Waker::from(wakes.clone());
        assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
        thread::sleep(Duration::from_millis(100));
        assert_eq!(wakes.0.load(Ordering::SeqCst), 0);
        drop(pair.sender.send_bytes(pattern(1, MIB)));
        wait_for("the wake-up", || (wakes.0.load(Ordering::SeqCst) > 0).then_some(()));
        let Poll::Ready(bytes) = Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)) else {
            panic!("woken early")
        };
        assert!(bytes.unwrap() == pattern(1, MIB) && wakes.0.load(Ordering::SeqCst) == 1);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn sixty_four_tasks_share_one_runtime() {
    for placement in ["caller", "shared"] {
        let runtime = runtime(&[("runtime.placement", placement)]);
        let start = |number: u64| -> JoinHandle<multirail::Result<()>> {
            let device = runtime.devices()[0].clone();
            tokio::spawn(async move {
                let listener = device.listen()?;
                let (sender, receiver) = (device.connect(&listener.handle()).await?, listener.accept().await?);
                let mut region = device.register(vec![0; 40_000])?;
                for round in 0..10 {
                    let expected = pattern(number << 8 | round, 4000 * round as usize);
                    let (send, len) = (sender.send_bytes(expected.clone()), expected.len());
                    region = receiver.recv(region, ..).await.map(|(region, got)| (assert_eq!(got, len), region).1)?;
                    assert!(region[..len] == expected && send.await.is_ok());
                }
                Ok(())
            })
        };
        for task in (0..64).map(start).collect::<Vec<_>>() {
            tokio::time::timeout(PATIENCE, task).await.expect("a task hung").unwrap().unwrap();
        }
        wait_for("the streams to close", || (runtime.devices()[0].stats().unwrap().streams == 0).then_some(()));
    }
}
