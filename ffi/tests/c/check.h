/* What the test programs share. A failed check prints its place, and exits with 1. */
#ifndef CHECK_H
#define CHECK_H

#include <pinlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <time.h>
#endif

/* A deadline that only a fault reaches, and one that is meant to pass. */
#define PATIENCE (60 * PINLANE_SECOND)
#define A_MOMENT (20 * PINLANE_MILLISECOND)

#define CHECK(holds) check_at(__FILE__, __LINE__, #holds, (holds) ? 1 : 0)
#define OK(call) CHECK((call) == PINLANE_OK)
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(pinlane_last_error(), words))
#define INVALID(call, words) FAILS(call, PINLANE_INVALID_INPUT, words)

static inline void check_at(const char *file, int line, const char *text, int holds) {
  if (!holds) {
    fprintf(stderr, "%s:%d: %s\nlast error: %s\n", file, line, text, pinlane_last_error());
    exit(1);
  }
}

static inline void nap(void) {
#ifdef _WIN32
  Sleep(2);
#else
  struct timespec time = {0, 2000000};
  nanosleep(&time, NULL);
#endif
}

/* The bytes that Rust's `pattern` gives too. */
static inline uint8_t pattern_at(size_t index, size_t seed) {
  return (uint8_t)(index * 31 + index / 251 + seed * 7);
}

static inline void fill_pattern(void *data, size_t len, size_t seed) {
  for (size_t i = 0; i < len; i++) ((uint8_t *)data)[i] = pattern_at(i, seed);
}

static inline int is_pattern(const void *data, size_t len, size_t seed) {
  for (size_t i = 0; i < len; i++)
    if (((const uint8_t *)data)[i] != pattern_at(i, seed)) return 0;
  return 1;
}

/* Whether owned text contains `words`. It is freed. */
static inline int says(char *text, const char *words) {
  int found = strstr(text, words) != NULL;
  if (!found) fprintf(stderr, "the text is: %s\n", text);
  pinlane_string_free(text);
  return found;
}

/* Both ends of a channel, in one process. */
typedef struct {
  pinlane_receiver *receiver;
  pinlane_sender *sender;
} pair;

static inline pair open_pair(const char *name, const pinlane_receiver_options *options) {
  pair ends;
  OK(pinlane_receiver_bind(name, options, &ends.receiver));
  OK(pinlane_sender_connect(name, NULL, PATIENCE, &ends.sender));
  return ends;
}

static inline void close_pair(pair ends) {
  pinlane_sender_free(ends.sender);
  pinlane_receiver_free(ends.receiver);
}

static inline pinlane_batch_mut *start_batch(pinlane_sender *sender) {
  pinlane_batch_mut *batch;
  OK(pinlane_sender_batch(sender, PATIENCE, &batch));
  return batch;
}

/* Adds the field "x". */
static inline void add_pattern(pinlane_batch_mut *batch, size_t len, size_t seed) {
  void *data;
  OK(pinlane_batch_mut_tensor(batch, "x", PINLANE_DTYPE_U8, 1, &len, &data));
  fill_pattern(data, len, seed);
}

static inline void send_pattern(pinlane_sender *sender, size_t len, size_t seed) {
  pinlane_batch_mut *batch = start_batch(sender);
  add_pattern(batch, len, seed);
  OK(pinlane_batch_mut_send(batch));
}

static inline pinlane_batch *receive(pinlane_receiver *receiver) {
  pinlane_batch *batch;
  OK(pinlane_receiver_recv(receiver, PATIENCE, &batch));
  return batch;
}

static inline const pinlane_tensor *field(const pinlane_batch *batch, const char *name) {
  const pinlane_tensor *tensor;
  OK(pinlane_batch_tensor(batch, name, &tensor));
  return tensor;
}

static inline int holds_pattern(const pinlane_tensor *tensor, size_t len, size_t seed) {
  const void *data;
  size_t count;
  OK(pinlane_tensor_as_slice(tensor, PINLANE_DTYPE_U8, &data, &count));
  return count == len && is_pattern(data, len, seed);
}

static inline void receive_pattern(pinlane_receiver *receiver, size_t len, size_t seed) {
  pinlane_batch *batch = receive(receiver);
  CHECK(holds_pattern(field(batch, "x"), len, seed));
  pinlane_batch_free(batch);
}

static inline pinlane_batch_info info_of(const pinlane_batch *batch) {
  pinlane_batch_info info = PINLANE_INIT(pinlane_batch_info);
  OK(pinlane_batch_get_info(batch, &info));
  return info;
}

#endif
