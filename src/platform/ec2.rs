//! What suits each EC2 instance type that has EFA, as data. All that is known of the host comes from sysfs.

use std::fs;
use std::path::Path;

use crate::config::{Config, InstanceType};

type Pairs = &'static [(&'static str, &'static str)];

/// The advice for some instance types.
#[derive(Debug)]
struct Advice {
    /// Whole names, or the start of one and `*`.
    types: &'static [&'static str],
    /// NCCL's variables.
    variables: &'static [Pairs],
    /// Our settings, where EFA is the provider.
    settings: Pairs,
    /// The type has GPU Direct, so a lack of it means that something is not installed.
    has_direct: bool,
}

const BUFFERS: Pairs = &[("NCCL_BUFFSIZE", "8388608"), ("NCCL_P2P_NET_CHUNKSIZE", "524288")];
const HOPPER: Pairs =
    &[("NCCL_NVLS_CHUNKSIZE", "524288"), ("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288"), ("NCCL_NET_FORCE_FLUSH", "0")];
const ONE_DEVICE_PER_GPU: Pairs = &[("NCCL_NETDEVS_POLICY", "max:1")];
const SENDRECV: (&str, &str) = ("transport.protocol", "sendrecv");

const NONE: Advice = Advice { types: &["*"], variables: &[], settings: &[], has_direct: false };
const DIRECT: Advice = Advice { has_direct: true, ..NONE };

/// The first row that fits applies.
const ADVICE: &[Advice] = &[
    Advice { types: &["p3dn.24xlarge"], settings: &[SENDRECV, ("topology.copies", "4")], ..NONE },
    Advice { types: &["p4d.24xlarge", "p4de.24xlarge"], variables: &[BUFFERS], settings: &[SENDRECV], ..DIRECT },
    Advice { types: &["p5.4xlarge", "g5.48xlarge"], settings: &[SENDRECV], ..NONE },
    Advice { types: &["p5en.*", "p6-b200.*"], variables: &[BUFFERS, HOPPER, ONE_DEVICE_PER_GPU], ..DIRECT },
    Advice { types: &["p5*", "p6*", "p7*", "p8*", "p9*"], variables: &[BUFFERS, HOPPER], ..DIRECT },
    Advice { types: &["g7e.8xlarge"], variables: &[BUFFERS], settings: &[SENDRECV], ..NONE },
    Advice { types: &["g7e.12xlarge", "g7e.24xlarge", "g7e.48xlarge"], variables: &[BUFFERS], ..DIRECT },
    Advice { types: &["trn*"], ..DIRECT },
    Advice { types: &["inf*"], settings: &[SENDRECV], ..DIRECT },
];

/// An EC2 instance that has an EFA, or that the user says this host is.
#[derive(Debug)]
pub(crate) struct Instance {
    pub(crate) name: String,
    has_efa: bool,
    advice: &'static Advice,
}

impl Instance {
    pub(crate) fn of_this_host(config: &Config) -> Option<Self> {
        Self::read(Path::new("/sys"), &config.instance_type)
    }

    fn read(sysfs: &Path, setting: &InstanceType) -> Option<Self> {
        // Among a driver's files, only its devices have a PCI address for a name.
        let mut bound = fs::read_dir(sysfs.join("bus/pci/drivers/efa")).into_iter().flatten().flatten();
        let has_efa = bound.any(|entry| entry.file_name().to_string_lossy().contains(':'));
        let name = match setting {
            InstanceType::Named(name) => name.clone(),
            InstanceType::Auto if has_efa => {
                let name = fs::read_to_string(sysfs.join("devices/virtual/dmi/id/product_name"));
                name.map_or("an unknown EC2 instance".into(), |name| name.trim().to_owned())
            }
            InstanceType::Auto | InstanceType::None => return None,
        };
        let fits = |pattern: &&str| pattern.strip_suffix('*').map_or(name == *pattern, |start| name.starts_with(start));
        let advice = ADVICE.iter().find(|advice| advice.types.iter().any(fits)).unwrap_or(&NONE);
        Some(Self { name, has_efa, advice })
    }

    /// Changes only settings that are at their defaults. `filter` is the value of `FI_PROVIDER`.
    pub(crate) fn advise(&self, config: &mut Config, filter: Option<&str>) {
        // A broken EFA installation should be an error, and not a job that crawls over tcp.
        if self.has_efa && filter.is_none() && config.interfaces.is_default() {
            config.suggest("transport.provider", "efa", &self.name);
        }
        if config.provider.as_deref().or(filter).is_none_or(|provider| provider == "efa") {
            self.advice.settings.iter().for_each(|(key, value)| config.suggest(key, value, &self.name));
        }
    }

    /// For NCCL, which has this release, such as 21805 for 2.18.5, if that is known.
    pub(crate) fn variables(&self, release: Option<i32>) -> impl Iterator<Item = (&'static str, &'static str)> {
        let nvls_breaks_on_efa = release.is_some_and(|release| release < 21805);
        let advised = self.advice.variables.iter().copied().flatten().copied();
        advised.chain(nvls_breaks_on_efa.then_some(("NCCL_NVLS_ENABLE", "0")))
    }

    pub(crate) fn should_have_direct(&self) -> bool {
        self.advice.has_direct
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Protocol;

    fn host(product: &str, efa_files: &[&str], setting: &InstanceType) -> Option<Instance> {
        let sysfs = tempfile::tempdir().unwrap();
        let (dmi, driver) = (sysfs.path().join("devices/virtual/dmi/id"), sysfs.path().join("bus/pci/drivers/efa"));
        fs::create_dir_all(&dmi).unwrap();
        fs::write(dmi.join("product_name"), format!("{product}\n")).unwrap();
        efa_files.iter().for_each(|file| fs::create_dir_all(driver.join(file)).unwrap());
        Instance::read(sysfs.path(), setting)
    }

    fn with_efa(product: &str) -> Instance {
        host(product, &["bind", "0000:4f:00.0"], &InstanceType::Auto).unwrap()
    }

    #[test]
    fn advice_needs_an_efa_or_a_named_type() {
        assert!(host("p5.48xlarge", &[], &InstanceType::Auto).is_none());
        assert!(host("p5.48xlarge", &["bind", "module"], &InstanceType::Auto).is_none());
        assert!(host("p5.48xlarge", &["0000:4f:00.0"], &InstanceType::None).is_none());
        assert_eq!(host("PowerEdge", &[], &InstanceType::Named("trn2.48xlarge".into())).unwrap().name, "trn2.48xlarge");
    }

    #[test]
    fn each_type_gets_the_variables_of_its_row() {
        let counts = [
            ("p3dn.24xlarge", 0),
            ("p4de.24xlarge", 2),
            ("p5.4xlarge", 0),
            ("p5.48xlarge", 5),
            ("p5e.48xlarge", 5),
            ("p5en.48xlarge", 6),
            ("p6-b200.48xlarge", 6),
            ("p6-b300.48xlarge", 5),
            ("p6e-gb200.36xlarge", 5),
            ("g7e.24xlarge", 2),
            ("c5n.18xlarge", 0),
        ];
        for (product, count) in counts {
            assert_eq!(with_efa(product).variables(Some(21805)).count(), count, "{product}");
        }
        assert!(with_efa("c5n.18xlarge").variables(Some(21803)).eq([("NCCL_NVLS_ENABLE", "0")]));
    }

    #[test]
    fn the_users_settings_stand() {
        let advised = |settings: &[(&str, &str)], filter| {
            let mut config = Config::default();
            settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
            with_efa("p3dn.24xlarge").advise(&mut config, filter);
            (config.provider.unwrap_or_default(), config.protocol, config.topology.copies)
        };
        assert_eq!(advised(&[], None), ("efa".into(), Protocol::SendRecv, 4));
        assert_eq!(advised(&[("transport.protocol", "auto")], Some("efa")), (String::new(), Protocol::Auto, 4));
        assert_eq!(advised(&[], Some("tcp")), (String::new(), Protocol::Auto, 1));
        assert_eq!(advised(&[("transport.provider", "tcp")], None), ("tcp".into(), Protocol::Auto, 1));
        assert_eq!(advised(&[("transport.interfaces", "eth0")], None).0, "");
    }

    #[test]
    fn every_advised_setting_is_valid() {
        for (key, value) in ADVICE.iter().flat_map(|advice| advice.settings) {
            Config::default().set(key, value).unwrap();
        }
    }
}
