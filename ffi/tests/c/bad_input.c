/* Usage: bad_input CHANNEL. Every mistake is a status, and loses nothing. */
#include "check.h"
#include <dlpack/dlpack.h>

#define NOT_UTF8 "\xff\xfe"
#define HUGE_SIZE ((size_t)-1)

static const char *name;
static pair ends;
static const size_t four = 4;

static void a_null_output_loses_no_batch(void) {
  pinlane_batch_mut *batch = start_batch(ends.sender);
  pinlane_event event = {0};
  void *data;
  INVALID(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 1, &four, NULL), "`data` is NULL");
  INVALID(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 1, NULL, &data),
          "`shape` is NULL");
  INVALID(pinlane_batch_mut_copy(batch, "x", PINLANE_DTYPE_U8, 1, &four, NULL), "`source` is NULL");
  INVALID(pinlane_batch_mut_str(batch, "x", NULL, 1), "`text` is NULL");
  INVALID(pinlane_batch_mut_begin_tagged(batch, "x", NULL), "`tag` is NULL");
  INVALID(pinlane_batch_mut_copy_dlpack(batch, "x", NULL, NULL), "`source` is NULL");
  add_pattern(batch, 4, 1);
  INVALID(pinlane_batch_mut_int(batch, NULL, 1), "`name` is NULL");
  OK(pinlane_batch_mut_send(batch));
  INVALID(pinlane_receiver_recv(ends.receiver, PATIENCE, NULL), "`batch` is NULL");
  INVALID(pinlane_receiver_next_event(ends.receiver, 0, PATIENCE, NULL), "`event` is NULL");
  INVALID(pinlane_receiver_next_event(ends.receiver, 0, PATIENCE, &event), "PINLANE_INIT");
  receive_pattern(ends.receiver, 4, 1);
}

static void numbers_outside_an_enum_are_refused(void) {
  pinlane_receiver_options options = PINLANE_INIT(pinlane_receiver_options);
  pinlane_loader_options loading = PINLANE_INIT(pinlane_loader_options);
  pinlane_receiver *receiver = NULL;
  pinlane_loader *loader = NULL;
  const char *text;
  void *data;
  const pinlane_dtype dtypes[] = {-1, PINLANE_DTYPE_COMPLEX128 + 1, 256 + PINLANE_DTYPE_U8};
  for (int i = 0; i < 3; i++) {
    pinlane_batch_mut *batch = start_batch(ends.sender);
    INVALID(pinlane_batch_mut_tensor(batch, "x", dtypes[i], 1, &four, &data),
            "not a pinlane_dtype");
    INVALID(pinlane_dtype_describe(dtypes[i], &text, NULL), "not a pinlane_dtype");
  }
  INVALID(pinlane_route_name(99, &text), "99 is not a pinlane_route");
  options.route = -3;
  INVALID(pinlane_receiver_bind(name, &options, &receiver), "-3 is not a pinlane_route");
  options.route = 0, options.backing = 3;
  INVALID(pinlane_receiver_bind(name, &options, &receiver), "3 is not a pinlane_backing");
  loading.on_worker_death = 2;
  INVALID(pinlane_loader_processes(&loading, 1, &loader), "2 is not a pinlane_on_worker_death");
  CHECK(receiver == NULL && loader == NULL);
}

static void text_that_is_not_utf8_is_refused(void) {
  pinlane_receiver_options options = PINLANE_INIT(pinlane_receiver_options);
  pinlane_sender_options sending = PINLANE_INIT(pinlane_sender_options);
  pinlane_batch_mut *batch = start_batch(ends.sender);
  const char *list[] = {NOT_UTF8, NULL};
  pinlane_receiver *receiver;
  pinlane_sender *sender;
  pinlane_arena *arena;
  pinlane_dataset *dataset;
  pinlane_loader *loader;
  options.device = sending.label = NOT_UTF8;
  INVALID(pinlane_receiver_bind(NOT_UTF8, NULL, &receiver), "`name` is not UTF-8: \"\\xff\\xfe\"");
  INVALID(pinlane_receiver_bind(name, &options, &receiver), "`device` is not UTF-8");
  INVALID(pinlane_sender_connect(name, &sending, 0, &sender), "`label` is not UTF-8");
  INVALID(pinlane_arena_create(NOT_UTF8, 1, &arena), "`name` is not UTF-8");
  INVALID(pinlane_dataset_open_files(list, &dataset), "`paths` is not UTF-8");
  INVALID(pinlane_loader_command(NULL, 1, list, &loader), "`argv` is not UTF-8");
  INVALID(pinlane_batch_mut_int(batch, NOT_UTF8, 1), "`name` is not UTF-8");
  INVALID(pinlane_batch_mut_str(batch, "s", NOT_UTF8, 2), "`text` is not UTF-8");
  INVALID(pinlane_batch_mut_begin_tagged(batch, "t", NOT_UTF8), "`tag` is not UTF-8");
}

static void sizes_that_overflow_are_refused(void) {
  const size_t square[] = {HUGE_SIZE / 4, HUGE_SIZE / 4}, negative = HUGE_SIZE, gap = 2;
  const size_t too_much = HUGE_SIZE / 8;
  pinlane_loader_options options = PINLANE_INIT(pinlane_loader_options);
  pinlane_batch_mut *batch = start_batch(ends.sender);
  pinlane_loader *loader;
  const double weight = 1;
  void *data = &data;
  INVALID(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 2, square, &data), "shape");
  INVALID(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_F64, 1, square, &data), "shape");
  INVALID(pinlane_batch_mut_copy(batch, "x", PINLANE_DTYPE_U8, 1, &negative, "a"), "shape");
  INVALID(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 65, square, &data), "65 axes");
  INVALID(pinlane_batch_mut_tensor_on(batch, "x", "cpu", NULL, 1, 1, &four, &gap, &data),
          "strides");
  INVALID(pinlane_batch_mut_bytes(batch, "x", "a", HUGE_SIZE), "limit");
  INVALID(pinlane_receiver_send_message(ends.receiver, 1, "a", HUGE_SIZE), "cannot have");
  FAILS(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 1, &too_much, &data),
        PINLANE_OUT_OF_MEMORY, "bytes");
  CHECK(data == &data);
  INVALID(pinlane_loader_processes(NULL, HUGE_SIZE, &loader), "workers");
  options.weights = &weight, options.weight_count = HUGE_SIZE;
  INVALID(pinlane_loader_processes(&options, 1, &loader), "cannot have");
  add_pattern(batch, 4, 2);
  OK(pinlane_batch_mut_send(batch));
  receive_pattern(ends.receiver, 4, 2);
  /* What a batch holds counts too, so this is refused before a byte of it is read. */
  batch = start_batch(ends.sender);
  OK(pinlane_batch_mut_bytes(batch, "first", "ab", 2));
  INVALID(pinlane_batch_mut_bytes(batch, "x", "a", ((size_t)1 << 30) - 1), "limit");
  OK(pinlane_batch_mut_discard(batch));
}

static void a_malformed_dlpack_tensor_is_refused(void) {
  pinlane_batch_mut *batch = start_batch(ends.sender);
  float values[2] = {0};
  int64_t two = 2, minus = -1, largest = INT64_MAX;
  const DLTensor good = {values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &two, NULL, 0};
  DLManagedTensorVersioned source = {.version = {2, 0}, .dl_tensor = good};
  FAILS(pinlane_batch_mut_copy_dlpack(batch, "x", &source, NULL), PINLANE_UNSUPPORTED, "2.0");
  source.version.major = 1;
#define REFUSED(change, status, words) \
  source.dl_tensor = good, source.dl_tensor.change; \
  FAILS(pinlane_batch_mut_copy_dlpack(batch, "x", &source, NULL), status, words)
  REFUSED(ndim = -1, PINLANE_INVALID_INPUT, "-1 axes");
  REFUSED(shape = NULL, PINLANE_INVALID_INPUT, "null shape");
  REFUSED(shape = &minus, PINLANE_INVALID_INPUT, "negative");
  REFUSED(shape = &largest, PINLANE_INVALID_INPUT, "shape");
  REFUSED(strides = &largest, PINLANE_INVALID_INPUT, "overflow");
  REFUSED(data = NULL, PINLANE_INVALID_INPUT, "null data");
  REFUSED(dtype.lanes = 4, PINLANE_UNSUPPORTED, "4 lanes");
  REFUSED(device.device_type = kDLVulkan, PINLANE_UNSUPPORTED, "device type 7");
}

static void a_struct_may_be_older_or_newer_than_the_library(void) {
  struct {
    pinlane_stats known;
    uint64_t later;
  } stats = {{.size = sizeof stats}, 99};
  struct {
    pinlane_sender_options known;
    uint64_t later;
  } options = {{.size = sizeof options}, 1};
  pinlane_sender *sender;
  OK(pinlane_receiver_get_stats(ends.receiver, &stats.known));
  CHECK(stats.known.size == sizeof stats && stats.known.batches == 2 && stats.later == 0);
  stats.known = (pinlane_stats){.size = offsetof(pinlane_stats, bytes), .bytes = 99};
  OK(pinlane_receiver_get_stats(ends.receiver, &stats.known));
  CHECK(stats.known.batches == 2 && stats.known.bytes == 99);

  FAILS(pinlane_sender_connect(name, &options.known, PATIENCE, &sender), PINLANE_UNSUPPORTED, "32");
  options.later = 0;
  OK(pinlane_sender_connect(name, &options.known, PATIENCE, &sender));
  pinlane_sender_free(sender);
  options.known = (pinlane_sender_options){.size = sizeof(size_t), .label = NOT_UTF8};
  OK(pinlane_sender_connect(name, &options.known, PATIENCE, &sender));
  pinlane_sender_free(sender);
  options.known.size = 13;
  INVALID(pinlane_sender_connect(name, &options.known, 0, &sender), "13 bytes");
  options.known = (pinlane_sender_options){.size = sizeof options.known, .reserved = 1};
  FAILS(pinlane_sender_connect(name, &options.known, 0, &sender), PINLANE_UNSUPPORTED, "reserved");
}

static void a_misbuilt_batch_can_be_mended(void) {
  pinlane_batch_mut *batch = start_batch(ends.sender);
  const size_t two = 2;
  const pinlane_ragged *ragged;
  const void *cell;
  void *values, *offsets;
  size_t len;
  INVALID(pinlane_batch_mut_end(batch), "nothing has begun");
  OK(pinlane_batch_mut_begin_tagged(batch, "t", "tag"));
  INVALID(pinlane_batch_mut_end(batch), "exactly one");
  INVALID(pinlane_batch_mut_none(batch, "n"), "only the items of a map");
  OK(pinlane_batch_mut_none(batch, NULL));
  INVALID(pinlane_batch_mut_none(batch, NULL), "exactly one");
  INVALID(pinlane_batch_mut_send(batch), "pinlane_batch_mut_end");
  OK(pinlane_batch_mut_end(batch));
  INVALID(pinlane_batch_mut_begin_list(batch, "t"), "twice");

  OK(pinlane_batch_mut_begin_nested(batch, "r", 1, 1));
  INVALID(pinlane_batch_mut_int(batch, NULL, 1), "two tensors");
  OK(pinlane_batch_mut_tensor(batch, NULL, PINLANE_DTYPE_U8, 1, &four, &values));
  INVALID(pinlane_batch_mut_end(batch), "two tensors");
  OK(pinlane_batch_mut_tensor(batch, NULL, PINLANE_DTYPE_I64, 1, &two, &offsets));
  fill_pattern(values, 4, 3);
  memcpy(offsets, (int64_t[]){0, 5}, 16);
  INVALID(pinlane_batch_mut_end(batch), "offset is 5");
  ((int64_t *)offsets)[1] = 4;
  OK(pinlane_batch_mut_end(batch));
  OK(pinlane_batch_mut_send(batch));
  INVALID(pinlane_batch_mut_send(batch), "has been sent");
  INVALID(pinlane_batch_mut_none(batch, "late"), "has been sent");

  pinlane_batch *received = receive(ends.receiver);
  OK(pinlane_batch_ragged(received, "r", &ragged));
  INVALID(pinlane_ragged_cell(ragged, 1, 0, PINLANE_DTYPE_U8, &cell, &len), "outside");
  INVALID(pinlane_ragged_cell(ragged, 0, 0, PINLANE_DTYPE_I8, &cell, &len), "int8");
  OK(pinlane_ragged_cell(ragged, 0, 0, PINLANE_DTYPE_U8, &cell, &len));
  CHECK(len == 4 && is_pattern(cell, 4, 3));
  pinlane_batch_free(received);
}

static void nesting_stops_where_the_receiver_would(void) {
  for (int has_root_map = 0; has_root_map < 2; has_root_map++) {
    pinlane_batch_mut *batch = start_batch(ends.sender);
    int depth = 1;
    OK(pinlane_batch_mut_begin_list(batch, has_root_map ? "deep" : NULL));
    while (pinlane_batch_mut_begin_list(batch, NULL) == PINLANE_OK) depth++;
    CHECK(depth + has_root_map == 128 && strstr(pinlane_last_error(), "128"));
    while (depth--) OK(pinlane_batch_mut_end(batch));
    CHECK((pinlane_batch_mut_none(batch, "more") == PINLANE_OK) == has_root_map);
    OK(pinlane_batch_mut_send(batch));
    pinlane_batch_free(receive(ends.receiver));
  }
}

static void reading_the_wrong_thing_is_refused(void) {
  const pinlane_value *root, *item;
  const pinlane_tensor *tensor;
  const void *data;
  int64_t number;
  size_t len;
  send_pattern(ends.sender, 4, 4);
  pinlane_batch *batch = receive(ends.receiver);
  OK(pinlane_batch_value(batch, &root));
  FAILS(pinlane_batch_tensor(batch, "y", &tensor), PINLANE_NOT_FOUND, "\"y\"");
  FAILS(pinlane_value_get(root, "y", &item), PINLANE_NOT_FOUND, "\"y\"");
  FAILS(pinlane_value_at(root, 1, &item, NULL, NULL), PINLANE_NOT_FOUND, "item 1 among 1");
  INVALID(pinlane_value_as_int(root, &number), "map, not int");
  OK(pinlane_value_at(root, 0, &item, NULL, NULL));
  INVALID(pinlane_value_len(item, &len), "tensor, not list");
  INVALID(pinlane_tensor_as_slice(field(batch, "x"), PINLANE_DTYPE_F32, &data, &len), "float32");
  INVALID(pinlane_tensor_copy_to(field(batch, "x"), &number, 8), "8 bytes");
  pinlane_batch_free(batch);
}

int main(int argc, char **argv) {
  CHECK(argc == 2 && *pinlane_last_error() == '\0');
  ends = open_pair(name = argv[1], NULL);
  a_null_output_loses_no_batch();
  numbers_outside_an_enum_are_refused();
  text_that_is_not_utf8_is_refused();
  sizes_that_overflow_are_refused();
  a_malformed_dlpack_tensor_is_refused();
  a_struct_may_be_older_or_newer_than_the_library();
  a_misbuilt_batch_can_be_mended();
  nesting_stops_where_the_receiver_would();
  reading_the_wrong_thing_is_refused();
  close_pair(ends);
  return 0;
}
