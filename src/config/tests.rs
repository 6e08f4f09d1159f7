use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn environment(variables: &[(&str, &str)]) -> Environment {
    Environment::new(variables.iter().map(|&(name, value)| (name.into(), value.into())))
}

pub(super) fn from_variables(variables: &[(&str, &str)]) -> Result<Config> {
    Config::layered(None, &environment(variables))
}

pub(super) fn from_both(text: &str, variables: &[(&str, &str)]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    from_variables(&[variables, &[("MULTIRAIL_CONFIG", file.path().to_str().unwrap())]].concat())
}

fn fault(text: &str) -> String {
    let error = Config::from_toml(text, "site.toml").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    error.to_string()
}

fn values(config: &Config) -> Vec<String> {
    SETTINGS.iter().map(|setting| (setting.show)(config)).collect()
}

#[test]
fn every_variable_reaches_its_field() {
    let variables = [
        ("MULTIRAIL_PROVIDER", "TCP;ofi_rxm"),
        ("MULTIRAIL_PROTOCOL", "SendRecv"),
        ("MULTIRAIL_INTERFACES", "^enP2"),
        ("MULTIRAIL_SHARED_MEMORY", "off"),
        ("MULTIRAIL_EAGER_LIMIT", "0"),
        ("MULTIRAIL_STRIPE_MIN", "128K"),
        ("MULTIRAIL_STRIPE_MAX", "2MiB"),
        ("MULTIRAIL_PLACEMENT", "CALLER"),
        ("MULTIRAIL_PIN", "No"),
        ("MULTIRAIL_PEER_TIMEOUT", "Off"),
        ("MULTIRAIL_PATH_TIMEOUT", "500ms"),
        ("MULTIRAIL_LINGER", "2"),
        ("MULTIRAIL_PROGRESS", "Auto"),
        ("MULTIRAIL_AV_TYPE", "table"),
        ("MULTIRAIL_CQ_BATCH", "7"),
        ("MULTIRAIL_GROUPS", "ib0+ib1,ib0"),
        ("MULTIRAIL_DEVICE_RAILS", "4"),
        ("MULTIRAIL_DEVICE_COPIES", "2"),
        ("MULTIRAIL_LATENCY", "75us"),
        ("MULTIRAIL_GPU_DIRECT", "off"),
        ("MULTIRAIL_GPU_DMABUF", "0"),
        ("MULTIRAIL_GPU_FLUSH", "CUDA"),
        ("MULTIRAIL_INSTANCE_TYPE", "P5.48xlarge"),
        ("MULTIRAIL_ABORT_ON_ERROR", "1"),
        ("MULTIRAIL_RMA", "off"),
        ("MULTIRAIL_RULES", "max_ranks=8,channels=2"),
        ("MULTIRAIL_MPI_CONTEXTS", "3"),
        ("MULTIRAIL_STATUS", "off"),
        ("MULTIRAIL_METRICS_DIR", "/m"),
        ("MULTIRAIL_METRICS_INTERVAL", "1s"),
        ("MULTIRAIL_METRICS_ADDRESS", "[::1]:9"),
        ("MULTIRAIL_TRACE_DIR", "/t"),
        ("MULTIRAIL_TRACE_EVENTS", "5"),
        ("MULTIRAIL_LOG_LEVEL", "WARNING"),
    ];
    assert_eq!(variables.len(), SETTINGS.len());
    let config = from_variables(&variables).unwrap();
    assert_eq!(config.provider.as_deref(), Some("tcp;ofi_rxm"));
    assert_eq!((config.protocol, config.placement, config.pin), (Protocol::SendRecv, Placement::Caller, false));
    assert!(!config.shared_memory);
    assert!(!config.interfaces.admits("enP2s0") && config.interfaces.admits("enp2s0"));
    let expected = Tunables {
        eager_limit: Some(0),
        stripe_min: 128 << 10,
        stripe_max: 2 << 20,
        peer_timeout: None,
        path_timeout: Duration::from_millis(500),
        linger: Duration::from_secs(2),
        log_level: slog::FilterLevel::Warning,
    };
    assert_eq!(config.tunables, expected);
    assert_eq!(config.fabric, FabricOptions { progress: Progress::Auto, av_type: AvType::Table, cq_batch: 7 });
    let TopologyOptions { groups, rails, copies, latency } = config.topology.clone();
    assert_eq!(groups.0, [vec!["ib0", "ib1"], vec!["ib0"]]);
    assert_eq!((rails, copies, latency), (Some(4), 2, Some(Duration::from_micros(75))));
    assert_eq!(config.gpu, GpuOptions { direct: false, dmabuf: false, flush: Flush::Cuda });
    assert_eq!(config.instance_type, InstanceType::Named("p5.48xlarge".into()));
    assert_eq!((config.mpi_contexts, config.nccl.rma, config.nccl.rules.0[0].channels), (3, false, Some(2)));
    let (metrics_dir, trace_dir, metrics_address) = (Some("/m".into()), Some("/t".into()), "[::1]:9".parse().ok());
    let metrics_interval = Duration::from_secs(1);
    let expected =
        Monitoring { status: false, metrics_dir, metrics_interval, metrics_address, trace_dir, trace_events: 5 };
    assert_eq!(config.monitoring, expected);
    assert!(config.warnings().is_empty());
    assert_eq!(values(&Config::from_toml(&config.to_string(), "printed").unwrap()), values(&config));
}

#[test]
fn variables_override_the_file_which_overrides_defaults() {
    let text = "[transport]\nprotocol = 'rdma'\nprovider = 'efa'\n";
    let config = from_both(text, &[("MULTIRAIL_PROVIDER", "Auto")]).unwrap();
    assert_eq!((config.provider.as_deref(), config.protocol), (None, Protocol::Rdma));
    assert_eq!(config.source("transport.provider").to_string(), "MULTIRAIL_PROVIDER");
    assert!(config.source("transport.protocol").to_string().ends_with(":2"));
    assert_eq!(config.source("log.level").to_string(), "default");
}

#[test]
fn providers_are_a_list_to_take_or_to_leave_out() {
    let read = |value| Config::from_toml(&format!("transport.provider = {value}"), "site.toml").map(|it| it.provider);
    assert_eq!(read("['EFA', 'tcp;ofi_rxm']").unwrap().as_deref(), Some("efa,tcp;ofi_rxm"));
    assert_eq!(read("'efa-direct,efa'").unwrap().as_deref(), Some("efa-direct,efa"));
    assert_eq!(read("'^efa, verbs'").unwrap().as_deref(), Some("^efa,verbs"));
    for wrong in ["'^'", "'efa,'", "'efa,auto'", "'^auto'", "[]", "'efa tcp'"] {
        assert!(read(wrong).is_err(), "{wrong}");
    }
}

#[test]
fn an_mpi_rank_logs_only_warnings_unless_told_otherwise() {
    let level = |variables| from_variables(variables).unwrap().for_mpi_rank().tunables.log_level;
    assert_eq!(level(&[]), slog::FilterLevel::Warning);
    assert_eq!(level(&[("MULTIRAIL_LOG_LEVEL", "info")]), slog::FilterLevel::Info);
}

#[test]
fn an_empty_variable_counts_as_unset() {
    for empty in ["", " ", "\r", "\"\""] {
        let config = from_both("transport.protocol = 'rdma'", &[("MULTIRAIL_PROTOCOL", empty)]).unwrap();
        assert_eq!(config.protocol, Protocol::Rdma);
        assert!(from_variables(&[("MULTIRAIL_CONFIG", empty)]).is_ok());
    }
}

#[test]
fn quotes_and_line_ends_around_a_variable_are_dropped() {
    for value in ["rdma\r", " rdma ", "\"rdma\"", "'rdma'\r"] {
        assert_eq!(from_variables(&[("MULTIRAIL_PROTOCOL", value)]).unwrap().protocol, Protocol::Rdma);
    }
}

#[test]
fn a_variable_that_is_not_utf8_is_named() {
    let bytes = |bytes: &[u8]| OsString::from_vec(bytes.to_vec());
    let load = |name| Config::layered(None, &Environment::new([(bytes(name), bytes(b"eth\xff"))]));
    assert_eq!(
        load(b"MULTIRAIL_INTERFACES").unwrap_err().to_string(),
        "MULTIRAIL_INTERFACES: `eth\u{fffd}` is not UTF-8"
    );
    assert_eq!(load(b"MULTIRAIL_\xff").unwrap().warnings().len(), 1);
    assert!(load(b"OTHER\xff").unwrap().warnings().is_empty());
}

#[test]
fn a_misspelt_variable_gets_a_suggestion() {
    for (written, meant) in [
        ("MULTIRAIL_PROTOCL", "MULTIRAIL_PROTOCOL"),
        ("MULTIRAIL_INTERFACE", "MULTIRAIL_INTERFACES"),
        ("multirail_provider", "MULTIRAIL_PROVIDER"),
        ("MULTIRAIL_TIMEOUTS_PEER", "MULTIRAIL_PEER_TIMEOUT"),
        ("MULTIRAIL_CONFIG_FILE", "MULTIRAIL_CONFIG"),
        ("MULTIRAIL_LOG", "MULTIRAIL_LOG_LEVEL"),
    ] {
        let config = from_variables(&[(written, "x")]).unwrap();
        assert_eq!(config.warnings(), [format!("ignoring unknown variable `{written}`; did you mean `{meant}`?")]);
    }
    let config = from_variables(&[("MULTIRAIL_ZEBRA", "1"), ("MULTIRAIL_TEST_SEED", "1")]).unwrap();
    assert!(matches!(config.warnings(), [only] if only.contains("ZEBRA`; the variables are MULTIRAIL_PROVIDER, ")));
}

#[test]
fn toml_types_are_taken_for_what_they_say() {
    let text = "transport = { interfaces = ['^lo', 'docker'], eager_limit = 0x400, stripe_max = 1e6 }\n\
                runtime.pin = 0\n[timeouts]\npeer = false\npath = 0.25\nlinger = 1_0";
    let config = Config::from_toml(text, "site.toml").unwrap();
    assert_eq!((config.interfaces.to_string().as_str(), config.pin), ("^lo,docker", false));
    let Tunables { eager_limit, stripe_max, peer_timeout, path_timeout, linger, .. } = config.tunables;
    assert_eq!((eager_limit, stripe_max, peer_timeout), (Some(1024), 1_000_000, None));
    assert_eq!((path_timeout.as_millis(), linger.as_secs()), (250, 10));
}

#[test]
fn a_wrong_value_is_reported_with_its_place_and_the_choices() {
    assert_eq!(
        fault("# site\r\n[transport]\r\nprotocol = 'rmda'\r\n"),
        "site.toml:3: invalid value `rmda` for transport.protocol; expected one of auto, rdma, sendrecv"
    );
    let error = from_variables(&[("MULTIRAIL_PEER_TIMEOUT", "0")]).unwrap_err().to_string();
    assert!(
        error
            .starts_with("MULTIRAIL_PEER_TIMEOUT: invalid value `0` for timeouts.peer; expected a duration from 500ms")
    );
    assert!(error.ends_with("or off"));
}

#[test]
fn each_kind_of_fault_in_a_file_is_explained() {
    for (text, expected) in [
        (
            "[transport]\nprotocl = 1",
            ":2: unknown key `protocl` in [transport]; did you mean `protocol`? valid keys: p",
        ),
        (
            "[transport]\nplacement = 1",
            ":2: unknown key `placement` in [transport]; did you mean `placement` in [runtime]?",
        ),
        ("[timeouts]\npeer_timeout = 1", "did you mean `peer`?"),
        ("[log]\nzebra = 1\napple = 1", ":2: unknown key `zebra` in [log]; valid keys: level"),
        ("provider = 'tcp'", ":1: unknown key `provider` outside any section; did you mean `provider` in [transport]?"),
        (
            "\n[timeout]",
            ":2: unknown section `timeout`; did you mean [timeouts]? valid sections: transport, runtime, t",
        ),
        ("log = 'debug'", ":1: `log` is a section; write [log]"),
        ("log.level = ['info']", ":1: log.level takes a single value, not `['info']`"),
        ("transport.interfaces = [0]", ":1: transport.interfaces takes a list of strings, not `[0]`"),
        ("[transport]\neager_limit = 8K # small", "; write `eager_limit = \"8K\"`"),
        ("[log]\nlevel = \u{201c}info\u{201d}", "; write `level = \"info\"`"),
        ("[log]\nlevel = 'info'\nlevel = 'off'", ":3: `level = 'off'` is not valid TOML: duplicate key"),
        ("transport.eager_limit = '65K'", "expected a size from 0B to 64KiB"),
        ("transport.eager_limit = 8.000", "invalid value `8.000`"),
        ("transport.stripe_min = 99999999999999999999999999999999999999999999", "expected a size from 128B to 1GiB"),
        ("transport.provider = 't\u{441}p'", "(U+0441 is not ASCII)"),
        ("transport.interfaces = []", "invalid value `` for transport.interfaces; expected auto, or"),
        ("timeouts.peer = 1e300", "expected a duration"),
        ("log.level = \"\\u001b[2J\"", "invalid value `\\u{1b}[2J`"),
    ] {
        assert!(fault(text).contains(expected), "{}", fault(text));
    }
}

/// `levels` of inline tables, each with a key of as many parts.
fn nested(levels: usize) -> String {
    format!("a = {}1{}", format!("{{{}a = ", "a.".repeat(levels - 1)).repeat(levels), "}".repeat(levels))
}

fn fault_on_a_small_stack(text: String) -> String {
    std::thread::Builder::new().stack_size(256 << 10).spawn(move || fault(&text)).unwrap().join().unwrap()
}

#[test]
fn over_deep_toml_is_refused_in_a_short_message() {
    let dotted = |depth| format!("{}a", "a.".repeat(depth));
    for text in [
        format!("a = {}", "[".repeat(500_000)),
        format!("a = {}", "{a=".repeat(200_000)),
        format!("{} = 1", dotted(200_000)),
        format!("[{}]", dotted(200_000)),
        nested(9),
        nested(70),
    ] {
        let message = fault_on_a_small_stack(format!("# deep\n{text}"));
        assert_eq!(message, "site.toml:2: brackets or dotted keys are nested more than 8 deep");
    }
    assert!(fault_on_a_small_stack(nested(8)).contains("unknown section"));
}

#[test]
fn toml_of_too_many_parts_is_refused() {
    for part in ["{a.a.a.a.a.a.a=1},", "{},", "1,"] {
        let message = fault(&format!("a = [{}]", part.repeat(50_000)));
        assert_eq!(message, "site.toml:1: the file has more than 16384 keys and values");
    }
}

#[test]
fn a_syntax_error_is_named_before_the_depth_that_follows_from_it() {
    let message = fault(&"a = [\n".repeat(20));
    assert!(message.starts_with("site.toml:2: ") && message.contains("is not valid TOML"), "{message}");
    // Within the string the line is only text, but the search for advice parses it alone.
    let message = fault_on_a_small_stack(format!("x = \"\"\"\n\"=\".{} # \\q\n\"\"\"", nested(70)));
    assert!(message.starts_with("site.toml:2: ") && message.contains("is not valid TOML"), "{message}");
}

#[test]
fn a_default_stripe_bound_gives_way_but_a_chosen_one_does_not() {
    let bounds = |config: Config| (config.tunables.stripe_min, config.tunables.stripe_max);
    assert_eq!(bounds(from_variables(&[("MULTIRAIL_STRIPE_MAX", "4K")]).unwrap()), (4096, 4096));
    assert_eq!(bounds(from_variables(&[("MULTIRAIL_STRIPE_MIN", "4M")]).unwrap()), (4 << 20, 4 << 20));
    let crossed = "[transport]\nstripe_min = '8K'\nstripe_max = '4K'";
    assert_eq!(
        fault(crossed),
        "site.toml:2: transport.stripe_min is 8KiB, but must not exceed transport.stripe_max, \
         which is 4KiB (site.toml:3)"
    );
    assert_eq!(bounds(from_both(crossed, &[("MULTIRAIL_STRIPE_MAX", "16K")]).unwrap()), (8192, 16384));
}

#[test]
fn a_stripe_bound_that_gave_way_returns_to_its_default() {
    for (key, squeezing, easing) in [(STRIPE_MAX, "4K", "2M"), (STRIPE_MIN, "4M", "32K")] {
        let [mut by_detour, mut at_once] = [(); 2].map(|()| Config::default());
        by_detour.set(key, squeezing).unwrap();
        by_detour.set(key, easing).unwrap();
        at_once.set(key, easing).unwrap();
        assert_eq!(by_detour.to_string(), at_once.to_string());
    }
}

#[test]
fn a_refused_set_changes_nothing() {
    let mut config = Config::default();
    config.set("transport.stripe_max", "128K").unwrap();
    let before = config.to_string();
    assert!(config.set("transport.stripe_min", "1M").is_err());
    assert!(config.set("transport.provider", "efa,^tcp").is_err());
    let unknown = config.set("provider", "tcp").unwrap_err().to_string();
    assert!(unknown.starts_with("unknown setting `provider`; did you mean `transport.provider`?"), "{unknown}");
    assert_eq!(config.to_string(), before);
}

#[test]
fn the_manual_lists_every_setting_with_its_default_and_true_values() {
    let manual = include_str!("../../docs/configuration.md");
    let rows = manual.lines().filter(|line| line.starts_with('|') && line.contains("`MULTIRAIL_"));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split('|').skip(1).map(str::trim).collect()).collect();
    assert_eq!(rows.len(), SETTINGS.len());
    for (row, setting) in rows.iter().zip(SETTINGS) {
        let default = (setting.show)(&Config::default());
        assert_eq!(row[..3], [setting.key, setting.variable, &default].map(|cell| format!("`{cell}`")));
        let listed: Vec<_> = row[3].split('`').skip(1).step_by(2).collect();
        for value in &listed {
            Config::default().set(setting.key, value).unwrap();
        }
        // Where the manual gives a range or a closed list, it is the one that errors give.
        let expected = Config::default().set(setting.key, "?/").unwrap_err().to_string();
        assert!(row[3].ends_with("...") || listed.iter().all(|value| expected.contains(value)), "{expected}");
    }
    let example = manual.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(Config::from_toml(example, "manual").unwrap().provider.as_deref(), Some("tcp"));
}

#[test]
fn the_full_example_gives_every_setting_its_default_and_variable() {
    let text = include_str!("../../config/multirail.toml");
    let config = Config::from_toml(text, "example").unwrap();
    assert_eq!(values(&config), values(&Config::default()));
    for setting in SETTINGS {
        let Source::File { line, .. } = config.source(setting.key) else { panic!("{} is missing", setting.key) };
        assert!(text.lines().nth(line - 1).unwrap().ends_with(setting.variable));
    }
}

/// Lines that are mostly right, so that cases get past the parser and many load.
fn plausible_document() -> impl Strategy<Value = String> {
    let value = prop_oneof![
        "\"[0-9]{1,4}(\\.[0-9]{1,3})?(|K|MiB|ms|s|min)\"",
        "'(auto|off|rdma|caller|debug|yes)'",
        "'[\\^=]{0,2}[a-zA-Z0-9,; ]{0,12}'",
        "[-+]?(0x)?[0-9]{1,30}(e[0-9]{1,3})?",
        "[\\[\\]{}=,.'\"a1\\\\ \r\n#\u{feff}\u{e9}]{0,12}",
    ];
    let line = (0..SETTINGS.len(), value).prop_map(|(index, value)| format!("{} = {value}\n", SETTINGS[index].key));
    proptest::collection::vec(line, 1..3).prop_map(|lines| lines.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_is_refused_with_its_place_or_prints_back_the_same(
        text in prop_oneof![4 => plausible_document(), 1 => "(?s).{0,60}"],
        name in "(?s).{0,8}",
    ) {
        match Config::from_toml(&text, &name) {
            Ok(config) => {
                let again = Config::from_toml(&config.to_string(), "printed").unwrap();
                prop_assert_eq!((values(&again), again.tunables), (values(&config), config.tunables));
                prop_assert_eq!(again.interfaces, config.interfaces);
            }
            Err(error) => {
                let place = format!("{}:", printable(&name));
                prop_assert!(error.to_string().starts_with(&place), "{}", error);
            }
        }
    }
}
