//! Checks every declaration against the installed C headers. `CPATH` selects other headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use crate::constants::{CONSTANTS, NEWER_CONSTANTS};
use crate::types::{FIXED, GROWING, NEWER, PREFIXES};

pub(crate) struct Structure {
    pub(crate) name: &'static str,
    pub(crate) size: usize,
    /// Name, offset and size.
    pub(crate) fields: &'static [(&'static str, usize, usize)],
}

/// Has the C compiler check each claim, and returns its complaints.
fn refute(claims: &[String]) -> Option<String> {
    let mut source = String::from("#include <stddef.h>\n");
    for header in ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_eq", "fi_errno", "fi_ext", "fi_rma", "fi_tagged"]
    {
        writeln!(source, "#include <rdma/{header}.h>").unwrap();
    }
    for claim in claims {
        writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    }
    let mut compiler = Command::new(std::env::var_os("CC").unwrap_or("cc".into()))
        .args(["-w", "-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

fn assert_match(constants: &[(&str, u64)], structures: &[(&[Structure], &str)]) {
    let mut claims: Vec<_> =
        constants.iter().map(|(name, value)| format!("(unsigned long long) {name} == {value}ULL")).collect();
    for &(structures, relation) in structures {
        for Structure { name, size, fields } in structures {
            claims.push(format!("sizeof(struct {name}) {relation} {size}"));
            for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
                let field = field.trim_end_matches('_');
                claims.push(format!("offsetof(struct {name}, {field}) == {offset}"));
                claims.push(format!("sizeof(((struct {name} *) 0)->{field}) == {size}"));
            }
        }
    }
    if let Some(complaints) = refute(&claims) {
        panic!("the bindings differ from the headers, or libfabric-dev is not installed:\n{complaints}");
    }
}

#[test]
fn sizes_offsets_and_constants_match_the_headers() {
    assert_match(CONSTANTS, &[(FIXED, "=="), (GROWING, "<="), (PREFIXES, ">=")]);
}

#[test]
#[ignore = "needs the headers of libfabric 2, which CPATH can name"]
fn newer_declarations_match_the_headers_of_libfabric_2() {
    assert_match(NEWER_CONSTANTS, &[(NEWER, "==")]);
}

#[test]
fn a_wrong_claim_is_caught() {
    assert!(refute(&["sizeof(struct fid) == 1".into()]).is_some_and(|text| text.contains("sizeof(struct fid) == 1")));
}
