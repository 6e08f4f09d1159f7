//! `status --merge` on made-up jobs, which are copies of a real report. scripts/mpi-test has real ones.

use std::io::{Seek, Write};
use std::sync::LazyLock;

use serde_json::{Value, json};

use crate::command::{Outcome, multirail, run};
use crate::puppet::Puppet;

const PER_HOST: usize = 8;

/// A process with one peer, which one receive waits for.
static REAL: LazyLock<Value> = LazyLock::new(|| {
    let mut puppet = Puppet::start(&[]);
    puppet.hear_itself();
    puppet.say("receive 8");
    puppet.report_when(|activity| activity["request_count"] == 1);
    serde_json::from_str::<Value>(puppet.status(&["--json"]).success()).unwrap()["processes"][0].take()
});

fn identity(rank: usize) -> Value {
    json!({ "host": format!("gpu-{}", rank / PER_HOST), "pid": 100 + rank % PER_HOST })
}

fn activity(process: &mut Value) -> &mut Value {
    &mut process["runtimes"][0]["devices"][0]["activity"]
}

/// Each rank waits for the next.
fn ring(ranks: usize) -> Vec<Value> {
    let process = |rank| {
        let (mut process, next) = (REAL.clone(), identity((rank + 1) % ranks));
        (process["rank"], process["inner_pid"]) = (json!(rank), identity(rank)["pid"].clone());
        process["runtimes"][0]["identity"] = identity(rank);
        let own = activity(&mut process);
        (own["peers"][0]["host"], own["peers"][0]["pid"]) = (next["host"].clone(), next["pid"].clone());
        (own["requests"][0]["peer"], own["requests"][0]["age_seconds"]) = (next, json!(30));
        process
    };
    (0..ranks).map(process).collect()
}

fn merge(job: &[Value], silent_host: Option<usize>) -> Outcome {
    let mut file = tempfile::tempfile().unwrap();
    for (host, processes) in job.chunks(PER_HOST).enumerate().filter(|&(host, _)| Some(host) != silent_host) {
        let line = format!("{}\n", json!({ "host": format!("gpu-{host}"), "processes": processes }));
        file.write_all(line.as_bytes()).unwrap();
    }
    file.rewind().unwrap();
    run(multirail(&["status", "--merge"]).stdin(file))
}

#[test]
fn ten_thousand_ranks_take_a_few_lines() {
    let mut job = ring(10_000);
    let cycle = merge(&job, None);
    assert!(cycle.success().contains("\n10000 ranks wait in a cycle:\n") && cycle.stdout.lines().count() == 7);

    activity(&mut job[4321])["requests"] = json!([]);
    for rank in [79, 87] {
        activity(&mut job[rank])["peers"][0]["paths"][0]["health"] = json!("down");
    }
    assert_eq!(
        Vec::from_iter(merge(&job, None).success().lines()),
        [
            "10000 ranks on 1250 hosts, 9999 with a request older than 1 s",
            "rank 4321 on gpu-540 (pid 101) waits for nothing: its program is busy, or stuck outside multirail",
            "  9999 ranks wait behind that",
            "lo of gpu-10 is down on 2 paths to 2 hosts",
        ]
    );
}

#[test]
fn a_host_that_did_not_answer_is_told_from_a_rank_that_has_ended() {
    let mut job = ring(24);
    let outcome = merge(&job, Some(1));
    let lines =
        "gpu-1 (pid 100) is on a host that did not answer\n  16 ranks wait behind that\nno report came from gpu-1\n";
    assert!(outcome.code == Some(1) && outcome.stdout.ends_with(lines), "{outcome:#?}");
    job.pop();
    assert!(merge(&job, None).success().contains("gpu-2 (pid 107) is not in its host's report"));
}

#[test]
fn a_sick_rail_of_a_host_that_did_not_answer_is_blamed_on_that_host() {
    let mut job = ring(32);
    for rank in [0, 16, 24] {
        let peer = &mut activity(&mut job[rank])["peers"][0];
        (peer["host"], peer["paths"][0]["health"]) = (json!("gpu-1"), json!("down"));
    }
    let outcome = merge(&job, Some(1));
    assert!(outcome.stdout.contains("\nrail #0 of gpu-1 is down on 3 paths to 3 hosts\n"), "{outcome:#?}");
}

#[test]
fn ranks_that_share_a_name_are_all_counted_with_a_warning() {
    let mut job = ring(3);
    (job[2]["pid"], job[2]["runtimes"][0]["identity"]) = (json!(7), identity(1));
    let outcome = merge(&job, None);
    assert!(
        outcome.success().starts_with("3 ranks") && outcome.stderr.contains("go by gpu-0 (pid 101)"),
        "{outcome:#?}"
    );
}

#[test]
fn text_from_a_report_cannot_steer_the_terminal_or_add_a_line() {
    let mut job = ring(2);
    job[1]["error"] = json!("is\n\u{1b}[2J stopped");
    let outcome = merge(&job, None);
    assert!(outcome.success().lines().count() == 3 && !outcome.stdout.contains('\u{1b}'), "{outcome:#?}");
}

#[test]
fn input_with_no_report_is_an_error() {
    merge(&[], None).assert_failure("the input holds no report");
}
