/* Usage: channel NAME VERSION. Deadlines, lanes, limits and counters. */
#include "check.h"

static const char *name;

static pinlane_event next_event(pinlane_receiver *receiver, uint64_t lane,
                                pinlane_event_kind kind) {
  pinlane_event event = PINLANE_INIT(pinlane_event);
  OK(pinlane_receiver_next_event(receiver, lane, PATIENCE, &event));
  CHECK(event.kind == kind && (event.batch != NULL) == (kind == PINLANE_EVENT_BATCH));
  return event;
}

static void every_wait_has_a_deadline(void) {
  pinlane_receiver_options options = {.size = sizeof options, .in_flight = 1};
  pinlane_sender *sender;
  pinlane_receiver *second;
  pinlane_batch_mut *draft;
  pinlane_batch *batch;
  const void *message;
  size_t len;
  FAILS(pinlane_sender_connect(name, NULL, A_MOMENT, &sender), PINLANE_TIMEOUT, name);
  pair ends = open_pair(name, &options);
  FAILS(pinlane_receiver_bind(name, NULL, &second), PINLANE_ALREADY_EXISTS, name);
  FAILS(pinlane_receiver_recv(ends.receiver, A_MOMENT, &batch), PINLANE_TIMEOUT, name);
  FAILS(pinlane_receiver_recv(ends.receiver, -1, &batch), PINLANE_TIMEOUT, name);
  FAILS(pinlane_sender_recv_message(ends.sender, A_MOMENT, &message, &len), PINLANE_TIMEOUT,
        "message");
  send_pattern(ends.sender, 100, 1);
  FAILS(pinlane_sender_batch(ends.sender, A_MOMENT, &draft), PINLANE_TIMEOUT, "limit is 1");
  receive_pattern(ends.receiver, 100, 1);
  OK(pinlane_sender_batch(ends.sender, PINLANE_NEVER, &draft));
  close_pair(ends);
}

static void an_interrupt_ends_one_wait(void) {
  pair ends = open_pair(name, NULL);
  pinlane_interrupter *of_receiver, *of_sender;
  pinlane_batch *batch;
  const void *message;
  size_t len;
  OK(pinlane_receiver_interrupter(ends.receiver, &of_receiver));
  OK(pinlane_sender_interrupter(ends.sender, &of_sender));
  OK(pinlane_interrupter_interrupt(of_receiver));
  OK(pinlane_interrupter_interrupt(of_sender));
  CHECK(pinlane_receiver_recv(ends.receiver, PATIENCE, &batch) == PINLANE_INTERRUPTED);
  CHECK(pinlane_sender_recv_message(ends.sender, PATIENCE, &message, &len) == PINLANE_INTERRUPTED);
  send_pattern(ends.sender, 10, 2);
  receive_pattern(ends.receiver, 10, 2);
  close_pair(ends);
  OK(pinlane_interrupter_interrupt(of_receiver));
  pinlane_interrupter_free(of_receiver);
  pinlane_interrupter_free(of_sender);
}

static void lanes_come_and_go_as_events(void) {
  pinlane_sender_options options = {.size = sizeof options, .label = "second"};
  pinlane_lane_info lane = PINLANE_INIT(pinlane_lane_info);
  pair ends = open_pair(name, NULL);
  pinlane_sender *second;
  const void *message;
  size_t len;
  CHECK(next_event(ends.receiver, PINLANE_ANY_LANE, PINLANE_EVENT_JOINED).lane == 1);
  OK(pinlane_sender_connect(name, &options, PATIENCE, &second));
  CHECK(next_event(ends.receiver, PINLANE_ANY_LANE, PINLANE_EVENT_JOINED).lane == 2);
  send_pattern(ends.sender, 10, 1);
  send_pattern(second, 20, 2);
  OK(pinlane_receiver_get_lane(ends.receiver, 2, &lane));
  CHECK(lane.label_len == 6 && !memcmp(lane.label, "second", 6));
  CHECK(lane.waiting == 1 && lane.is_connected && lane.pid != 0);

  OK(pinlane_receiver_send_message(ends.receiver, 2, "more", 4));
  OK(pinlane_sender_recv_message(second, PATIENCE, &message, &len));
  CHECK(len == 4 && !memcmp(message, "more", 4));

  pinlane_sender_abandon(second);
  pinlane_event event = {.size = offsetof(pinlane_event, batch)};
  INVALID(pinlane_receiver_next_event(ends.receiver, 2, PATIENCE, &event), "PINLANE_INIT");
  event = next_event(ends.receiver, 2, PINLANE_EVENT_BATCH);
  CHECK(event.lane == 2 && info_of(event.batch).lane == 2);
  CHECK(holds_pattern(field(event.batch, "x"), 20, 2));
  pinlane_batch_free(event.batch);
  FAILS(next_event(ends.receiver, 2, PINLANE_EVENT_LOST).cause, PINLANE_PEER_DIED, "second");
  FAILS(pinlane_receiver_get_lane(ends.receiver, 2, &lane), PINLANE_NOT_FOUND, "lane 2");

  receive_pattern(ends.receiver, 10, 1);
  pinlane_sender_free(ends.sender);
  CHECK(next_event(ends.receiver, PINLANE_ANY_LANE, PINLANE_EVENT_ENDED).lane == 1);

  OK(pinlane_sender_connect(name, NULL, PATIENCE, &ends.sender));
  event = next_event(ends.receiver, PINLANE_ANY_LANE, PINLANE_EVENT_JOINED);
  OK(pinlane_receiver_disconnect(ends.receiver, event.lane));
  CHECK(pinlane_sender_recv_message(ends.sender, PATIENCE, &message, &len) == PINLANE_CLOSED);
  close_pair(ends);
}

static void a_batch_that_is_not_sent_is_never_seen(void) {
  pinlane_receiver_options options = {.size = sizeof options, .expected_lanes = 1};
  pair ends = open_pair(name, &options);
  pinlane_batch_mut *draft = start_batch(ends.sender);
  pinlane_batch *batch;
  add_pattern(draft, 10, 1);
  OK(pinlane_batch_mut_discard(draft));
  INVALID(pinlane_batch_mut_send(draft), "discarded");
  add_pattern(start_batch(ends.sender), 10, 2);
  send_pattern(ends.sender, 10, 3);
  add_pattern(start_batch(ends.sender), 10, 4);
  pinlane_sender_free(ends.sender);
  receive_pattern(ends.receiver, 10, 3);
  CHECK(pinlane_receiver_recv(ends.receiver, PATIENCE, &batch) == PINLANE_CLOSED);
  pinlane_receiver_free(ends.receiver);
}

static void counters_follow_what_is_held_and_a_clone_outlives_everything(void) {
  pinlane_receiver_options options = {.size = sizeof options, .memory_limit = 8 << 20};
  pinlane_stats stats = PINLANE_INIT(pinlane_stats);
  const size_t len = 1 << 20, too_long = 9 << 20;
  pair ends = open_pair(name, &options);
  pinlane_tensor *clone;
  pinlane_bool is_pinned;
  char *device;
  void *data;
  FAILS(pinlane_batch_mut_tensor(start_batch(ends.sender), "x", 1, 1, &too_long, &data),
        PINLANE_OUT_OF_MEMORY, "8388608");
  send_pattern(ends.sender, len, 5);
  pinlane_batch *batch = receive(ends.receiver);
  CHECK(info_of(batch).route == PINLANE_ROUTE_SHARED && info_of(batch).byte_len == len);
  OK(pinlane_tensor_clone(field(batch, "x"), &clone));
  pinlane_batch_free(batch);
  OK(pinlane_receiver_get_stats(ends.receiver, &stats));
  CHECK(stats.batches == 1 && stats.batches_by[PINLANE_ROUTE_SHARED] == 1 && stats.bytes == len);
  CHECK(stats.held_bytes >= len && stats.arena_bytes >= stats.held_bytes && stats.arenas >= 1);
  close_pair(ends);
  CHECK(holds_pattern(clone, len, 5));
  OK(pinlane_tensor_is_pinned(clone, &is_pinned));
  OK(pinlane_tensor_device(clone, &device));
  CHECK(!is_pinned && says(device, "cpu"));
  pinlane_tensor_free(clone);
}

/* Go's runtime aborts on a pointer into the first page. */
#define IS_EMPTY(data, len) ((uintptr_t)(data) >= 4096 && (len) == 0)

static void what_is_empty_has_a_real_address(void) {
  pinlane_lane_info lane = PINLANE_INIT(pinlane_lane_info);
  pair ends = open_pair(name, NULL);
  pinlane_batch_mut *draft = start_batch(ends.sender);
  const pinlane_value *root, *item;
  const void *data;
  const char *text;
  size_t len;
  OK(pinlane_batch_mut_str(draft, "", NULL, 0));
  OK(pinlane_batch_mut_begin_tagged(draft, "tagged", ""));
  OK(pinlane_batch_mut_bytes(draft, NULL, NULL, 0));
  OK(pinlane_batch_mut_end(draft));
  add_pattern(draft, 0, 0);
  OK(pinlane_batch_mut_send(draft));
  pinlane_batch *batch = receive(ends.receiver);
  OK(pinlane_batch_value(batch, &root));
  CHECK(!pinlane_value_at(root, 0, &item, &text, &len) && IS_EMPTY(text, len));
  CHECK(!pinlane_value_as_str(item, &text, &len) && IS_EMPTY(text, len));
  OK(pinlane_value_get(root, "tagged", &item));
  CHECK(!pinlane_value_as_tagged(item, &text, &len, &item) && IS_EMPTY(text, len));
  CHECK(!pinlane_value_as_bytes(item, &data, &len) && IS_EMPTY(data, len));
  OK(pinlane_tensor_as_slice(field(batch, "x"), PINLANE_DTYPE_U8, &data, &len));
  CHECK(IS_EMPTY(data, len));
  CHECK(!pinlane_receiver_get_lane(ends.receiver, 1, &lane) && IS_EMPTY(lane.label, lane.label_len));
  OK(pinlane_receiver_send_message(ends.receiver, 1, NULL, 0));
  CHECK(!pinlane_sender_recv_message(ends.sender, PATIENCE, &data, &len) && IS_EMPTY(data, len));
  pinlane_batch_free(batch);
  close_pair(ends);
}

int main(int argc, char **argv) {
  CHECK(argc == 3 && !strcmp(pinlane_version(), argv[2]));
  CHECK(pinlane_abi_version() == PINLANE_ABI_VERSION);
  name = argv[1];
  every_wait_has_a_deadline();
  an_interrupt_ends_one_wait();
  lanes_come_and_go_as_events();
  a_batch_that_is_not_sent_is_never_seen();
  counters_follow_what_is_held_and_a_clone_outlives_everything();
  what_is_empty_has_a_real_address();
  return 0;
}
