/* Usage: store NAME. Rust has put "from Rust" at index 0 of the store NAME. This adds index 1. */
#include "check.h"

#define LEN 5000

static pinlane_status decode(void *len, size_t index, pinlane_batch_mut *value) {
  add_pattern(value, *(size_t *)len, index);
  return PINLANE_OK;
}

static pinlane_status fail(void *user_data, size_t index, pinlane_batch_mut *value) {
  (void)user_data, (void)index, (void)value;
  return PINLANE_INVALID_DATA;
}

int main(int argc, char **argv) {
  pinlane_store_options options = {sizeof options, "other data", 1 << 20};
  pinlane_store_stats stats = {sizeof stats, 0, 0, 0, 0};
  size_t len = LEN, too_long = 2 << 20;
  pinlane_store *store;
  pinlane_batch *batch;
  pinlane_bool is_kept;
  CHECK(argc == 2);
  FAILS(pinlane_store_open(argv[1], &options, &store), PINLANE_ALREADY_EXISTS, "other data");
  INVALID(pinlane_store_open("", NULL, &store), "empty");
  options.identity = NULL;
  OK(pinlane_store_open(argv[1], &options, &store));

  OK(pinlane_store_get(store, 0, &batch));
  CHECK(batch != NULL);
  pinlane_batch_free(batch);
  FAILS(pinlane_store_insert(store, 1, fail, NULL, NULL, NULL), PINLANE_INVALID_DATA, "fill");
  INVALID(pinlane_store_insert(store, 1, NULL, NULL, NULL, NULL), "`fill` is NULL");
  OK(pinlane_store_get(store, 1, &batch));
  CHECK(batch == NULL);

  OK(pinlane_store_insert(store, 2, decode, &too_long, &batch, &is_kept));
  CHECK(!is_kept && holds_pattern(field(batch, "x"), too_long, 2));
  pinlane_batch_free(batch);
  OK(pinlane_store_insert(store, 1, decode, &len, NULL, &is_kept));
  OK(pinlane_store_get(store, 1, &batch));
  OK(pinlane_store_get_stats(store, &stats));
  CHECK(is_kept && stats.hits == 2 && stats.misses == 1 && stats.entries == 2);
  pinlane_store_free(store);
  CHECK(holds_pattern(field(batch, "x"), LEN, 1));
  pinlane_batch_free(batch);
  return 0;
}
