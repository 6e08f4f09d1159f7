//! Settings as a TOML document: reading one, and writing one that reads back the same.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::nesting::excess;
use super::settings::{SETTINGS, Setting, Shape};
use super::wording::{closest, closest_setting, echo, list, printable};
use super::{Config, Rule, Rules, Source, invalid};
use crate::{Error, Result};

/// Lays the settings of `text` over `config`. `name` stands for the file in messages.
pub(super) fn read(config: &mut Config, text: &str, name: &str) -> Result<()> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    // Text pasted from a web page has no-break and zero-width spaces, which look right and which TOML forbids.
    let text = text.replace(['\u{a0}', '\u{202f}', '\u{3000}'], " ").replace('\u{200b}', "");
    let document = Document { text: &text, name: printable(name) };
    let root = document.parse()?;
    for (section, span, body) in in_file_order(root.get_ref()) {
        let known = sections().any(|known| known == section);
        match body.get_ref() {
            DeValue::Table(table) if known => document.read_section(config, section, table)?,
            _ if known => return Err(document.error(span, format!("`{section}` is a section; write [{section}]"))),
            DeValue::Table(_) => return Err(document.error(span, unknown_section(section))),
            _ => return Err(document.error(span, unknown_key(section, None))),
        }
    }
    Ok(())
}

/// Every setting, with its source in a comment.
pub(super) fn write(config: &Config) -> String {
    let assignment = |setting: &Setting| {
        let value = (setting.show)(config);
        let value = if setting.shape == Shape::Bare { value } else { toml::Value::String(value).to_string() };
        format!("{} = {value}", setting.section_and_name().1)
    };
    let width = SETTINGS.iter().map(|setting| assignment(setting).len()).max().unwrap_or(0).min(40);
    let sections = SETTINGS.chunk_by(|a, b| a.section_and_name().0 == b.section_and_name().0).map(|settings| {
        let line = |setting: &Setting| format!("{:width$}  # {}\n", assignment(setting), config.source(setting.key));
        format!("[{}]\n{}", settings[0].section_and_name().0, settings.iter().map(line).collect::<String>())
    });
    sections.collect::<Vec<_>>().join("\n")
}

struct Document<'a> {
    text: &'a str,
    name: String,
}

impl<'a> Document<'a> {
    fn parse(&self) -> Result<Spanned<DeTable<'a>>> {
        let Some((at, fault)) = excess(self.text) else {
            return DeTable::parse(self.text).map_err(|error| self.syntax_error(&error));
        };
        // A bracket left open on an earlier line, or text that is no TOML at all, is the fault to name.
        let is_earlier = |span: Range<usize>| self.line_number(span.start) < self.line_number(at);
        Err(match DeTable::parse(&self.text[..at]) {
            Err(error) if error.span().is_some_and(is_earlier) => self.syntax_error(&error),
            _ => self.error(at..at, fault),
        })
    }

    fn read_section(&self, config: &mut Config, section: &str, table: &DeTable<'_>) -> Result<()> {
        for (name, span, value) in in_file_order(table) {
            let Some(setting) = SETTINGS.iter().find(|setting| setting.section_and_name() == (section, name)) else {
                return Err(self.error(span, unknown_key(name, Some(section))));
            };
            let text = match value.get_ref() {
                DeValue::Array(items) if setting.shape == Shape::List => {
                    let names = items.iter().map(|item| item.get_ref().as_str()).collect::<Option<Vec<_>>>();
                    names.map(|names| names.join(",")).ok_or("a list of strings")
                }
                DeValue::Array(items) if setting.shape == Shape::Groups => {
                    let groups = items.iter().map(|item| group(item.get_ref())).collect::<Option<Vec<_>>>();
                    groups.map(|groups| groups.join(",")).ok_or("a list of devices, each like \"eth0+eth1\"")
                }
                DeValue::Array(items) if setting.shape == Shape::Rules => Ok(self.rules(items)?.to_string()),
                DeValue::Table(_) if setting.shape == Shape::Rules => Ok(self.rules([value])?.to_string()),
                value => scalar(value).ok_or("a single value"),
            };
            let text = text.map_err(|wanted| {
                let written = echo(self.text.get(value.span()).unwrap_or_default());
                self.error(span.clone(), format!("{} takes {wanted}, not {written}", setting.key))
            })?;
            config.assign(setting, &text, self.source(span.start))?;
        }
        Ok(())
    }

    /// A fault is reported at its own line.
    fn rules<'t, 'i: 't>(&self, items: impl IntoIterator<Item = &'t Spanned<DeValue<'i>>>) -> Result<Rules> {
        let rule = |item: &Spanned<DeValue<'_>>| {
            let (table, mut rule) = (item.get_ref().as_table(), Rule::default());
            let table =
                table.ok_or_else(|| self.error(item.span(), "a rule is a table; write [[nccl.rules]]".into()))?;
            for (key, span, value) in in_file_order(table) {
                let text =
                    scalar(value.get_ref()).ok_or_else(|| format!("a rule's {} takes a single value", echo(key)));
                text.and_then(|text| rule.set(key, &text)).map_err(|fault| self.error(span, fault))?;
            }
            rule.checked().map_err(|fault| self.error(item.span(), fault))
        };
        items.into_iter().map(rule).collect::<Result<_>>().map(Rules)
    }

    fn line_number(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    fn source(&self, offset: usize) -> Source {
        Source::File { name: self.name.clone(), line: self.line_number(offset) }
    }

    fn error(&self, span: Range<usize>, message: String) -> Error {
        invalid(format!("{}: {message}", self.source(span.start)))
    }

    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let cause = error.message();
        let Some(span) = error.span() else { return invalid(format!("{}: not valid TOML: {cause}", self.name)) };
        let line = self.text.lines().nth(self.line_number(span.start) - 1).unwrap_or_default().trim_ascii();
        let advice = quoted(line).map_or(String::new(), |fixed| format!("; write {}", echo(&fixed)));
        self.error(span, format!("{} is not valid TOML: {cause}{advice}", echo(line)))
    }
}

/// The line with its value in straight quotes, if that is all that it lacks: `eager_limit = 8K`.
fn quoted(line: &str) -> Option<String> {
    let (key, value) = line.split('#').next()?.split_once('=')?;
    let value = value.trim().trim_matches(['"', '\'', '\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']);
    let fixed = format!("{} = \"{value}\"", key.trim());
    let is_valid = |text: &str| excess(text).is_none() && DeTable::parse(text).is_ok();
    let helps = !value.is_empty() && !value.starts_with(['[', '{']) && !is_valid(line);
    (helps && is_valid(&fixed)).then_some(fixed)
}

/// The parser sorts keys by name, but the fault to report is the first in the file.
fn in_file_order<'t, 'i>(table: &'t DeTable<'i>) -> Vec<(&'t str, Range<usize>, &'t Spanned<DeValue<'i>>)> {
    let mut entries: Vec<_> = table.iter().map(|(key, value)| (&**key.get_ref(), key.span(), value)).collect();
    entries.sort_by_key(|(_, span, _)| span.start);
    entries
}

/// The value as it would be written in a variable, so that one parser serves both.
fn scalar(value: &DeValue<'_>) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => number.to_string(),
            Err(_) => number.to_string(),
        },
        // `1.000` stays as written, since a size must refuse it: the dot may separate thousands.
        DeValue::Float(number) if !number.as_str().contains(['e', 'E']) => number.as_str().into(),
        DeValue::Float(number) => number.as_str().parse::<f64>().ok()?.to_string(),
        DeValue::Datetime(moment) => moment.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}

/// One item of a list of groups. A comma inside it could part either NICs or devices, so it is refused.
fn group(value: &DeValue<'_>) -> Option<String> {
    let text = match value {
        DeValue::Array(names) => {
            names.iter().map(|name| name.get_ref().as_str()).collect::<Option<Vec<_>>>()?.join("+")
        }
        name => name.as_str()?.to_owned(),
    };
    (!text.contains(',')).then_some(text)
}

fn sections() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.section_and_name().0)
}

fn unknown_section(name: &str) -> String {
    let guess = closest(name, sections().map(|section| (section, section)));
    let guess = guess.map_or(String::new(), |section| format!(" did you mean [{section}]?"));
    format!("unknown section {};{guess} valid sections: {}", echo(name), list(sections()))
}

fn unknown_key(name: &str, section: Option<&str>) -> String {
    let guess = match closest_setting(name).map(Setting::section_and_name) {
        Some((home, meant)) if Some(home) == section => format!(" did you mean `{meant}`?"),
        Some((home, meant)) => format!(" did you mean `{meant}` in [{home}]?"),
        None => String::new(),
    };
    let Some(section) = section else {
        return format!("unknown key {} outside any section;{guess} valid sections: {}", echo(name), list(sections()));
    };
    let keys = SETTINGS.iter().map(Setting::section_and_name).filter(|&(home, _)| home == section).map(|(_, key)| key);
    format!("unknown key {} in [{section}];{guess} valid keys: {}", echo(name), list(keys))
}
