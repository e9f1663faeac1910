/* Usage: loader_threads FILE.npy STATE. Callbacks and options. The file holds 6 x 5 bytes of
 * pattern 1. */
#include "datasets.h"

static pinlane_status try_start(pinlane_loader_options options, size_t workers, recipe *how,
                                pinlane_loader **loader) {
  pinlane_dataset *dataset = new_dataset("indexed", how);
  options.size = sizeof options;
  pinlane_status status = pinlane_loader_threads(&options, workers, dataset, loader);
  pinlane_dataset_free(dataset);
  return status;
}

static tally first_epoch(pinlane_loader_options options) {
  static recipe how = {.trouble = "none"};
  pinlane_loader *loader;
  OK(try_start(options, 2, &how, &loader));
  tally seen = epoch_of(loader);
  pinlane_loader_free(loader);
  return seen;
}

static void await_release(recipe *how) {
  for (int naps = 0; !count_up(&how->released, 0) && naps < 30000; naps++) nap();
  CHECK(how->released == 1 && how->closed == how->opened);
}

static void each_worker_has_an_instance_and_all_are_released(size_t workers) {
  const pinlane_loader_options options = {.batch_size = 7, .shuffle = 1};
  recipe how = {.trouble = "none"}, missing = {.trouble = "is-missing"};
  pinlane_loader *loader;
  int64_t batches;
  OK(try_start(options, workers, &how, &loader));
  OK(pinlane_loader_batches_per_epoch(loader, &batches));
  tally seen = epoch_of(loader);
  CHECK(batches == 6 && has_each_sample_once(&seen) && is_same(seen, first_epoch(options)));
  CHECK(!is_same(seen, epoch_of(loader)) && !how.released);
  pinlane_loader_free(loader);
  await_release(&how);
  CHECK(how.opened == (workers ? (int)workers : 1));

  FAILS(try_start(options, workers, &missing, &loader), PINLANE_WORKER, "no such disk");
  await_release(&missing);
}

static void a_failure_takes_its_batch_s_place(const char *trouble, const char *words) {
  for (size_t workers = 0; workers < 2; workers++) {
    recipe how = {.trouble = trouble};
    pinlane_loader *loader;
    tally seen = {0};
    OK(try_start((pinlane_loader_options){.batch_size = 4}, workers, &how, &loader));
    pinlane_set_error(42, "an older message");
    FAILS(take(loader, 1000, &seen), PINLANE_WORKER, words);
    CHECK(seen.count == 16);
    OK(take(loader, 1000, &seen));
    CHECK(seen.count == 36 && seen.indices[16] == 20);
    pinlane_loader_free(loader);
    await_release(&how);
  }
}

static void options_choose_the_samples(void) {
  double weights[SAMPLES] = {[9] = 1};
  size_t rank, world_size, local_rank;
  OK(pinlane_shard_from_env(&rank, &world_size, &local_rank));
  CHECK(rank == 2 && world_size == 3 && local_rank == 1);
  tally seen = first_epoch((pinlane_loader_options){.rank = 2, .world_size = 3});
  CHECK(seen.count == 13 && seen.indices[0] == 2 && seen.indices[1] == 5);
  CHECK(first_epoch((pinlane_loader_options){.rank = 2, .world_size = 3, .pad_shards = 1}).count ==
        14);
  CHECK(first_epoch((pinlane_loader_options){.batch_size = 7, .drop_last = 1}).count == 35);
  seen = first_epoch(
      (pinlane_loader_options){.weights = weights, .weight_count = SAMPLES, .draws = 3});
  CHECK(seen.count == 3 && seen.indices[0] == 9 && seen.indices[2] == 9);
  seen = first_epoch((pinlane_loader_options){.out_of_order = 1, .prefetch = 5});
  CHECK(has_each_sample_once(&seen));
  CHECK(!is_same(first_epoch((pinlane_loader_options){.shuffle = 1, .seed = 1}),
                 first_epoch((pinlane_loader_options){.shuffle = 1, .seed = 2})));
}

static void epochs_start_early_and_are_the_same(void) {
  static recipe how = {.trouble = "none"};
  pinlane_loader_options options = {.batch_size = 4, .shuffle = 1};
  pinlane_loader *plain, *early;
  int64_t descriptor;
  OK(try_start(options, 0, &how, &plain));
  options.prefetch_epochs = 1;
  INVALID(try_start(options, 0, &how, &early), "at least 1 worker");
  OK(try_start(options, 2, &how, &early));
  for (int epoch = 0; epoch < 4; epoch++) {
    if (epoch == 2) OK(pinlane_loader_discard_prefetched(early));
    CHECK(is_same(epoch_of(early), epoch_of(plain)));
  }
  CHECK(stats_of(early).right_guesses == 2 && stats_of(early).wrong_guesses == 1);
  OK(pinlane_loader_descriptor(plain, &descriptor));
  CHECK(descriptor == -1);
  OK(pinlane_loader_descriptor(early, &descriptor));
  CHECK(descriptor >= 0);
  pinlane_loader_free(plain);
  pinlane_loader_free(early);
}

static size_t eighteen(void *it) { return it ? 18 : 0; }

/* `json` is the state called "shuffled" among those that release 0.1.0 wrote. */
static void a_released_state_resumes(const char *json) {
  static recipe how = {.trouble = "none"};
  const uint64_t rest[] = {9, 17, 1, 2, 11, 16, 12, 7, 8, 3, 0, 4, 13, 15};
  pinlane_loader_options options = {.size = sizeof options, .batch_size = 4, .shuffle = 1};
  pinlane_dataset_callbacks callbacks = callbacks_of("indexed", &how);
  pinlane_dataset *dataset;
  pinlane_loader *loader;
  callbacks.len = eighteen;
  OK(pinlane_dataset_new(&callbacks, &dataset));
  OK(pinlane_loader_threads(&options, 2, dataset, &loader));
  OK(pinlane_loader_load_state(loader, json));
  tally seen = epoch_of(loader);
  CHECK(seen.count == 14 && !memcmp(seen.indices, rest, sizeof rest));
  pinlane_loader_free(loader);
  pinlane_dataset_free(dataset);
}

/* Each epoch has the two samples after the last one's, which is the sampler's state. */
static pinlane_status next_two(void *user_data, size_t len, uint64_t epoch, uint64_t seed,
                               const size_t **indices, size_t *count) {
  static size_t chosen[2];
  instance *it = user_data;
  (void)epoch, (void)seed;
  CHECK(len == SAMPLES);
  chosen[0] = it->next++, chosen[1] = it->next++;
  *indices = chosen, *count = 2;
  return PINLANE_OK;
}

static void a_sampler_s_state_is_saved(void) {
  static recipe how = {.trouble = "none"};
  instance position = {NULL, 0};
  pinlane_sampler_callbacks callbacks = {sizeof callbacks, &position, next_two, state, NULL, NULL};
  pinlane_sampler *sampler;
  pinlane_loader *loader;
  char *json;
  INVALID(pinlane_sampler_new(&callbacks, &sampler), "`restore`");
  callbacks.restore = restore;
  OK(pinlane_sampler_new(&callbacks, &sampler));
  INVALID(try_start((pinlane_loader_options){.sampler = sampler, .shuffle = 1}, 0, &how, &loader),
          "at most one");
  OK(try_start((pinlane_loader_options){.sampler = sampler}, 0, &how, &loader));
  pinlane_sampler_free(sampler);
  CHECK(epoch_of(loader).indices[1] == 1);
  OK(pinlane_loader_state(loader, &json));
  CHECK(epoch_of(loader).indices[0] == 2 && epoch_of(loader).indices[0] == 4);
  OK(pinlane_loader_load_state(loader, json));
  CHECK(epoch_of(loader).indices[0] == 2);
  pinlane_loader_free(loader);

  OK(try_start((pinlane_loader_options){.batch_size = 9}, 0, &how, &loader));
  FAILS(pinlane_loader_load_state(loader, json), PINLANE_INVALID_DATA, "batch size 9");
  pinlane_loader_free(loader);
  pinlane_string_free(json);
}

static pinlane_status no_state(void *it, const void **data, size_t *len) {
  (void)it, (void)data, (void)len;
  return PINLANE_OUT_OF_MEMORY;
}

static void a_state_that_fails_is_not_saved(void) {
  static recipe how = {.trouble = "none"};
  pinlane_sampler_callbacks callbacks = {sizeof callbacks, NULL, next_two, no_state, restore, NULL};
  pinlane_sampler *sampler;
  pinlane_loader *loader;
  char *json;
  OK(pinlane_sampler_new(&callbacks, &sampler));
  OK(try_start((pinlane_loader_options){.sampler = sampler}, 0, &how, &loader));
  pinlane_sampler_free(sampler);
  INVALID(pinlane_loader_state(loader, &json), "the callback `state` returned status 8");
  pinlane_loader_free(loader);
}

static void callbacks_that_do_not_fit_are_refused(void) {
  recipe how = {.trouble = "none"};
  pinlane_dataset_callbacks callbacks = callbacks_of("stream", &how);
  pinlane_dataset *dataset;
  pinlane_loader *loader;
  callbacks.fill = fill;
  INVALID(pinlane_dataset_new(&callbacks, &dataset), "either `len` and `fill`");
  callbacks.fill = NULL, callbacks.open = NULL;
  INVALID(pinlane_dataset_new(&callbacks, &dataset), "`open` is NULL");
  callbacks.close = NULL;
  OK(pinlane_dataset_new(&callbacks, &dataset));
  INVALID(pinlane_loader_threads(NULL, 2, dataset, &loader), "cannot share one `state`");
  CHECK(!how.released);
  pinlane_dataset_free(dataset);
  await_release(&how);
}

static void files_are_a_dataset(const char *path) {
  pinlane_loader_options options = {.size = sizeof options, .batch_size = 6};
  const char *paths[] = {path, NULL}, *absent[] = {"no-such-file.npy", NULL};
  pinlane_dataset *dataset;
  pinlane_loader *loader;
  pinlane_batch *batch;
  FAILS(pinlane_dataset_open_files(absent, &dataset), PINLANE_NOT_FOUND, "no-such-file.npy");
  OK(pinlane_dataset_open_files(paths, &dataset));
  OK(pinlane_loader_threads(&options, 1, dataset, &loader));
  OK(pinlane_loader_next_batch(loader, PATIENCE, &batch));
  pinlane_loader_free(loader);
  pinlane_dataset_free(dataset);
  CHECK(holds_pattern(field(batch, "x"), 30, 1));
  pinlane_batch_free(batch);
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  each_worker_has_an_instance_and_all_are_released(0);
  each_worker_has_an_instance_and_all_are_released(3);
  a_failure_takes_its_batch_s_place("fails", "sample 17 is torn");
  a_failure_takes_its_batch_s_place("is-silent", "`fill` returned status 42");
  a_failure_takes_its_batch_s_place("sends", "a loader sends its own batches");
  a_failure_takes_its_batch_s_place("never-ends", "pinlane_batch_mut_end");
  options_choose_the_samples();
  epochs_start_early_and_are_the_same();
  a_released_state_resumes(argv[2]);
  a_sampler_s_state_is_saved();
  a_state_that_fails_is_not_saved();
  callbacks_that_do_not_fit_are_refused();
  files_are_a_dataset(argv[1]);
  return 0;
}
