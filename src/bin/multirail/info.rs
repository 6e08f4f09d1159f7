//! `multirail info`: the devices and rails that a job would get with the present settings.

use multirail::{Config, DeviceInfo, Runtime};
use slog::{Drain, Level, Logger, Never, OwnedKVList, Record};

use crate::Result;
use crate::console::{self, Align};

pub(crate) fn run(json: bool) -> Result<()> {
    let runtime = Runtime::new(Config::load()?, Logger::root(Warnings, slog::o!()))?;
    let devices: Vec<&DeviceInfo> = runtime.devices().iter().map(|device| device.info()).collect();
    let text = if json {
        #[derive(serde::Serialize)]
        struct Listing<'a> {
            devices: Vec<&'a DeviceInfo>,
        }
        serde_json::to_string_pretty(&Listing { devices })? + "\n"
    } else {
        devices.into_iter().enumerate().map(describe).collect::<Vec<_>>().join("\n")
    };
    console::deliver(std::io::stdout(), &text)
}

fn describe((index, device): (usize, &DeviceInfo)) -> String {
    let DeviceInfo { name, provider, protocol, .. } = device;
    let place = device.pci_path.as_ref().map_or(String::new(), |path| format!(", at {path}"));
    let heading = ["  rail", "address", "speed"].map(String::from);
    let rails =
        device.rails.iter().map(|rail| [format!("  {}", rail.name), rail.address.clone(), speed(rail.speed_mbps)]);
    let rails = console::table(&[heading].into_iter().chain(rails).collect::<Vec<_>>(), Align::Left);
    let total = speed(device.speed_mbps);
    format!("device {index}: {name} (provider {provider}, protocol {protocol}, {total}{place})\n{rails}")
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
