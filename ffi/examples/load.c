#include <pinlane.h>
#include <stdio.h>

#define TRY(call) \
  if ((call) != PINLANE_OK) return fprintf(stderr, "%s\n", pinlane_last_error()), 1

static size_t len(void *instance) {
  (void)instance;
  return 1000;
}

static pinlane_status fill(void *instance, const size_t *indices, size_t count,
                           pinlane_batch_mut *batch, const pinlane_context *context) {
  void *data;
  pinlane_status status = pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U64, 1, &count, &data);
  (void)instance, (void)context;
  if (status != PINLANE_OK) return status;
  for (size_t i = 0; i < count; i++) ((uint64_t *)data)[i] = indices[i] * indices[i];
  return PINLANE_OK;
}

int main(void) {
  if (pinlane_is_worker()) {
    pinlane_dataset_callbacks squares = {.size = sizeof squares, .len = len, .fill = fill};
    pinlane_dataset *dataset;
    TRY(pinlane_dataset_new(&squares, &dataset));
    TRY(pinlane_serve(dataset)); /* Returns only on failure. */
  }

  pinlane_loader_options options = PINLANE_INIT(pinlane_loader_options);
  options.batch_size = 64;
  options.shuffle = 1;
  options.on_worker_death = PINLANE_ON_WORKER_DEATH_RESPAWN;
  pinlane_loader *loader;
  TRY(pinlane_loader_processes(&options, 2, &loader));

  unsigned long sum = 0;
  for (;;) {
    pinlane_batch *batch;
    const pinlane_tensor *x;
    const void *data;
    size_t count;
    TRY(pinlane_loader_next_batch(loader, PINLANE_FOREVER, &batch));
    if (batch == NULL) break; /* The epoch is over. */
    TRY(pinlane_batch_tensor(batch, "x", &x));
    TRY(pinlane_tensor_as_slice(x, PINLANE_DTYPE_U64, &data, &count));
    for (size_t i = 0; i < count; i++) sum += ((const uint64_t *)data)[i];
    pinlane_batch_free(batch);
  }
  pinlane_loader_free(loader);
  printf("the squares add up to %lu\n", sum);
  return 0;
}
