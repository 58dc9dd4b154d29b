//! Runs work without the GIL, while the calling thread polls for Ctrl-C.

use std::{
    sync::{
        atomic::Ordering,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    time::Duration,
};

use pyo3::prelude::*;

use crate::{error::Result, system::thread_pool::CancellablePool};

const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs `work` on a new thread pool. Each request that it sends goes to `handle_request` on the
/// calling thread, where the caller's autocast and CUDA stream are active. An exception there
/// cancels the work.
pub fn run_with_callbacks<T: Send, Request: Send>(
    py: Python,
    thread_count: usize,
    work: impl FnOnce(Sender<Request>) -> Result<T> + Send,
    mut handle_request: impl FnMut(Python, Request) -> PyResult<()> + Send,
) -> PyResult<T> {
    let CancellablePool { pool, cancel_flag } = CancellablePool::new(thread_count)?;
    let mut result = None;
    py.detach(|| {
        pool.in_place_scope(|scope| {
            let (sender, requests) = mpsc::channel();
            let result = &mut result;
            scope.spawn(move |_| *result = Some(work(sender.clone())));
            loop {
                let handled = match requests.recv_timeout(SIGNAL_POLL_INTERVAL) {
                    Err(RecvTimeoutError::Disconnected) => return PyResult::Ok(()),
                    request => Python::attach(|py| {
                        py.check_signals()?;
                        request.map_or(Ok(()), |request| handle_request(py, request))
                    }),
                };
                handled.inspect_err(|_| cancel_flag.store(true, Ordering::Relaxed))?;
            }
        })
    })?;
    Ok(result.expect("the scope propagates a panic")?)
}

/// Like [`run_with_callbacks`], for work that sends no requests.
pub fn run_without_gil<T: Send>(
    py: Python,
    thread_count: usize,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    // Dropping the sender ends the polling loop, so it must live as long as the work.
    let work_with_sender = |_sender: Sender<()>| work();
    run_with_callbacks(py, thread_count, work_with_sender, |_, ()| Ok(()))
}
