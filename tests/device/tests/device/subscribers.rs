//! Subscribers that pin and upload the same pages, each for itself.

use pinlane::{Publisher, ReceiverOptions, Route, SubscriberOptions, unique_name};
use sim_harness::Profile;
use test_support::{PATIENCE, pattern};

use crate::support::user::User;
use crate::support::{GPU, MIB, pinning, uploading};

fn each_subscriber_pins_or_uploads_for_itself() {
    let user = User::new(0, 0);
    let can_register = pinlane::Probe::with_driver().route == Route::Pinned;
    let mut publisher = Publisher::bind(&unique_name()).unwrap();
    let [mut plain, mut pinned, mut uploaded] = [ReceiverOptions::new(), pinning(), uploading()]
        .map(|delivery| {
            let options = SubscriberOptions::new().delivery(delivery);
            options.connect(publisher.name()).unwrap()
        });
    uploaded.set_stream(user.stream());
    for seed in 0..12 {
        let mut batch = publisher.batch_within(PATIENCE).unwrap();
        pattern::write(&mut batch, seed, MIB).unwrap();
        batch.send().unwrap();
        for (subscriber, is_pinned) in [(&mut plain, false), (&mut pinned, can_register)] {
            let batch = subscriber.recv_within(PATIENCE).unwrap();
            let data = batch.tensor("data").unwrap();
            assert_eq!(
                (pattern::check(&batch), data.is_pinned()),
                (seed, is_pinned)
            );
            assert!(data.is_read_only());
        }
        let batch = uploaded.recv_within(PATIENCE).unwrap();
        let data = batch.tensor("data").unwrap();
        assert!(data.device() == GPU && !data.is_read_only());
        assert!(pattern::matches(&user.read(data).unwrap(), seed));
    }
}
everywhere!(
    each_subscriber_pins_or_uploads_for_itself,
    Profile::usable()
);
