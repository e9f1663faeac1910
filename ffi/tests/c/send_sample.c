/* Usage: send_sample CHANNEL COUNT. Sends what Rust's `sample` makes: every kind of value. */
#include "check.h"
#include <dlpack/dlpack.h>

static void add_tensors(pinlane_batch_mut *batch, size_t seed) {
  const size_t image[] = {2, 3, 100, 4 + seed}, cube[] = {2, 3, 4}, last[] = {12, 1, 3};
  const size_t none[] = {0, 16}, three = 3;
  uint8_t bytes[48];
  void *data;
  OK(pinlane_batch_mut_tensor(batch, "image", PINLANE_DTYPE_U8, 4, image, &data));
  CHECK((uintptr_t)data % 64 == 0);
  fill_pattern(data, 600 * image[3], seed);
  OK(pinlane_batch_mut_tensor_on(batch, "permuted", "cpu", NULL, PINLANE_DTYPE_F32, 3, cube, last,
                                 &data));
  fill_pattern(data, 96, seed);
  OK(pinlane_batch_mut_tensor(batch, "empty", PINLANE_DTYPE_F16, 2, none, &data));
  CHECK(data == NULL);

  fill_pattern(bytes, sizeof bytes, seed);
  OK(pinlane_batch_mut_copy(batch, "scalar", PINLANE_DTYPE_F64, 0, NULL, bytes));
  OK(pinlane_batch_mut_begin_list(batch, "dtypes"));
  for (pinlane_dtype dtype = 0; dtype <= PINLANE_DTYPE_COMPLEX128; dtype++)
    OK(pinlane_batch_mut_copy(batch, NULL, dtype, 1, &three, bytes));
  OK(pinlane_batch_mut_end(batch));
}

/* The pattern, lying backwards with gaps. */
static void add_foreign_tensor(pinlane_batch_mut *batch, size_t seed) {
  uint8_t memory[20] = {0};
  int64_t shape = 10, stride = -2;
  DLManagedTensorVersioned source = {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}};
  source.dl_tensor = (DLTensor){memory, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &shape, &stride, 18};
  for (size_t i = 0; i < 10; i++) memory[18 - 2 * i] = pattern_at(i, seed);
  OK(pinlane_batch_mut_copy_dlpack(batch, "foreign", &source, NULL));
}

static void add_plain_values(pinlane_batch_mut *batch, size_t seed) {
  OK(pinlane_batch_mut_begin_map(batch, "meta"));
  OK(pinlane_batch_mut_int(batch, "step", -(int64_t)seed));
  OK(pinlane_batch_mut_begin_tuple(batch, "gr\xc3\xbc\xc3\x9f"));
  OK(pinlane_batch_mut_none(batch, NULL));
  OK(pinlane_batch_mut_bool(batch, NULL, 2));
  OK(pinlane_batch_mut_float(batch, NULL, 0.25));
  OK(pinlane_batch_mut_begin_tagged(batch, NULL, "path"));
  OK(pinlane_batch_mut_str(batch, NULL, "a\0b", 3));
  OK(pinlane_batch_mut_end(batch));
  OK(pinlane_batch_mut_bytes(batch, NULL, "\xff\x00", 2));
  OK(pinlane_batch_mut_end(batch));
  OK(pinlane_batch_mut_end(batch));
}

static void add_ragged_parts(pinlane_batch_mut *batch, size_t rank, const size_t *shape,
                             size_t seed) {
  const int64_t offsets[] = {0, 1, 1, 4, 5};
  const size_t entries = 5;
  void *values;
  OK(pinlane_batch_mut_tensor(batch, NULL, PINLANE_DTYPE_I16, rank, shape, &values));
  OK(pinlane_batch_mut_copy(batch, NULL, PINLANE_DTYPE_I64, 1, &entries, offsets));
  OK(pinlane_batch_mut_end(batch));
  fill_pattern(values, rank == 1 ? 10 : 30, seed);
}

int main(int argc, char **argv) {
  const size_t nested[] = {5}, embedding[] = {3, 5};
  pinlane_sender *sender;
  CHECK(argc == 3);
  OK(pinlane_sender_connect(argv[1], NULL, PATIENCE, &sender));
  for (size_t seed = 0; seed < (size_t)atoi(argv[2]); seed++) {
    pinlane_batch_mut *batch = start_batch(sender);
    add_tensors(batch, seed);
    add_foreign_tensor(batch, seed);
    add_plain_values(batch, seed);
    OK(pinlane_batch_mut_begin_nested(batch, "nested", 2, 2));
    add_ragged_parts(batch, 1, nested, seed);
    OK(pinlane_batch_mut_begin_embedding(batch, "embedding"));
    add_ragged_parts(batch, 2, embedding, seed);
    OK(pinlane_batch_mut_send(batch));
  }
  pinlane_sender_free(sender);
  return 0;
}
