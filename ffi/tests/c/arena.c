/* Usage: arena NAME. Rust has made NAME, with 5000 bytes of pattern 1. This writes pattern 2. */
#include "check.h"
#include <dlpack/dlpack.h>

#define LEN 5000

static void bounds_are_checked(const pinlane_arena *arena) {
  const size_t square[] = {(size_t)-1 / 2, 4}, one = 1, all = LEN;
  DLManagedTensorVersioned *view;
  char bytes[2] = {0};
  INVALID(pinlane_arena_read(arena, LEN - 1, bytes, 2), "outside");
  INVALID(pinlane_arena_write(arena, (size_t)-1, bytes, 2), "outside");
  INVALID(pinlane_arena_to_dlpack(arena, 1, PINLANE_DTYPE_U8, 1, &all, &view), "5000 bytes");
  INVALID(pinlane_arena_to_dlpack(arena, (size_t)-1, PINLANE_DTYPE_U8, 1, &one, &view), "5000");
  INVALID(pinlane_arena_to_dlpack(arena, 2, PINLANE_DTYPE_F32, 1, &one, &view), "not aligned");
  INVALID(pinlane_arena_to_dlpack(arena, 0, PINLANE_DTYPE_U8, 2, square, &view), "shape");
}

static void a_name_lasts_as_long_as_its_creator(const char *name) {
  pinlane_arena *made, *opened;
  char *os_name;
  size_t removed = (size_t)-1;
  FAILS(pinlane_arena_open(name, &opened), PINLANE_NOT_FOUND, name);
  INVALID(pinlane_arena_create(name, 0, &made), "0 bytes");
  FAILS(pinlane_arena_create(name, (size_t)-1 / 4, &made), PINLANE_OUT_OF_MEMORY, name);
  OK(pinlane_arena_create(name, 1, &made));
  FAILS(pinlane_arena_create(name, 1, &opened), PINLANE_ALREADY_EXISTS, name);
  OK(pinlane_arena_os_name(made, &os_name));
  OK(pinlane_clean(&removed));
  CHECK(says(os_name, name) && removed != (size_t)-1);
  OK(pinlane_arena_open(name, &opened));
  pinlane_arena_free(opened);
  pinlane_arena_free(made);
  FAILS(pinlane_arena_open(name, &opened), PINLANE_NOT_FOUND, name);
}

int main(int argc, char **argv) {
  const size_t shape[] = {50, 100};
  DLManagedTensorVersioned *view;
  pinlane_arena *arena;
  uint8_t bytes[LEN];
  char other[64];
  void *data;
  size_t len;
  CHECK(argc == 2);
  OK(pinlane_arena_open(argv[1], &arena));
  OK(pinlane_arena_as_ptr(arena, &data, &len));
  OK(pinlane_arena_read(arena, 0, bytes, LEN));
  CHECK(len == LEN && is_pattern(data, LEN, 1) && is_pattern(bytes, LEN, 1));
  bounds_are_checked(arena);

  fill_pattern(bytes, LEN, 2);
  OK(pinlane_arena_write(arena, 0, bytes, LEN));
  OK(pinlane_arena_to_dlpack(arena, 0, PINLANE_DTYPE_U8, 2, shape, &view));
  pinlane_arena_free(arena);
  CHECK(view->dl_tensor.data == data && is_pattern(data, LEN, 2));
  view->deleter(view);

  snprintf(other, sizeof other, "%s-c", argv[1]);
  a_name_lasts_as_long_as_its_creator(other);
  return 0;
}
