//! The first SIGINT or SIGTERM cancels the run. A second one terminates the process.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{commands::CancellationToken, error::Result};

pub struct SignalHandler {
    /// 0 until a signal arrives.
    exit_status: Arc<AtomicUsize>,
}

impl SignalHandler {
    pub fn install(CancellationToken(cancel_flag): &CancellationToken) -> Result<SignalHandler> {
        let exit_status = Arc::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, Arc::clone(cancel_flag))?;
            flag::register_usize(signal, Arc::clone(&exit_status), 128 + signal as usize)?;
            flag::register(signal, Arc::clone(cancel_flag))?;
        }
        Ok(SignalHandler { exit_status })
    }

    /// Returns the exit status that shells use for the signal, if one has arrived.
    pub fn get_exit_status(&self) -> Option<u8> {
        Some(self.exit_status.load(Ordering::SeqCst) as u8).filter(|status| *status > 0)
    }
}
