/* The C half of round_trip.rs, which describes the roles. Usage: round_trip ROLE NAME BYTES TRIPS
 */
#include "../tests/c/check.h"
#include <time.h>

#define MUST(call) \
  if ((call) != PINLANE_OK) check_at(__FILE__, __LINE__, #call, 0)

static void post(pinlane_sender *sender, size_t bytes, uint8_t stamp) {
  pinlane_batch_mut *batch;
  void *data;
  MUST(pinlane_sender_batch(sender, PINLANE_FOREVER, &batch));
  MUST(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 1, &bytes, &data));
  memset(data, stamp, bytes);
  MUST(pinlane_batch_mut_send(batch));
}

static void take(pinlane_receiver *receiver, uint8_t stamp) {
  pinlane_batch *batch;
  const pinlane_tensor *tensor;
  const void *data;
  size_t len;
  MUST(pinlane_receiver_recv(receiver, PINLANE_FOREVER, &batch));
  MUST(pinlane_batch_tensor(batch, "x", &tensor));
  MUST(pinlane_tensor_as_slice(tensor, PINLANE_DTYPE_U8, &data, &len));
  CHECK(((const uint8_t *)data)[0] == stamp && ((const uint8_t *)data)[len - 1] == stamp);
  pinlane_batch_free(batch);
}

int main(int argc, char **argv) {
  CHECK(argc == 5);
  const int is_echo = !strcmp(argv[1], "echo"), is_alone = !strcmp(argv[1], "alone");
  const size_t bytes = (size_t)atol(argv[3]);
  const long trips = atol(argv[4]);
  struct timespec start, end;
  char own[100], other[100];
  pair ends;
  snprintf(own, sizeof own, "%s-%d", argv[2], is_echo);
  snprintf(other, sizeof other, "%s-%d", argv[2], !is_echo && !is_alone);
  MUST(pinlane_receiver_bind(own, NULL, &ends.receiver));
  MUST(pinlane_sender_connect(other, NULL, PATIENCE, &ends.sender));
  for (long trip = -trips / 4; trip < trips; trip++) {
    if (trip == 0) clock_gettime(CLOCK_MONOTONIC, &start);
    if (is_echo) take(ends.receiver, (uint8_t)trip);
    post(ends.sender, bytes, (uint8_t)trip);
    if (!is_echo) take(ends.receiver, (uint8_t)trip);
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec)) / trips);
  close_pair(ends);
  return 0;
}
