//! The thread pool of one job, and its cancellation.

use std::{
    cell::OnceCell,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use crate::error::{Error, Result, error};

thread_local! {
    /// The cancel flag of the pool that this thread belongs to.
    static CANCEL_FLAG: OnceCell<Arc<AtomicBool>> = const { OnceCell::new() };
}

/// A thread pool for one job. Unlike rayon's global pool, it also works in a forked process.
pub struct CancellablePool {
    pub pool: rayon::ThreadPool,
    /// Once this is set, the next call of [`check_cancelled`] in the pool fails.
    #[cfg_attr(not(feature = "python"), allow(dead_code))]
    pub cancel_flag: Arc<AtomicBool>,
}

impl CancellablePool {
    /// Like [`CancellablePool::with_cancel_flag`], with a new flag.
    #[cfg(feature = "python")]
    pub fn new(thread_count: usize) -> Result<CancellablePool> {
        CancellablePool::with_cancel_flag(Arc::default(), thread_count)
    }

    /// Creates a pool for file reads and writes that shares the cancel flag of the current thread.
    pub fn new_io_pool() -> Result<CancellablePool> {
        CancellablePool::with_cancel_flag(get_cancel_flag(), io_thread_count())
    }

    /// Creates a pool of `thread_count` threads. 0 means one thread per available core.
    pub fn with_cancel_flag(
        cancel_flag: Arc<AtomicBool>,
        thread_count: usize,
    ) -> Result<CancellablePool> {
        let shared = Arc::clone(&cancel_flag);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(thread_count)
            .start_handler(move |_| CANCEL_FLAG.with(|cell| _ = cell.set(Arc::clone(&shared))))
            .build()
            .map_err(|error| {
                error!(
                    Io,
                    source = std::io::ErrorKind::Other,
                    "the thread pool cannot be started ({error}); reduce `threads=`"
                )
            })?;
        Ok(CancellablePool { pool, cancel_flag })
    }
}

/// Runs `work` on a new thread that shares the cancel flag of the current thread.
pub fn spawn_cancellable<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let cancel_flag = get_cancel_flag();
    Ok(thread::Builder::new().spawn(move || {
        CANCEL_FLAG.with(|cell| _ = cell.set(cancel_flag));
        work()
    })?)
}

fn get_cancel_flag() -> Arc<AtomicBool> {
    CANCEL_FLAG.with(|cell| cell.get().cloned()).unwrap_or_default()
}

/// Returns the number of threads that read or write concurrently: as many as the job has, but at
/// least two, so that one can wait for the disk.
pub fn io_thread_count() -> usize {
    rayon::current_num_threads().max(2)
}

/// Locks `mutex` even if it is poisoned. Use it only for data that a panic cannot leave
/// inconsistent, or that belongs to a case that has already failed.
pub fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Fails if the current job was cancelled. Every long loop must call it several times per second.
pub fn check_cancelled() -> Result<()> {
    match CANCEL_FLAG
        .with(|cell| cell.get().is_some_and(|cancel_flag| cancel_flag.load(Ordering::Relaxed)))
    {
        true => Err(Error::Stopped),
        false => Ok(()),
    }
}
