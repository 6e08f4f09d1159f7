//! Keeping a sweep on one host off the network.

use crate::console;

/// Keeps the built-in plugin, libfabric's socket providers and the plugins that we know of on `lo`.
///
/// # Safety
///
/// The process has one thread.
pub(super) unsafe fn confine(foreign_plugin: bool) {
    let given = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if given("MULTIRAIL_INTERFACES").is_some_and(|interfaces| interfaces != "lo") {
        console::note("ignoring MULTIRAIL_INTERFACES: without --listen or --connect the sweep runs over loopback");
    }
    let mut variables = vec![("MULTIRAIL_INTERFACES", "lo")];
    // A site's groups name its real NICs, which would leave `lo` out. Groups of `lo` itself make sense here.
    if !given("MULTIRAIL_GROUPS").is_some_and(|groups| groups.to_string_lossy().split([',', '+']).any(|it| it == "lo"))
    {
        variables.push(("MULTIRAIL_GROUPS", "auto"));
    }
    if foreign_plugin {
        let interfaces = ["FI_TCP_IFACE", "FI_NET_IFACE", "FI_SOCKETS_IFACE", "FI_UDP_IFACE", "NCCL_SOCKET_IFNAME"];
        variables.extend(interfaces.map(|name| (name, "lo")));
        // aws-ofi-nccl leaves out `lo` unless this list is replaced.
        variables.push(("OFI_NCCL_EXCLUDE_TCP_IF", "docker0"));
        if given("FI_PROVIDER").or(given("MULTIRAIL_PROVIDER")).is_none() {
            variables.push(("FI_PROVIDER", "tcp,net"));
        }
    }
    for (name, value) in variables {
        // SAFETY: the caller vouches that no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
}
