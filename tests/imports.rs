//! Holds the imports of `src` to one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

type Graph = BTreeMap<String, BTreeSet<String>>;

const ACTORS: [&str; 7] = ["communicator", "device", "loopback", "neighbours", "peer", "rail", "scheduler"];

fn files(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        _ if path.file_stem().is_some_and(|name| name == "tests" || name == "fixture") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// A file's code, without its comments and its tests.
fn code(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| !(line.starts_with("mod ") && line.ends_with("tests {")));
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// Which of the modules in `folder`, whose path is `prefix`, names which.
fn graph(folder: &str, prefix: &str) -> Graph {
    let mut graph = Graph::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let mut named = BTreeSet::new();
        for file in files(&path) {
            let depth = file.strip_prefix(&path).unwrap().iter().filter(|&part| part != "mod.rs").count();
            let code = code(&file);
            for prefix in [prefix.to_owned(), "super::".repeat(depth + 1)] {
                let word = |rest: &str| rest.chars().take_while(|it| it.is_alphanumeric() || *it == '_').collect();
                named.extend(code.split(&prefix).skip(1).map(word).filter(|other: &String| *other != name));
            }
        }
        graph.insert(name, named);
    }
    graph.retain(|name, _| name != "lib" && name != "mod");
    graph
}

/// What is left once every module that names none of the others has been taken away, again and again.
fn knot(mut graph: Graph) -> Graph {
    while let Some(leaf) = graph.iter().find(|(_, named)| named.iter().all(|other| !graph.contains_key(other))) {
        graph.remove(&leaf.0.clone());
    }
    graph
}

#[test]
fn a_cycle_is_found() {
    let edges = [("a", "b"), ("b", "a"), ("c", "d"), ("d", "std")];
    let graph = edges.map(|(from, to)| (from.to_owned(), BTreeSet::from([to.to_owned()]))).into();
    assert!(knot(graph).keys().eq(["a", "b"]));
}

#[test]
fn the_folders_of_src_form_no_cycle() {
    let graph = graph("src", "crate::");
    assert!(graph["ffi"].contains("api") && graph["actors"].contains("wire"));
    assert_eq!(knot(graph), Graph::new());
}

#[test]
fn no_actor_names_another_but_for_the_device_which_owns_the_peers() {
    let graph = graph("src/actors", "crate::actors::");
    let runners = ["router", "set"];
    let users = graph.iter().filter(|(name, _)| !runners.contains(&name.as_str()));
    let edges = users.flat_map(|(name, named)| named.iter().map(move |other| (name.as_str(), other.as_str())));
    let upward: Vec<_> = edges.filter(|(_, other)| ACTORS.contains(other) || runners.contains(other)).collect();
    assert_eq!(upward, [("device", "peer")]);
}
