//! Which bytes of a pool are in use: each by one writer, or by any number of readers.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

/// Stands for the one writer, in place of a count of readers.
const WRITTEN: usize = usize::MAX;

/// Clones share the record.
#[derive(Clone, Default)]
pub(crate) struct Holds(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// The users of the bytes from each offset up to the next. Neighbours differ, and bytes before the first have none.
    users: BTreeMap<usize, usize>,
    waiters: Vec<Waiter>,
    last_waiter: u64,
}

struct Waiter {
    id: u64,
    range: Range<usize>,
    wake: Box<dyn FnOnce() + Send>,
}

/// Dropping it ends the wait.
pub(crate) struct Waiting(Holds, u64);

/// Keeps some ranges until it is dropped.
pub(crate) struct Hold {
    holds: Holds,
    ranges: Vec<Range<usize>>,
}

impl Holds {
    /// Takes all of `ranges`, which may overlap, or else gives the first offset at which it cannot.
    pub(crate) fn take(&self, ranges: impl Iterator<Item = Range<usize>>, writes: bool) -> Result<Hold, usize> {
        let mut ranges = Vec::from_iter(ranges.filter(|range| !range.is_empty()));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = last.end.max(if touches { next.end } else { 0 });
            touches
        });
        let mut record = self.0.lock();
        let is_in_the_way = |users| if writes { users > 0 } else { users == WRITTEN };
        if let Some(offset) = ranges.iter().find_map(|range| find(&record.users, range, is_in_the_way)) {
            return Err(offset);
        }
        ranges.iter().for_each(|range| record.change(range, |users| if writes { WRITTEN } else { users + 1 }));
        Ok(Hold { holds: self.clone(), ranges })
    }

    /// Calls `wake` once nothing holds any byte of `range`.
    pub(crate) fn when_free(&self, range: Range<usize>, wake: impl FnOnce() + Send + 'static) -> Waiting {
        let mut id = 0;
        self.update(|record| {
            record.last_waiter += 1;
            id = record.last_waiter;
            record.waiters.push(Waiter { id, range, wake: Box::new(wake) });
        });
        Waiting(self.clone(), id)
    }

    /// Wakes waiters only after the lock is given up, since they may take a hold.
    fn update(&self, change: impl FnOnce(&mut Record)) {
        let mut record = self.0.lock();
        change(&mut record);
        let Record { users, waiters, .. } = &mut *record;
        let is_free = |it: &mut Waiter| it.range.is_empty() || find(users, &it.range, |users| users > 0).is_none();
        let woken = Vec::from_iter(waiters.extract_if(.., is_free));
        drop(record);
        woken.into_iter().for_each(|waiter| (waiter.wake)());
    }
}

fn users_at(users: &BTreeMap<usize, usize>, offset: usize) -> usize {
    users.range(..=offset).next_back().map_or(0, |(_, &users)| users)
}

/// The first offset in `range` whose users are `wanted`.
fn find(users: &BTreeMap<usize, usize>, range: &Range<usize>, wanted: impl Fn(usize) -> bool) -> Option<usize> {
    let later = || users.range(range.clone()).find(|&(_, &users)| wanted(users)).map(|(&offset, _)| offset);
    wanted(users_at(users, range.start)).then_some(range.start).or_else(later)
}

impl Record {
    fn change(&mut self, range: &Range<usize>, new: impl Fn(usize) -> usize) {
        let edges = [range.start, range.end];
        edges.into_iter().for_each(|edge| _ = self.users.insert(edge, users_at(&self.users, edge)));
        self.users.range_mut(range.clone()).for_each(|(_, users)| *users = new(*users));
        for edge in edges {
            if self.users[&edge] == edge.checked_sub(1).map_or(0, |before| users_at(&self.users, before)) {
                self.users.remove(&edge);
            }
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let one_less = |users| if users == WRITTEN { 0 } else { users - 1 };
        self.holds.update(|record| self.ranges.iter().for_each(|range| record.change(range, one_less)));
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        // It is dropped outside the lock, since that may wake a task.
        let _waiter = self.0.0.lock().waiters.extract_if(.., |waiter| waiter.id == self.1).next();
    }
}

impl fmt::Debug for Holds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Holds")
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranges.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::once;
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_hold_is_refused_just_when_it_shares_a_byte_with_another_and_either_writes() {
        let (holds, mut random) = (Holds::default(), fastrand::Rng::with_seed(1));
        let mut open = Vec::<(Hold, u64, bool)>::new();
        for _ in 0..20_000 {
            let ranges = [(); 2].map(|()| random.usize(..56)).map(|start| start..start + random.usize(..8));
            let bytes = ranges.iter().cloned().flatten().fold(0u64, |bytes, at| bytes | 1 << at);
            let writes = random.u8(..4) == 0;
            let clash = open.iter().filter(|it| writes || it.2).fold(0, |clash, it| clash | it.1 & bytes);
            let taken = holds.take(ranges.into_iter(), writes);
            assert_eq!(taken.as_ref().err().copied(), (clash != 0).then(|| clash.trailing_zeros() as usize));
            open.extend(taken.map(|hold| (hold, bytes, writes)));
            open.retain(|_| random.u8(..8) > 0);
        }
        open.clear();
        assert!(holds.0.lock().users.is_empty());
    }

    #[test]
    fn a_waiter_is_woken_by_the_last_hold_on_its_range_and_may_then_take_it() {
        let (holds, (sender, woken)) = (Holds::default(), mpsc::channel());
        let [first, second, _other] = [0..5, 3..9, 9..20].map(|range| holds.take(once(range), false).unwrap());
        let own = holds.clone();
        drop(holds.when_free(0..1, || panic!("its wait was given up")));
        let _waiting = holds.when_free(4..9, move || sender.send(own.take(once(4..9), true).is_ok()).unwrap());
        drop(first);
        assert!(woken.try_recv().is_err());
        drop(second);
        assert_eq!(woken.try_recv(), Ok(true));
    }
}
