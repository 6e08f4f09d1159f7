//! `multirail info`: the devices and rails that a job would get with the present settings.

use std::path::Path;

use multirail::host::{self, Kind, Node, Tree};
use multirail::{Config, DeviceInfo, Runtime};
use slog::{Drain, Level, Logger, Never, OwnedKVList, Record};

use crate::Result;
use crate::console::{self, Align};

#[derive(serde::Serialize)]
struct Listing {
    devices: Vec<DeviceInfo>,
    tree: Vec<Node>,
}

/// `topology` is the hwloc file of a machine to show in place of this one.
pub(crate) fn run(json: bool, topology: Option<&Path>) -> Result<()> {
    let (config, log) = (Config::load()?, Logger::root(Warnings, slog::o!()));
    let (tree, devices) = match topology {
        Some(path) => host::forecast(path, &config, &log)?,
        None => {
            let runtime = Runtime::new(config, log)?;
            (Tree::of_this_host(), runtime.devices().iter().map(|device| device.info().clone()).collect())
        }
    };
    let listing = Listing { tree: tree.outline(&devices), devices };
    let mut text;
    if json {
        text = serde_json::to_string_pretty(&listing)? + "\n";
    } else {
        text = listing.devices.iter().enumerate().map(describe).collect::<Vec<_>>().join("\n");
        if !listing.tree.is_empty() {
            text += "\nmachine\n";
            draw(&listing.tree, "", &mut text);
        }
    }
    console::deliver(std::io::stdout(), &text)
}

fn describe((index, device): (usize, &DeviceInfo)) -> String {
    let DeviceInfo { name, provider, protocol, .. } = device;
    let place = device.pci_path.as_ref().map_or(String::new(), |path| format!(", at {path}"));
    let heading = ["  rail", "address", "speed"].map(String::from);
    let rails = device.rails.iter().map(|rail| {
        let address = Some(&rail.address).filter(|address| !address.is_empty()).or(rail.pci_address.as_ref());
        [format!("  {}", rail.name), address.cloned().unwrap_or_default(), speed(rail.speed_mbps)]
    });
    let rails = console::table(&[heading].into_iter().chain(rails).collect::<Vec<_>>(), Align::Left);
    let total = speed(device.speed_mbps);
    format!("device {index}: {name} (provider {provider}, protocol {protocol}, {total}{place})\n{rails}")
}

fn draw(nodes: &[Node], margin: &str, text: &mut String) {
    for (index, node) in nodes.iter().enumerate() {
        let (branch, trunk) = if index + 1 == nodes.len() { ("└─", "  ") } else { ("├─", "│ ") };
        *text += &format!("{margin}{branch} {}\n", caption(node));
        draw(&node.children, &format!("{margin}{trunk} "), text);
    }
}

fn caption(Node { kind, id, label, devices, .. }: &Node) -> String {
    let plural = if devices.len() == 1 { "" } else { "s" };
    let devices = format!("device{plural} {}", devices.iter().map(usize::to_string).collect::<Vec<_>>().join(", "));
    match kind {
        Kind::Cpu if label.is_empty() => format!("CPU {id}"),
        Kind::Cpu => format!("CPU {id} (cores {})", console::harmless(label)),
        Kind::Bus => format!("bus {id}"),
        Kind::Switch => format!("switch {id}"),
        Kind::Gpu => format!("GPU {id} {label}, uses {devices}"),
        Kind::Nic => format!("NIC {id} {label}, in {devices}"),
    }
}

fn speed(mbps: u64) -> String {
    format!("{} Gbit/s", mbps as f64 / 1e3)
}

/// Shows the runtime's warnings, and its account of discovery when `log.level` is `debug`.
struct Warnings;

impl Drain for Warnings {
    type Ok = ();
    type Err = Never;

    fn log(&self, record: &Record<'_>, _: &OwnedKVList) -> Result<(), Never> {
        match record.level() {
            Level::Info => {}
            Level::Debug | Level::Trace => console::note(record.msg()),
            _ => console::note(format_args!("warning: {}", record.msg())),
        }
        Ok(())
    }
}
