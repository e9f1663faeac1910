//! What the loader tells `tracing`.

use std::sync::Mutex;

use loader_tests::{Mishap, Spec};
use pinlane_loader::OnWorkerDeath;
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

use crate::support::*;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn std::fmt::Debug| {
            WARNINGS.lock().unwrap().push(format!("{value:?}"));
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_replacement_is_logged_as_a_warning_with_its_cause() {
    tracing::subscriber::set_global_default(Warnings).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let spec = Spec::numbers(8)
        .with(5, Mishap::Exit(77))
        .once(directory.path());
    let respawning = builder().on_worker_death(OnWorkerDeath::Respawn);
    rest_of_epoch(&mut start(respawning, Workers::Processes(1), &spec));
    let is_it = |line: &String| line.contains("exit code 77") && line.contains("[4, 5, 6, 7]");
    assert!(WARNINGS.lock().unwrap().iter().any(is_it));
}
