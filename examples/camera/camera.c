/* A camera that publishes 100 frames once two subscribers have joined. See docs/broadcast.md. */
#include <pinlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BUFFERS = 3, FRAMES = 100, HEIGHT = 120, WIDTH = 160 };

static void check(pinlane_status status) {
  if (status != PINLANE_OK) {
    fprintf(stderr, "%s\n", pinlane_last_error());
    exit(1);
  }
}

typedef struct {
  pinlane_tensor_mut *tensor;
  void *pixels;
} buffer;

static buffer reserve(pinlane_publisher *camera) {
  const size_t shape[] = {HEIGHT, WIDTH};
  buffer made;
  check(pinlane_publisher_reserve(camera, PINLANE_DTYPE_U8, 2, shape, PINLANE_FOREVER, &made.tensor,
                                  &made.pixels));
  return made;
}

int main(int argc, char **argv) {
  pinlane_publisher *camera;
  buffer queued[BUFFERS]; /* A capture driver wants several buffers at a time. */
  check(pinlane_publisher_bind(argc > 1 ? argv[1] : "camera", NULL, &camera));
  check(pinlane_publisher_wait_for_subscribers(camera, 2, PINLANE_FOREVER));
  for (int i = 0; i < BUFFERS; i++) queued[i] = reserve(camera);

  for (int number = 1; number <= FRAMES; number++) {
    buffer *next = &queued[number % BUFFERS];
    pinlane_batch_mut *batch;
    memset(next->pixels, number, HEIGHT * WIDTH); /* The driver would fill it. */
    check(pinlane_publisher_batch(camera, PINLANE_FOREVER, &batch));
    check(pinlane_batch_mut_insert(batch, "frame", next->tensor));
    check(pinlane_batch_mut_send(batch));
    *next = reserve(camera);
  }
  for (int i = 0; i < BUFFERS; i++) pinlane_tensor_mut_free(queued[i].tensor);
  pinlane_publisher_free(camera);
  return 0;
}
