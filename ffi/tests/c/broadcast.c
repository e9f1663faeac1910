/* Usage: broadcast NAME. Publishing, forwarding, replies, reserved tensors and reconnecting. */
#include "check.h"

#define LEN 100000

static const char *name;

static const pinlane_value *root(const pinlane_batch *batch) {
  const pinlane_value *value;
  OK(pinlane_batch_value(batch, &value));
  return value;
}

static void expect(pinlane_subscriber *subscriber, size_t seed, int is_shared) {
  pinlane_batch *batch;
  pinlane_bool is_read_only;
  OK(pinlane_subscriber_recv(subscriber, PATIENCE, &batch));
  OK(pinlane_tensor_is_read_only(field(batch, "x"), &is_read_only));
  CHECK(holds_pattern(field(batch, "x"), LEN, seed) && is_read_only == is_shared);
  pinlane_batch_free(batch);
}

static void interrupt_and_free(pinlane_interrupter *interrupter) {
  OK(pinlane_interrupter_interrupt(interrupter));
  pinlane_interrupter_free(interrupter);
}

static void reserved_tensors_reach_every_subscriber_and_the_newest_a_viewer(void) {
  pinlane_publisher_options options = {.size = sizeof options, .in_flight = 3};
  pinlane_subscriber_options newest = {.size = sizeof newest, .latest = 1, .reconnect = 1};
  pinlane_stats stats = PINLANE_INIT(pinlane_stats);
  pinlane_publisher *publisher;
  pinlane_subscriber *every, *viewer;
  pinlane_interrupter *interrupter;
  pinlane_tensor_mut *frames[4];
  pinlane_batch_mut *draft;
  pinlane_batch *batch;
  size_t len = LEN, count;
  int64_t ours, theirs;
  char *reason;
  options.backing = 99;
  FAILS(pinlane_publisher_bind(name, &options, &publisher), PINLANE_INVALID_INPUT, "99");
  options.backing = PINLANE_BACKING_MEMFD;
  OK(pinlane_publisher_bind(name, &options, &publisher));
  FAILS(pinlane_publisher_wait_for_subscribers(publisher, 1, 0), PINLANE_TIMEOUT, "0 of 1");
  OK(pinlane_subscriber_connect(name, NULL, PATIENCE, &every));
  OK(pinlane_subscriber_set_stream(every, NULL));
  OK(pinlane_subscriber_set_fence_stream(every, 0, NULL));
  OK(pinlane_subscriber_set_deferred_cleanup(every, 1));
  OK(pinlane_publisher_subscribers(publisher, &count));
  CHECK(count == 1);

  for (size_t i = 0; i < 4; i++) {
    void *data;
    OK(pinlane_publisher_reserve(publisher, PINLANE_DTYPE_U8, 1, &len, PATIENCE, &frames[i], &data));
    fill_pattern(data, LEN, i);
  }
  for (size_t i = 3; i > 0; i--) {
    OK(pinlane_publisher_batch(publisher, PATIENCE, &draft));
    OK(pinlane_batch_mut_insert(draft, "x", frames[i]));
    OK(pinlane_batch_mut_send(draft));
  }
  FAILS(pinlane_batch_mut_send(draft), PINLANE_INVALID_INPUT, "with pinlane_publisher_batch");
  FAILS(pinlane_publisher_batch(publisher, A_MOMENT, &draft), PINLANE_TIMEOUT, "limit is 3");
  OK(pinlane_publisher_interrupter(publisher, &interrupter));
  interrupt_and_free(interrupter);
  CHECK(pinlane_publisher_batch(publisher, PATIENCE, &draft) == PINLANE_INTERRUPTED);
  OK(pinlane_publisher_get_stats(publisher, &stats));
  CHECK(stats.bytes == 3 * LEN);
  OK(pinlane_publisher_descriptor(publisher, &ours));
  OK(pinlane_subscriber_descriptor(every, &theirs));
  CHECK(ours != theirs);

  OK(pinlane_subscriber_connect(name, &newest, PATIENCE, &viewer));
  pinlane_publisher_free(publisher);
  pinlane_tensor_mut_free(frames[0]);
  for (size_t i = 3; i > 0; i--) expect(every, i, 1);
  expect(viewer, 1, 1);
  CHECK(pinlane_subscriber_recv(every, PATIENCE, &batch) == PINLANE_CLOSED);
  CHECK(pinlane_subscriber_recv(viewer, A_MOMENT, &batch) == PINLANE_TIMEOUT);
  OK(pinlane_subscriber_interrupter(viewer, &interrupter));
  interrupt_and_free(interrupter);
  CHECK(pinlane_subscriber_recv(viewer, PATIENCE, &batch) == PINLANE_INTERRUPTED);
  OK(pinlane_subscriber_get_stats(every, &stats));
  OK(pinlane_subscriber_route_reason(every, &reason));
  CHECK(stats.batches == 3 && says(reason, "neither pinning"));
  pinlane_subscriber_free(every);
  pinlane_subscriber_free(viewer);
}

static void a_request_is_answered_published_and_sent_on(void) {
  pair ends = open_pair(name, NULL);
  pinlane_replier *replier;
  pinlane_publisher *publisher;
  pinlane_subscriber *replies, *subscriber;
  pinlane_interrupter *interrupter;
  pinlane_batch_mut *draft;
  pinlane_batch *request;
  int64_t descriptor;
  char topic[200];
  snprintf(topic, sizeof topic, "%s-topic", name);
  OK(pinlane_replier_bind(name, NULL, &replier));
  OK(pinlane_sender_replies(ends.sender, NULL, PATIENCE, &replies));
  OK(pinlane_publisher_bind(topic, NULL, &publisher));
  OK(pinlane_subscriber_connect(topic, NULL, PATIENCE, &subscriber));
  send_pattern(ends.sender, LEN, 1);
  request = receive(ends.receiver);

  FAILS(pinlane_replier_batch(replier, 99, 0, &draft), PINLANE_NOT_FOUND, "lane 99");
  OK(pinlane_replier_batch(replier, info_of(request).lane, PATIENCE, &draft));
  add_pattern(draft, LEN, 2);
  OK(pinlane_batch_mut_send(draft));
  OK(pinlane_replier_forward(replier, info_of(request).lane, root(request), PATIENCE));
  OK(pinlane_publisher_forward(publisher, root(request), PATIENCE));
  OK(pinlane_sender_forward(ends.sender, root(request), PATIENCE));
  pinlane_batch_free(request);
  expect(replies, 2, 0);
  expect(replies, 1, 1);
  expect(subscriber, 1, 1);
  receive_pattern(ends.receiver, LEN, 1);

  OK(pinlane_replier_descriptor(replier, &descriptor));
  OK(pinlane_replier_interrupter(replier, &interrupter));
  pinlane_replier_free(replier);
  interrupt_and_free(interrupter);
  CHECK(pinlane_subscriber_recv(replies, PATIENCE, &request) == PINLANE_CLOSED);
  pinlane_subscriber_free(replies);
  pinlane_subscriber_free(subscriber);
  pinlane_publisher_free(publisher);
  close_pair(ends);
}

static void a_reserved_tensor_reaches_the_next_receiver(void) {
  pinlane_sender_options options = {.size = sizeof options, .reconnect = 1};
  pinlane_tensor_mut *frame;
  pinlane_batch_mut *draft;
  size_t len = LEN;
  void *data;
  pair ends;
  OK(pinlane_receiver_bind(name, NULL, &ends.receiver));
  OK(pinlane_sender_connect(name, &options, PATIENCE, &ends.sender));
  OK(pinlane_sender_reserve(ends.sender, PINLANE_DTYPE_U8, 1, &len, PATIENCE, &frame, &data));
  fill_pattern(data, LEN, 4);
  pinlane_receiver_free(ends.receiver);
  OK(pinlane_receiver_bind(name, NULL, &ends.receiver));
  draft = start_batch(ends.sender);
  OK(pinlane_batch_mut_insert(draft, "x", frame));
  OK(pinlane_batch_mut_send(draft));
  receive_pattern(ends.receiver, LEN, 4);
  close_pair(ends);
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  name = argv[1];
  reserved_tensors_reach_every_subscriber_and_the_newest_a_viewer();
  a_request_is_answered_published_and_sent_on();
  a_reserved_tensor_reaches_the_next_receiver();
  return 0;
}
