//! Small helpers for sharing state between tasks.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks a mutex. No host code runs under these locks, so poisoning carries no meaning.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
