//! Fills the tree from hwloc's XML, in format 1 or 2.

use std::collections::BTreeMap;
use std::path::Path;

use quick_xml::Reader;
use quick_xml::escape::resolve_xml_entity;
use quick_xml::events::{BytesStart, Event};

use super::tree::{Function, PciAddress, Place, Tree, guid_byte, hex, parse_bus};
use crate::config::{echo, printable, read_text};
use crate::error::{Error, ErrorKind, Result};

const FILE_BYTES_MAX: usize = 16 << 20;
/// Real machines stay below 20.
const DEPTH_MAX: usize = 64;
/// GPUs, NICs and bridges together. NICs' virtual functions can make it thousands.
const PARTS_MAX: usize = 4096;
/// Grouping compares each GPU with each NIC.
const GPUS_MAX: usize = 128;
const NUMA_NODES_MAX: usize = 256;
const NAME_LEN_MAX: usize = 64;
/// Enough for 16,384 cores.
const BITMAP_WORDS_MAX: usize = 512;

/// The attributes that mean something here.
const KEYS: [&str; 12] = [
    "type",
    "version",
    "name",
    "value",
    "os_index",
    "cpuset",
    "nodeset",
    "osdev_type",
    "bridge_pci",
    "pci_busid",
    "pci_type",
    "pci_link_speed",
];

/// What a file says of a machine.
#[derive(Debug, Default)]
pub(super) struct Machine {
    pub(super) tree: Tree,
    pub(super) host: String,
    /// Network interfaces such as `eth0`, each with its PCI function.
    pub(super) interfaces: Vec<(PciAddress, String)>,
    /// RDMA devices such as `mlx5_0`.
    pub(super) rdma_devices: Vec<(PciAddress, String)>,
}

pub(super) fn load(path: &Path) -> Result<Machine> {
    let name = printable(&path.to_string_lossy());
    let refusal = |message| Error::new(ErrorKind::InvalidInput, message);
    let text = std::fs::metadata(path).and_then(|facts| match facts.is_file() {
        true => read_text(path, FILE_BYTES_MAX),
        false if facts.is_dir() => Err(std::io::Error::other("it is a directory")),
        false => Err(std::io::Error::other("it is a pipe or device; save the XML in a file")),
    });
    let text = text.map_err(|cause| refusal(format!("cannot read {name}: {cause}")))?;
    parse(&text).map_err(|(line, cause)| refusal(format!("{name}:{line}: {cause}")))
}

/// An error comes with its line.
pub(super) fn parse(text: &str) -> Result<Machine, (usize, String)> {
    let text = text.trim_start_matches('\u{feff}');
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut walk = Walk::default();
    loop {
        let start = reader.buffer_position() as usize;
        let outcome = match reader.read_event() {
            Ok(Event::Eof) if walk.open.is_empty() && walk.has_machine => return Ok(walk.machine),
            Ok(event) => walk.take(&event),
            Err(cause) => Err(broken(cause)),
        };
        outcome.map_err(|cause| (1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count(), cause))?;
    }
}

fn broken(cause: impl ToString) -> String {
    // The parser's message may quote any amount of the file.
    format!("not valid XML: {}", printable(&cause.to_string().chars().take(200).collect::<String>()))
}

fn not_hwloc(cause: &str) -> String {
    format!("{cause}; `lstopo FILE.xml` writes an hwloc topology")
}

#[derive(Default)]
struct Walk {
    machine: Machine,
    /// One for each element that has not been closed yet.
    open: Vec<Scope>,
    gpus: usize,
    has_root: bool,
    has_machine: bool,
}

/// Where the children of an element are.
#[derive(Clone, Default)]
struct Scope {
    above: Vec<Place>,
    /// The NIC that they describe.
    nic: Option<PciAddress>,
}

impl Walk {
    fn take(&mut self, event: &Event<'_>) -> Result<(), String> {
        match event {
            Event::Start(element) => {
                let scope = self.enter(element)?;
                self.open.push(scope);
            }
            Event::End(_) => drop(self.open.pop()),
            Event::DocType(text) if text.contains(&b'[') => {
                return Err("it defines entities or elements of its own, which hwloc never does".into());
            }
            Event::GeneralRef(name) if !name.is_char_ref() => {
                let name = String::from_utf8_lossy(name);
                resolve_xml_entity(&name).ok_or_else(|| broken(format!("unknown entity `{name}`")))?;
            }
            Event::Eof if !self.open.is_empty() => return Err("the file ends early; was it cut short?".into()),
            Event::Eof => return Err(not_hwloc("it describes no machine")),
            _ => {}
        }
        Ok(())
    }

    fn enter(&mut self, element: &BytesStart<'_>) -> Result<Scope, String> {
        if self.open.len() == DEPTH_MAX {
            return Err(format!("elements are nested more than {DEPTH_MAX} deep"));
        }
        let attributes = Attributes::of(element)?;
        let Some(mut scope) = self.open.last().cloned() else {
            return self.enter_root(element.name().as_ref(), &attributes).map(|()| Scope::default());
        };
        match (element.name().as_ref(), attributes.get("name"), attributes.get("value")) {
            (b"object", ..) => self.enter_object(&attributes, &mut scope)?,
            (b"info", Some("HostName"), Some(host)) => self.machine.host = host.into(),
            (b"info", Some("NodeGUID"), Some(guid)) => {
                if let Some(nic) = scope.nic.and_then(|nic| self.machine.tree.functions.get_mut(&nic)) {
                    nic.guid_byte = guid_byte(guid);
                }
            }
            _ => {}
        }
        let Machine { tree, interfaces, rdma_devices, .. } = &self.machine;
        for (count, limit, what) in [
            (tree.functions.len(), PARTS_MAX, "GPUs, NICs and bridges"),
            (interfaces.len() + rdma_devices.len(), PARTS_MAX, "interfaces"),
            (self.gpus, GPUS_MAX, "GPUs"),
            (tree.cores.len(), NUMA_NODES_MAX, "NUMA nodes"),
        ] {
            if count > limit {
                return Err(format!("there are more than {limit} {what}"));
            }
        }
        Ok(scope)
    }

    fn enter_root(&mut self, name: &[u8], attributes: &Attributes) -> Result<(), String> {
        if std::mem::replace(&mut self.has_root, true) {
            return Err("there is more after the end of the topology".into());
        }
        // Format 1 states no version.
        match (name, attributes.get("version").unwrap_or("1")) {
            (b"topology", version) if matches!(version.split('.').next(), Some("1" | "2")) => Ok(()),
            (b"topology", version) => Err(format!("it has format {}; only 1 and 2 can be read", echo(version))),
            (b"system", _) => Err(not_hwloc("this is a topology file of NCCL's")),
            _ => Err(not_hwloc(&format!("it begins with {}, not `topology`", echo(&String::from_utf8_lossy(name))))),
        }
    }

    fn enter_object(&mut self, attributes: &Attributes, scope: &mut Scope) -> Result<(), String> {
        let kind = attributes.require("type", |kind| Some(kind.to_ascii_lowercase()))?;
        match kind.as_str() {
            "machine" if self.has_machine => return Err("it describes more than one machine".into()),
            "machine" => self.has_machine = true,
            "numanode" => {
                let node = attributes.require("os_index", |index| index.parse().ok())?;
                let cores = ranges(&attributes.read("cpuset", bitmap)?.unwrap_or_default());
                if self.machine.tree.cores.insert(node, cores).is_some() {
                    return Err(format!("NUMA node {node} appears twice"));
                }
                // Format 1 has a node's buses inside it.
                scope.above = vec![Place::Numa(node)];
                return Ok(());
            }
            "bridge" if attributes.get("pci_busid").is_none() => {
                // As in `0000:[44-5c]`.
                let first_bus = |range: &str| parse_bus(&range.split('-').next()?.replace('[', ""));
                let (domain, bus) = attributes.require("bridge_pci", first_bus)?;
                scope.above.push(Place::Bus(domain, bus));
            }
            "bridge" | "pcidev" => self.enter_function(attributes, scope, kind == "bridge")?,
            "osdev" => self.name_nic(attributes, scope)?,
            _ => {}
        }
        // Format 2 has the buses beside the node, in whatever has the same cores. A package may have further nodes
        // that are only memory, and those have higher numbers.
        match attributes.read("nodeset", bitmap)?.as_deref() {
            Some([_, _, ..]) if kind == "machine" => {}
            Some(&[node, ..]) => scope.above = vec![Place::Numa(node)],
            _ => {}
        }
        Ok(())
    }

    fn enter_function(&mut self, attributes: &Attributes, scope: &mut Scope, is_bridge: bool) -> Result<(), String> {
        let address = attributes.require("pci_busid", PciAddress::parse)?;
        let [class, vendor, product] = attributes.require("pci_type", pci_type)?;
        let rate = |text: &str| text.replace(',', ".").parse::<f32>().ok().filter(|rate| (0.0..1e4).contains(rate));
        let link = attributes.read("pci_link_speed", rate)?.filter(|&rate| rate > 0.0);
        // lstopo can be told to leave the bridges out.
        if matches!(scope.above.last(), None | Some(Place::Numa(_))) {
            scope.above.push(Place::Bus(address.domain, address.bus));
        }
        let function = Function { address, above: scope.above.clone(), class, vendor, product, link, guid_byte: 0 };
        scope.nic = function.is_nic().then_some(address);
        if is_bridge {
            scope.above.push(Place::Bridge(address));
        }
        self.gpus += usize::from(function.accelerator_maker().is_some());
        let matters = function.is_nic() || function.is_bridge() || function.accelerator_maker().is_some();
        if matters && self.machine.tree.functions.insert(address, function).is_some() {
            return Err(format!("the PCI address {address} appears twice"));
        }
        Ok(())
    }

    fn name_nic(&mut self, attributes: &Attributes, scope: &Scope) -> Result<(), String> {
        let Some(nic) = scope.nic else { return Ok(()) };
        let names = match attributes.require("osdev_type", |kind| kind.parse::<u32>().ok())? {
            2 => &mut self.machine.interfaces,
            3 => &mut self.machine.rdma_devices,
            _ => return Ok(()),
        };
        let fits = |name: &str| (1..=NAME_LEN_MAX).contains(&name.len()) && !name.contains(char::is_control);
        names.push((nic, attributes.require("name", |name| fits(name).then(|| name.to_owned()))?));
        Ok(())
    }
}

struct Attributes(BTreeMap<&'static str, String>);

impl Attributes {
    fn of(element: &BytesStart<'_>) -> Result<Self, String> {
        let mut known = BTreeMap::new();
        // The parser's own search for repeats takes time in the square of the number of attributes.
        for attribute in element.attributes().with_checks(false) {
            let attribute = attribute.map_err(broken)?;
            let Some(key) = KEYS.into_iter().find(|key| key.as_bytes() == attribute.key.as_ref()) else { continue };
            if known.insert(key, attribute.unescape_value().map_err(broken)?.trim().to_owned()).is_some() {
                return Err(broken(format!("`{key}` is given twice")));
            }
        }
        Ok(Self(known))
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn read<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, String> {
        self.get(key).map(|text| parse(text).ok_or_else(|| format!("{} is not a valid {key}", echo(text)))).transpose()
    }

    fn require<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T, String> {
        self.read(key, parse)?.ok_or_else(|| format!("an object has no `{key}`"))
    }
}

/// The class, vendor and product in `0200 [1d0f:efa1] [1d0f:efa1] 00`.
fn pci_type(text: &str) -> Option<[u16; 3]> {
    let mut words = text.split(|c: char| c.is_whitespace() || "[]:".contains(c)).filter(|word| !word.is_empty());
    let mut next = || u16::try_from(hex(words.next()?)?).ok();
    Some([next()?, next()?, next()?])
}

/// The members of a set such as `0x000000ff,,0x0000000f`. Words have 32 bits, and an empty one is 0.
fn bitmap(text: &str) -> Option<Vec<u32>> {
    let mut members = Vec::new();
    // `0xf...f` stands for all higher bits, and format 1 uses it for "not known".
    for (index, word) in text.rsplit(',').map(str::trim).take_while(|&word| word != "0xf...f").enumerate() {
        let word = if word.is_empty() { Some(0) } else { hex(word) }.filter(|_| index < BITMAP_WORDS_MAX)?;
        members.extend((0..32).filter(|bit| word >> bit & 1 == 1).map(|bit| index as u32 * 32 + bit));
    }
    Some(members)
}

/// As Linux writes a list of cores.
fn ranges(cores: &[u32]) -> String {
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    cores.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}
