//! A message whose bytes lie in pieces at both ends.

use crate::wire::Piece;

/// The message is its pieces, one after the other. Each goes from its place in the send's buffer to its place in the receive's.
#[derive(Debug)]
pub(crate) struct Layout {
    pieces: Vec<Piece>,
    /// Where each ends in the message.
    ends: Vec<usize>,
}

impl Layout {
    pub(in crate::actors) fn new(mut pieces: Vec<Piece>) -> Self {
        pieces.retain(|piece| piece.len > 0);
        let ends = Piece::packed(&pieces).map(|(at, piece)| at + piece.len).collect();
        Self { pieces, ends }
    }

    pub(in crate::actors) fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub(in crate::actors) fn fits(&self, room: u64) -> bool {
        self.pieces.iter().all(|piece| piece.to.checked_add(piece.len).is_some_and(|end| end as u64 <= room))
    }

    fn index_of(&self, offset: usize) -> usize {
        self.ends.partition_point(|&end| end <= offset)
    }

    /// How many bytes from `offset` on lie in `count` pieces.
    pub(in crate::actors) fn reach(&self, offset: usize, count: usize) -> usize {
        self.ends.get(self.index_of(offset) + count - 1).map_or(self.len(), |&end| end) - offset
    }

    /// The pieces of a part of the message.
    pub(in crate::actors) fn part(&self, offset: usize, len: usize) -> impl Iterator<Item = Piece> {
        let first = self.index_of(offset);
        self.pieces[first..].iter().zip(&self.ends[first..]).map_while(move |(piece, &end)| {
            let start = end - piece.len;
            let skipped = offset.saturating_sub(start);
            let len = end.min(offset + len).saturating_sub(start + skipped);
            (len > 0).then_some(Piece { from: piece.from + skipped, to: piece.to + skipped, len })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_maps_each_byte_to_its_own_places() {
        let pieces = [(100, 7, 3), (0, 50, 0), (20, 30, 1), (40, 0, 5)].map(|(from, to, len)| Piece { from, to, len });
        let bytes = |it: Piece| (0..it.len).map(move |at| (it.from + at, it.to + at));
        let (layout, all) = (Layout::new(pieces.into()), Vec::from_iter(pieces.into_iter().flat_map(bytes)));
        for (offset, len) in (0..9).flat_map(|offset| (1..=9 - offset).map(move |len| (offset, len))) {
            assert_eq!(Vec::from_iter(layout.part(offset, len).flat_map(bytes)), all[offset..offset + len]);
            assert!((1..5).all(|count| layout.part(offset, layout.reach(offset, count)).count() <= count));
        }
        assert_eq!([layout.reach(1, 1), layout.reach(1, 2), layout.reach(3, 4)], [2, 3, 6]);
        assert!(layout.fits(31) && !layout.fits(30));
    }
}
