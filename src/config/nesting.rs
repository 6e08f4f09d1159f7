//! Finding TOML that is too deep or has too many parts, before a tree is built from it.
//!
//! The `toml` crate allows 80 levels of brackets with a key of 80 parts at each. Dropping such a tree
//! overflows a thread's stack in an unoptimised build. And each two bytes of a dotted key can cost a table of over 1 KiB.

use toml_parser::decoder::Encoding;
use toml_parser::parser::{EventReceiver, parse_document};
use toml_parser::{ErrorSink, Source, Span};

/// For brackets, and for the parts of one dotted key. No setting needs more than 3.
const NESTING_MAX: usize = 8;
/// For keys, values and brackets together.
const PARTS_MAX: usize = 16_384;

/// The offset at which `text` first passes a limit, and which. What comes before it is safe to parse.
pub(super) fn excess(text: &str) -> Option<(usize, String)> {
    let mut gauge = Gauge::default();
    parse_document(&Source::new(text).lex().into_vec(), &mut gauge, &mut ());
    gauge.excess
}

#[derive(Default)]
struct Gauge {
    brackets: usize,
    key_parts: usize,
    parts: usize,
    excess: Option<(usize, String)>,
}

impl Gauge {
    /// Returns whether the parser may go deeper.
    fn check(&mut self, span: Span) -> bool {
        self.parts += 1;
        if self.excess.is_none() && self.brackets.max(self.key_parts) > NESTING_MAX {
            self.excess =
                Some((span.start(), format!("brackets or dotted keys are nested more than {NESTING_MAX} deep")));
        } else if self.excess.is_none() && self.parts > PARTS_MAX {
            self.excess = Some((span.start(), format!("the file has more than {PARTS_MAX} keys and values")));
        }
        self.excess.is_none()
    }
}

impl EventReceiver for Gauge {
    fn array_open(&mut self, span: Span, _: &mut dyn ErrorSink) -> bool {
        self.brackets += 1;
        self.check(span)
    }

    fn array_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.brackets = self.brackets.saturating_sub(1);
    }

    fn inline_table_open(&mut self, span: Span, errors: &mut dyn ErrorSink) -> bool {
        self.array_open(span, errors)
    }

    fn inline_table_close(&mut self, span: Span, errors: &mut dyn ErrorSink) {
        self.array_close(span, errors);
    }

    fn simple_key(&mut self, span: Span, _: Option<Encoding>, _: &mut dyn ErrorSink) {
        self.key_parts += 1;
        self.check(span);
    }

    fn scalar(&mut self, span: Span, _: Option<Encoding>, _: &mut dyn ErrorSink) {
        self.check(span);
    }

    fn key_val_sep(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.key_parts = 0;
    }

    fn std_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.key_parts = 0;
    }

    fn array_table_close(&mut self, _: Span, _: &mut dyn ErrorSink) {
        self.key_parts = 0;
    }
}
