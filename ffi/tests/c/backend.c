/* Usage: backend CHANNEL. Pins through callbacks. */
#include "check.h"

#define LEN (1 << 20)
/* The callbacks run on the library's threads too. */
#define ADD(counter, amount) __atomic_add_fetch(&(counter), amount, __ATOMIC_SEQ_CST)

static struct {
  int refuses, is_busy, released;
  size_t pinned_bytes, live_fences, polls;
} npu;

static pinlane_status probe(void *user_data, uint32_t index, pinlane_bool *can_register,
                            const char **reason) {
  CHECK(user_data == &npu);
  if (index != 2) return pinlane_set_error(PINLANE_NOT_FOUND, "only npu:2 is plugged in");
  *can_register = 1, *reason = "the npu reads host memory";
  return PINLANE_OK;
}

static pinlane_status pin(void *user_data, uint32_t index, void *start, size_t len) {
  CHECK(user_data == &npu && index == 2 && (uintptr_t)start % 4096 == 0);
  if (npu.refuses) return pinlane_set_error(PINLANE_DEVICE, "the npu is full");
  ADD(npu.pinned_bytes, len);
  return PINLANE_OK;
}

static pinlane_status unpin(void *user_data, uint32_t index, void *start, size_t len) {
  CHECK(user_data == &npu && index == 2 && start != NULL);
  ADD(npu.pinned_bytes, -len);
  return PINLANE_OK;
}

static pinlane_status fence(void *user_data, uint32_t index, void **made) {
  CHECK(user_data == &npu && index == 2);
  *made = malloc(1);
  ADD(npu.live_fences, 1);
  return PINLANE_OK;
}

static pinlane_status has_passed(void *made, pinlane_bool *passed) {
  CHECK(made != NULL);
  ADD(npu.polls, 1);
  *passed = !ADD(npu.is_busy, 0);
  return PINLANE_OK;
}

static pinlane_status wait_for(void *made) {
  CHECK(made != NULL);
  while (ADD(npu.is_busy, 0)) nap();
  return PINLANE_OK;
}

static void free_fence(void *made) {
  free(made);
  ADD(npu.live_fences, -1);
}

static void release(void *user_data) {
  CHECK(user_data == &npu && npu.pinned_bytes == 0 && npu.live_fences == 0);
  ADD(npu.released, 1);
}

static void a_block_is_not_reused_before_its_fence(pair ends) {
  pinlane_bool is_pinned;
  void *being_read;
  char *reason;
  send_pattern(ends.sender, LEN, 0);
  pinlane_batch *batch = receive(ends.receiver);
  OK(pinlane_tensor_is_pinned(field(batch, "x"), &is_pinned));
  OK(pinlane_tensor_as_ptr(field(batch, "x"), &being_read, NULL));
  OK(pinlane_receiver_route_reason(ends.receiver, &reason));
  CHECK(is_pinned && info_of(batch).route == PINLANE_ROUTE_PINNED && says(reason, "npu reads"));
  ADD(npu.is_busy, 1);
  pinlane_batch_free(batch);
  for (size_t seed = 1; seed < 4; seed++) {
    send_pattern(ends.sender, LEN, seed);
    receive_pattern(ends.receiver, LEN, seed);
  }
  CHECK(ADD(npu.polls, 0) > 0 && is_pattern(being_read, LEN, 0));
  ADD(npu.is_busy, -1);
}

static void a_refusal_falls_back_and_says_why(pair ends) {
  char *reason;
  send_pattern(ends.sender, LEN, 1);
  pinlane_batch *batch = receive(ends.receiver);
  OK(pinlane_receiver_route_reason(ends.receiver, &reason));
  CHECK(info_of(batch).route != PINLANE_ROUTE_PINNED && says(reason, "the npu is full"));
  CHECK(holds_pattern(field(batch, "x"), LEN, 1));
  pinlane_batch_free(batch);
}

int main(int argc, char **argv) {
  pinlane_backend_callbacks callbacks = {
      sizeof callbacks, "npu:2",  &npu,       probe,  pin, unpin, NULL,
      has_passed,       wait_for, free_fence, release};
  pinlane_receiver_options options = {.size = sizeof options, .pin_memory = 1};
  pinlane_receiver *receiver;
  pinlane_backend *backend;
  CHECK(argc == 2);
  INVALID(pinlane_backend_new(&callbacks, &backend), "no number");
  callbacks.name = "npu";
  INVALID(pinlane_backend_new(&callbacks, &backend), "`fence` is NULL");
  callbacks.fence = fence;
  OK(pinlane_backend_new(&callbacks, &backend));
  options.backend = backend;

  options.pin_device = "npu:0", options.route = PINLANE_ROUTE_PINNED;
  CHECK(pinlane_receiver_bind(argv[1], &options, &receiver) != PINLANE_OK);
  CHECK(strstr(pinlane_last_error(), "only npu:2 is plugged in"));
  options.pin_device = "npu:2", options.route = PINLANE_ROUTE_AUTO;

  npu.refuses = 1;
  pair ends = open_pair(argv[1], &options);
  a_refusal_falls_back_and_says_why(ends);
  close_pair(ends);
  npu.refuses = 0;

  ends = open_pair(argv[1], &options);
  pinlane_backend_free(backend);
  a_block_is_not_reused_before_its_fence(ends);
  CHECK(!ADD(npu.released, 0));
  close_pair(ends);
  for (int naps = 0; !ADD(npu.released, 0) && naps < 30000; naps++) nap();
  CHECK(npu.released == 1);
  return 0;
}
