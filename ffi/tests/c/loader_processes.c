/* Usage: loader_processes MARKER WORKER_COMMAND... Deaths, timeouts and resuming. */
#include "datasets.h"

static recipe how = {.trouble = "none"};
static const char *command[32];
static int words;

static pinlane_loader_options options(void) {
  return (pinlane_loader_options){
      .size = sizeof(pinlane_loader_options), .batch_size = 4, .start_timeout_ns = PATIENCE};
}

static pinlane_status try_start(pinlane_loader_options chosen, size_t workers, const char *kind,
                                const char *trouble, pinlane_loader **loader) {
  command[words] = kind, command[words + 1] = trouble, command[words + 2] = how.marker;
  remove(how.marker);
  return pinlane_loader_command(&chosen, workers, command, loader);
}

static pinlane_loader *started(pinlane_loader_options chosen, size_t workers, const char *kind,
                               const char *trouble) {
  pinlane_loader *loader;
  OK(try_start(chosen, workers, kind, trouble, &loader));
  return loader;
}

/* What threads deliver when nothing goes wrong. */
static tally undisturbed(pinlane_loader_options chosen, const char *kind, uint64_t epoch) {
  pinlane_dataset *dataset = new_dataset(kind, &how);
  pinlane_loader *loader;
  OK(pinlane_loader_threads(&chosen, 2, dataset, &loader));
  OK(pinlane_loader_epoch(loader, epoch));
  tally seen = epoch_of(loader);
  CHECK(has_each_sample_once(&seen));
  pinlane_loader_free(loader);
  pinlane_dataset_free(dataset);
  return seen;
}

static void a_respawn_completes_the_epoch(const char *kind) {
  pinlane_loader_options chosen = options();
  chosen.on_worker_death = PINLANE_ON_WORKER_DEATH_RESPAWN;
  pinlane_loader *loader = started(chosen, 2, kind, "dies-once");
  CHECK(is_same(epoch_of(loader), undisturbed(chosen, kind, 0)));
  CHECK(stats_of(loader).respawns == 1 && stats_of(loader).batches == 10);
  pinlane_loader_free(loader);
}

static void a_death_is_reported_by_default(void) {
  pinlane_loader *loader = started(options(), 1, "indexed", "dies-once");
  tally seen = {0};
  FAILS(take(loader, 1000, &seen), PINLANE_PEER_DIED, "[16, 17, 18, 19]");
  OK(take(loader, 1000, &seen));
  CHECK(is_same(seen, undisturbed(options(), "indexed", 0)));
  pinlane_loader_free(loader);
}

static void a_batch_that_keeps_killing_is_named(void) {
  pinlane_loader_options chosen = options();
  chosen.on_worker_death = PINLANE_ON_WORKER_DEATH_RESPAWN, chosen.max_tries = 2;
  pinlane_loader *loader = started(chosen, 1, "indexed", "dies");
  tally seen = {0};
  FAILS(take(loader, 1000, &seen), PINLANE_PEER_DIED, "[16, 17, 18, 19]");
  CHECK(seen.count == 16 && stats_of(loader).respawns == 1);
  pinlane_loader_free(loader);
}

static void a_timeout_names_the_worker_and_loses_nothing(void) {
  pinlane_loader *loader = started(options(), 1, "indexed", "hangs");
  pinlane_interrupter *interrupter;
  pinlane_batch *batch;
  tally seen = {0};
  CHECK(stats_of(loader).bottleneck == PINLANE_BOTTLENECK_UNKNOWN);
  OK(take(loader, 4, &seen));
  FAILS(pinlane_loader_next_batch(loader, 10 * A_MOMENT, &batch), PINLANE_TIMEOUT, "worker 0");
  CHECK(strstr(pinlane_last_error(), "[16, 17, 18, 19]"));
  OK(pinlane_loader_interrupter(loader, &interrupter));
  OK(pinlane_interrupter_interrupt(interrupter));
  CHECK(pinlane_loader_next_batch(loader, PATIENCE, &batch) == PINLANE_INTERRUPTED);
  pinlane_interrupter_free(interrupter);
  set_marker(&how);
  OK(take(loader, 1000, &seen));
  CHECK(has_each_sample_once(&seen));

  pinlane_loader_stats stats = stats_of(loader);
  pinlane_stats transport = PINLANE_INIT(pinlane_stats);
  OK(pinlane_loader_get_transport_stats(loader, &transport));
  CHECK(stats.waits >= 1 && stats.wait_ns >= (uint64_t)(5 * A_MOMENT) && stats.busy_ns > 0);
  CHECK(stats.bottleneck == (stats.wait_ns > stats.busy_ns / 9 ? PINLANE_BOTTLENECK_WORKERS
                                                               : PINLANE_BOTTLENECK_CONSUMER));
  CHECK(stats.batches_by[PINLANE_ROUTE_SHARED] == 10 && stats.bytes == SAMPLES * (ROW + 8) + 80);
  CHECK(transport.batches >= 10 && transport.arena_bytes > 0);
  pinlane_loader_free(loader);
}

static void a_state_resumes_mid_epoch(const char *kind, size_t later_workers) {
  pinlane_loader_options chosen = options();
  chosen.shuffle = !strcmp(kind, "indexed"), chosen.seed = 5;
  pinlane_loader *loader = started(chosen, 2, kind, "none");
  tally seen = {0};
  uint64_t epoch;
  char *json;
  OK(pinlane_loader_epoch(loader, 3));
  OK(take(loader, 3, &seen));
  OK(pinlane_loader_state(loader, &json));
  pinlane_loader_free(loader);

  loader = started(chosen, later_workers, kind, "none");
  FAILS(pinlane_loader_load_state(loader, "{\"version\": 99}"), PINLANE_INVALID_DATA, "99");
  OK(pinlane_loader_load_state(loader, json));
  OK(pinlane_loader_current_epoch(loader, &epoch));
  OK(take(loader, 1000, &seen));
  CHECK(epoch == 3 && is_same(seen, undisturbed(chosen, kind, 3)));
  CHECK(is_same(epoch_of(loader), undisturbed(chosen, kind, 4)));
  pinlane_loader_free(loader);
  pinlane_string_free(json);
}

static void a_worker_that_cannot_start_says_why(void) {
  const char *absent[] = {"pinlane-no-such-program", NULL};
  pinlane_dataset *dataset = new_dataset("indexed", &how);
  pinlane_loader *loader;
  FAILS(try_start(options(), 1, "indexed", "is-missing", &loader), PINLANE_WORKER, "no such disk");
  CHECK(pinlane_loader_command(NULL, 1, absent, &loader) != PINLANE_OK);
  INVALID(pinlane_loader_command(NULL, 1, absent + 1, &loader), "no program");
  INVALID(pinlane_serve(dataset), "no loader started this process");
  pinlane_dataset_free(dataset);
}

int main(int argc, char **argv) {
  CHECK(argc > 2 && argc < 28);
  how.marker = argv[1];
  for (; words < argc - 2; words++) command[words] = argv[words + 2];
  a_respawn_completes_the_epoch("indexed");
  a_respawn_completes_the_epoch("stream");
  a_death_is_reported_by_default();
  a_batch_that_keeps_killing_is_named();
  a_timeout_names_the_worker_and_loses_nothing();
  a_state_resumes_mid_epoch("indexed", 1);
  a_state_resumes_mid_epoch("stream", 2);
  a_worker_that_cannot_start_says_why();
  remove(how.marker);
  return 0;
}
