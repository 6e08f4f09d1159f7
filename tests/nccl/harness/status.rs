//! What `multirail status` says of a running job.

use std::process::Command;

use serde_json::Value;

use super::Ranks;
use super::build::multirail_command;

impl Ranks {
    /// The one device of each rank.
    #[track_caller]
    pub(crate) fn devices(&mut self) -> Vec<Value> {
        let mut devices = None;
        self.wait_until("every rank gives its status", |ranks| {
            devices = ranks.pids().into_iter().map(only_device).collect();
            devices.is_some()
        });
        devices.unwrap()
    }

    /// Waits until every rank reports just these rails as down.
    #[track_caller]
    pub(crate) fn wait_for_rails_down(&mut self, rails: &[usize]) {
        let what = format!("the rails that are down are {rails:?}");
        self.wait_until(&what, |ranks| ranks.devices().iter().all(|device| rails_down(device) == rails));
    }
}

/// None if the process has not answered in time, as on a loaded machine.
fn only_device(pid: u32) -> Option<Value> {
    let mut status = Command::new(multirail_command().unwrap());
    let output = status.args(["status", "--json", &pid.to_string()]).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success())?;
    match report["processes"][0]["runtimes"][0]["devices"].as_array().map(Vec::as_slice) {
        Some([device]) => Some(device.clone()),
        _ => panic!("process {pid} does not have just one device: {report}"),
    }
}

fn rails_down(device: &Value) -> Vec<usize> {
    let rails = device["activity"]["rails"].as_array().unwrap();
    (0..rails.len()).filter(|&rail| rails[rail]["paths_down"] != 0 || rails[rail]["paths_up"] == 0).collect()
}
