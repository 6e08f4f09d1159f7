//! A slog drain for host programs whose logger takes plain text.

use std::fmt::{self, Write};

use slog::{Drain, KV, Key, Never, OwnedKVList, Record, Serializer};

/// Hands each record to a function as its message, followed by ` key=value` for each pair.
///
/// The text holds no control character but newline: a NUL would cut a C string short, and some of
/// the text, such as a host name, comes from peers.
pub(crate) struct TextDrain<F>(pub(crate) F);

impl<F: Fn(&Record<'_>, &str)> Drain for TextDrain<F> {
    type Ok = ();
    type Err = Never;

    fn log(&self, record: &Record<'_>, inherited: &OwnedKVList) -> Result<(), Never> {
        let mut text = Text::default();
        // Only a faulty `Display` can fail, and the rest of the line is still worth having.
        let _ = text.message.write_fmt(*record.msg());
        let _ = record.kv().serialize(record, &mut text);
        let _ = inherited.serialize(record, &mut text);
        (self.0)(record, &text.finish());
        Ok(())
    }
}

#[derive(Default)]
struct Text {
    message: String,
    pairs: Vec<String>,
}

impl Text {
    fn finish(mut self) -> String {
        // slog yields the pairs last first.
        self.message.extend(self.pairs.into_iter().rev());
        let mut printable = String::with_capacity(self.message.len());
        for character in self.message.chars() {
            if character.is_control() && character != '\n' {
                printable.extend(character.escape_debug());
            } else {
                printable.push(character);
            }
        }
        printable
    }
}

impl Serializer for Text {
    fn emit_arguments(&mut self, key: Key, value: &fmt::Arguments<'_>) -> slog::Result {
        let mut pair = String::new();
        write!(pair, " {key}={value}")?;
        self.pairs.push(pair);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use slog::{Logger, info, o};

    use super::*;

    fn text_of(log: impl FnOnce(Logger)) -> String {
        let seen = Arc::new(Mutex::new(String::new()));
        let sink = seen.clone();
        log(Logger::root(TextDrain(move |_: &Record<'_>, text: &str| sink.lock().unwrap().push_str(text)), o!()));
        seen.lock().unwrap().clone()
    }

    #[test]
    fn pairs_follow_the_message_in_the_order_written() {
        let text = text_of(|log| info!(log.new(o!("device" => 0)), "path {}", "down"; "peer" => "gpu-17", "rail" => 2));
        assert_eq!(text, "path down device=0 peer=gpu-17 rail=2");
    }

    #[test]
    fn control_characters_are_spelt_out_and_lose_nothing_after_them() {
        let text = text_of(|log| info!(log, "a\0b\nc 100%s"; "host" => "\x1b[2Jé"));
        assert_eq!(text, "a\\0b\nc 100%s host=\\u{1b}[2Jé");
    }
}
