#include <pinlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(pinlane_status status) {
  if (status != PINLANE_OK) {
    fprintf(stderr, "%s\n", pinlane_last_error());
    exit(1);
  }
}

int main(int argc, char **argv) {
  const char *channel = argc > 1 ? argv[1] : "train";
  pinlane_sender *sender;
  check(pinlane_sender_connect(channel, NULL, 30 * PINLANE_SECOND, &sender));

  for (int step = 1; step <= 3; step++) {
    const size_t shape[] = {8, 3, 32, 32};
    pinlane_batch_mut *batch;
    void *pixels;
    check(pinlane_sender_batch(sender, PINLANE_FOREVER, &batch));
    check(pinlane_batch_mut_tensor(batch, "image", PINLANE_DTYPE_U8, 4, shape, &pixels));
    memset(pixels, step, 8 * 3 * 32 * 32); /* Straight into shared memory. */
    check(pinlane_batch_mut_int(batch, "step", step));
    check(pinlane_batch_mut_send(batch));
  }
  pinlane_sender_free(sender);
  return 0;
}
