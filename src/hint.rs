//! Tells the compiler which way the data path goes. It takes each unmarked branch for a toss-up, so after a dozen checks it
//! treats the rest as rare, and keeps their values on the stack.
#![forbid(unsafe_code)]

#[cold]
#[inline(always)]
fn cold() {}

/// Gives `condition`, which is nearly always true.
#[inline(always)]
pub(crate) fn likely(condition: bool) -> bool {
    if condition {
        true
    } else {
        cold();
        false
    }
}

/// Gives `condition`, which is nearly always false.
#[inline(always)]
pub(crate) fn unlikely(condition: bool) -> bool {
    !likely(!condition)
}

/// Gives `option`, which nearly always has a value.
#[inline(always)]
pub(crate) fn expected<T>(option: Option<T>) -> Option<T> {
    if likely(option.is_some()) { option } else { None }
}
