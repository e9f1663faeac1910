/* The datasets of the loader's tests. Sample i is ROW bytes of pattern i. */
#include "check.h"

#define SAMPLES 40
#define ROW 300
/* The sample at which a dataset misbehaves. */
#define TROUBLE 17

/* What a dataset does there, and the file that tells it to stop. */
typedef struct {
  const char *trouble, *marker;
  int opened, closed, released;
} recipe;

typedef struct {
  recipe *recipe;
  size_t next;
} instance;

static inline int has_marker(const recipe *how) {
  FILE *file = fopen(how->marker, "r");
  return file && fclose(file) == 0;
}

static inline void set_marker(const recipe *how) { CHECK(fclose(fopen(how->marker, "w")) == 0); }

static inline int count_up(int *counter, int amount) {
  return __atomic_add_fetch(counter, amount, __ATOMIC_SEQ_CST);
}

static inline pinlane_status misbehave(const recipe *how, pinlane_batch_mut *batch) {
  if (!strcmp(how->trouble, "fails")) return pinlane_set_error(PINLANE_IO, "sample 17 is torn");
  if (!strcmp(how->trouble, "is-silent")) return 42;
  if (!strcmp(how->trouble, "sends")) return pinlane_batch_mut_send(batch);
  if (!strcmp(how->trouble, "never-ends")) return pinlane_batch_mut_begin_map(batch, "open");
  if (!strcmp(how->trouble, "dies")) _Exit(9);
  if (!strcmp(how->trouble, "dies-once") && !has_marker(how)) set_marker(how), _Exit(9);
  while (!strcmp(how->trouble, "hangs") && !has_marker(how)) nap();
  return PINLANE_OK;
}

static inline pinlane_status open_instance(void *user_data, void **made) {
  recipe *how = user_data;
  if (!strcmp(how->trouble, "is-missing")) return pinlane_set_error(PINLANE_IO, "no such disk");
  instance *it = *made = malloc(sizeof *it);
  *it = (instance){how, 0};
  count_up(&how->opened, 1);
  return PINLANE_OK;
}

static inline void close_instance(void *it) {
  count_up(&((instance *)it)->recipe->closed, 1);
  free(it);
}

static inline void release_recipe(void *how) { count_up(&((recipe *)how)->released, 1); }

static inline size_t sample_count(void *it) { return it ? SAMPLES : 0; }

static inline pinlane_status fill(void *it, const size_t *indices, size_t count,
                                  pinlane_batch_mut *batch, const pinlane_context *context) {
  const size_t shape[] = {count, ROW};
  void *rows, *numbers;
  OK(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 2, shape, &rows));
  OK(pinlane_batch_mut_tensor(batch, "index", PINLANE_DTYPE_U64, 1, shape, &numbers));
  OK(pinlane_batch_mut_copy(batch, "seed", PINLANE_DTYPE_U64, 0, NULL, &context->seed));
  for (size_t i = 0; i < count; i++) {
    pinlane_status status = indices[i] == TROUBLE ? misbehave(((instance *)it)->recipe, batch) : 0;
    if (status != PINLANE_OK) return status;
    fill_pattern((uint8_t *)rows + i * ROW, ROW, indices[i]);
    ((uint64_t *)numbers)[i] = indices[i];
  }
  return PINLANE_OK;
}

static inline pinlane_status start(void *it, const pinlane_context *context) {
  ((instance *)it)->next = context->part;
  return PINLANE_OK;
}

static inline pinlane_status fill_stream(void *stream, pinlane_batch_mut *batch,
                                         const pinlane_context *context, size_t *count) {
  instance *it = stream;
  size_t indices[SAMPLES] = {0};
  for (; *count < context->batch_size && it->next < SAMPLES; it->next += context->parts)
    indices[(*count)++] = it->next;
  return fill(it, indices, *count, batch, context);
}

static inline pinlane_status state(void *it, const void **data, size_t *len) {
  *data = &((instance *)it)->next, *len = sizeof(size_t);
  return PINLANE_OK;
}

static inline pinlane_status restore(void *it, const void *data, size_t len) {
  CHECK(len == sizeof(size_t));
  memcpy(&((instance *)it)->next, data, len);
  return PINLANE_OK;
}

static inline pinlane_dataset_callbacks callbacks_of(const char *kind, recipe *how) {
  pinlane_dataset_callbacks callbacks = PINLANE_INIT(pinlane_dataset_callbacks);
  callbacks.user_data = how, callbacks.release = release_recipe;
  callbacks.open = open_instance, callbacks.close = close_instance;
  if (!strcmp(kind, "stream")) {
    callbacks.start = start, callbacks.fill_stream = fill_stream;
    callbacks.state = state, callbacks.restore = restore;
  } else {
    callbacks.len = sample_count, callbacks.fill = fill;
  }
  return callbacks;
}

static inline pinlane_dataset *new_dataset(const char *kind, recipe *how) {
  pinlane_dataset_callbacks callbacks = callbacks_of(kind, how);
  pinlane_dataset *dataset;
  OK(pinlane_dataset_new(&callbacks, &dataset));
  return dataset;
}

/* The indices that a loader has delivered, and a digest of its batches' seeds. */
typedef struct {
  uint64_t indices[4 * SAMPLES], seeds;
  size_t count;
} tally;

/* Checks and counts up to `most` batches. It stops at the epoch's end, or at a failure. */
static inline pinlane_status take(pinlane_loader *loader, int most, tally *seen) {
  for (; most > 0; most--) {
    const void *rows, *indices, *seed;
    size_t count, len;
    pinlane_batch *batch;
    pinlane_status status = pinlane_loader_next_batch(loader, PATIENCE, &batch);
    if (status != PINLANE_OK || batch == NULL) return status;
    OK(pinlane_tensor_as_slice(field(batch, "seed"), PINLANE_DTYPE_U64, &seed, &len));
    OK(pinlane_tensor_as_slice(field(batch, "index"), PINLANE_DTYPE_U64, &indices, &count));
    OK(pinlane_tensor_as_slice(field(batch, "x"), PINLANE_DTYPE_U8, &rows, &len));
    CHECK(len == count * ROW && seen->count + count <= 4 * SAMPLES);
    for (size_t i = 0; i < count; i++) {
      uint64_t index = seen->indices[seen->count++] = ((const uint64_t *)indices)[i];
      CHECK(is_pattern((const uint8_t *)rows + i * ROW, ROW, index));
    }
    seen->seeds = seen->seeds * 31 + *(const uint64_t *)seed;
    pinlane_batch_free(batch);
  }
  return PINLANE_OK;
}

static inline tally epoch_of(pinlane_loader *loader) {
  tally seen = {0};
  OK(take(loader, 1000, &seen));
  return seen;
}

static inline int has_each_sample_once(const tally *seen) {
  uint64_t present = 0;
  for (size_t i = 0; i < seen->count; i++) present |= (uint64_t)1 << seen->indices[i];
  return seen->count == SAMPLES && present == ((uint64_t)1 << SAMPLES) - 1;
}

static inline int is_same(tally one, tally other) { return !memcmp(&one, &other, sizeof one); }

static inline pinlane_loader_stats stats_of(pinlane_loader *loader) {
  pinlane_loader_stats stats = PINLANE_INIT(pinlane_loader_stats);
  OK(pinlane_loader_get_stats(loader, &stats));
  return stats;
}
