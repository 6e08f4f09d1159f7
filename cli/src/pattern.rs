//! The bytes of each message. They depend on the message and on the offset, so that a stale, swapped or shifted
//! stripe shows.

/// Writes the bytes of `message`.
pub(crate) fn fill(buffer: &mut [u8], message: u64) {
    write(buffer, words(message));
}

/// Makes every byte differ from that of `message`, so that one which never arrives cannot pass by chance.
pub(crate) fn spoil(buffer: &mut [u8], message: u64) {
    write(buffer, words(message).map(|word| !word));
}

/// The offset of the first byte that is not that of `message`.
pub(crate) fn first_wrong(buffer: &[u8], message: u64) -> Option<usize> {
    let (whole, tail) = buffer.as_chunks::<8>();
    let right = whole.iter().zip(words(message)).take_while(|&(&bytes, word)| bytes == word.to_le_bytes()).count();
    let suspect = whole.get(right).map_or(tail, |bytes| bytes);
    let expected = words(message).nth(right)?.to_le_bytes();
    suspect.iter().zip(expected).position(|(&byte, expected)| byte != expected).map(|within| right * 8 + within)
}

fn write(buffer: &mut [u8], mut words: impl Iterator<Item = u64>) {
    let (whole, tail) = buffer.as_chunks_mut::<8>();
    whole.iter_mut().zip(&mut words).for_each(|(bytes, word)| *bytes = word.to_le_bytes());
    tail.iter_mut().zip(words.next().unwrap_or(0).to_le_bytes()).for_each(|(byte, value)| *byte = value);
}

/// A scrambled start and a large odd step: no word repeats within a message, and making one costs an addition. The
/// two hosts must agree on these, so they cannot come from a library that may change its numbers.
fn words(message: u64) -> impl Iterator<Item = u64> {
    let start = (0..3).fold(!message, |bits, _| (bits ^ bits >> 29).wrapping_mul(0xd134_2543_de82_ef95));
    (0..u64::MAX).map(move |index| start.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_one_byte_that_did_not_arrive_is_found() {
        for size in 0..40 {
            let (mut sent, mut spoilt) = (vec![0; size], vec![0; size]);
            fill(&mut sent, 7);
            spoil(&mut spoilt, 7);
            assert_eq!(first_wrong(&sent, 7), None);
            for offset in 0..size {
                let mut received = sent.clone();
                received[offset] = spoilt[offset];
                assert_eq!(first_wrong(&received, 7), Some(offset));
            }
        }
    }

    #[test]
    fn another_message_or_a_moved_stripe_is_found() {
        let mut buffer = [0; 512];
        fill(&mut buffer, 7);
        assert!(first_wrong(&buffer, 8).is_some());
        buffer.copy_within(..128, 256);
        assert_eq!(first_wrong(&buffer, 7).map(|offset| offset / 8), Some(32));
    }
}
