/* Usage: unix NAME. Descriptors, signals, threads and forks. */
#include "check.h"
#include <dlpack/dlpack.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *name;

static int is_readable(int64_t descriptor, int milliseconds) {
  struct pollfd polled = {(int)descriptor, POLLIN, 0};
  return poll(&polled, 1, milliseconds) == 1;
}

static void descriptors_drive_an_event_loop(void) {
  pinlane_receiver_options options = {.size = sizeof options, .in_flight = 1};
  pair ends = open_pair(name, &options);
  int64_t receiving, sending;
  pinlane_batch_mut *draft;
  pinlane_batch *batch;
  OK(pinlane_receiver_descriptor(ends.receiver, &receiving));
  OK(pinlane_sender_descriptor(ends.sender, &sending));
  while (is_readable(receiving, 50))
    CHECK(pinlane_receiver_recv(ends.receiver, PINLANE_NEVER, &batch) == PINLANE_TIMEOUT);
  send_pattern(ends.sender, 10, 1);
  do CHECK(pinlane_sender_batch(ends.sender, PINLANE_NEVER, &draft) == PINLANE_TIMEOUT);
  while (is_readable(sending, 50));

  CHECK(is_readable(receiving, 60000));
  OK(pinlane_receiver_recv(ends.receiver, PINLANE_NEVER, &batch));
  CHECK(is_readable(sending, 60000));
  OK(pinlane_sender_cancel(ends.sender));
  CHECK(!is_readable(sending, 0));
  OK(pinlane_sender_batch(ends.sender, PINLANE_NEVER, &draft));
  pinlane_batch_free(batch);
  close_pair(ends);
}

/* SIGPIPE has its default action, so one would end this program. */
static void a_closed_peer_raises_no_signal(void) {
  const size_t large = 1 << 22;
  pair ends = open_pair(name, NULL);
  pinlane_batch_mut *draft = start_batch(ends.sender);
  pinlane_event joined = PINLANE_INIT(pinlane_event);
  const void *message;
  size_t len;
  void *data;
  pinlane_receiver_free(ends.receiver);
  CHECK(pinlane_batch_mut_tensor(draft, "x", 1, 1, &large, &data) == PINLANE_CLOSED);
  CHECK(pinlane_batch_mut_send(draft) == PINLANE_CLOSED);
  pinlane_sender_free(ends.sender);

  /* A sender that sleeps is woken through its link, which is closed by then. */
  ends = open_pair(name, NULL);
  OK(pinlane_receiver_next_event(ends.receiver, PINLANE_ANY_LANE, PATIENCE, &joined));
  OK(pinlane_sender_descriptor(ends.sender, &(int64_t){0}));
  CHECK(pinlane_sender_recv_message(ends.sender, PINLANE_NEVER, &message, &len) == PINLANE_TIMEOUT);
  pinlane_sender_abandon(ends.sender);
  OK(pinlane_receiver_send_message(ends.receiver, joined.lane, "late", 4));
  pinlane_receiver_free(ends.receiver);
}

typedef struct {
  DLManagedTensorVersioned *view;
  size_t len;
  pthread_t thread;
  pthread_mutex_t until_closed;
} reader;

static void *read_through_the_close(void *argument) {
  reader *it = argument;
  CHECK(*pinlane_last_error() == '\0');
  INVALID(pinlane_tensor_clone(NULL, NULL), "`tensor` is NULL");
  do {
    CHECK(is_pattern(it->view->dl_tensor.data, it->len, 7));
    nap();
  } while (pthread_mutex_trylock(&it->until_closed) != 0);
  CHECK(is_pattern(it->view->dl_tensor.data, it->len, 7));
  it->view->deleter(it->view);
  pthread_mutex_unlock(&it->until_closed);
  return NULL;
}

static void another_thread_reads_and_deletes_while_everything_closes(void) {
  const size_t len = 100000;
  reader readers[2] = {{.len = len}, {.len = len}};
  pair ends = open_pair(name, NULL);
  pinlane_arena *arena;
  void *data;
  send_pattern(ends.sender, len, 7);
  pinlane_batch *batch = receive(ends.receiver);
  OK(pinlane_tensor_to_dlpack(field(batch, "x"), &readers[0].view));
  OK(pinlane_arena_create(name, len, &arena));
  OK(pinlane_arena_as_ptr(arena, &data, NULL));
  fill_pattern(data, len, 7);
  OK(pinlane_arena_to_dlpack(arena, 0, PINLANE_DTYPE_U8, 1, &len, &readers[1].view));

  pinlane_set_error(PINLANE_IO, "this thread's own");
  for (reader *it = readers; it < readers + 2; it++) {
    pthread_mutex_init(&it->until_closed, NULL);
    pthread_mutex_lock(&it->until_closed);
    CHECK(pthread_create(&it->thread, NULL, read_through_the_close, it) == 0);
  }
  pinlane_batch_free(batch);
  pinlane_arena_free(arena);
  close_pair(ends);
  for (reader *it = readers; it < readers + 2; it++) {
    pthread_mutex_unlock(&it->until_closed);
    CHECK(pthread_join(it->thread, NULL) == 0);
  }
  CHECK(!strcmp(pinlane_last_error(), "this thread's own"));
}

static void a_truncated_segment_is_seen_at_its_true_size(void) {
  const size_t claimed = 8192;
  DLManagedTensorVersioned *view;
  pinlane_arena *arena;
  char path[64];
  snprintf(path, sizeof path, "/%s-t", name);
  int segment = shm_open(path, O_CREAT | O_EXCL | O_RDWR, 0600);
  pinlane_status when_empty = pinlane_arena_open(path, &arena);
  CHECK(ftruncate(segment, (off_t)claimed) == 0 && ftruncate(segment, 100) == 0);
  pinlane_status when_short = pinlane_arena_open(path, &arena);
  CHECK(shm_unlink(path) == 0 && close(segment) == 0);
  CHECK(when_empty != PINLANE_OK && when_short == PINLANE_OK);
  INVALID(pinlane_arena_to_dlpack(arena, 0, PINLANE_DTYPE_U8, 1, &claimed, &view), "100 bytes");
  pinlane_arena_free(arena);
}

static void a_forked_child_reads_and_disturbs_nothing(void) {
  pair ends = open_pair(name, NULL);
  pinlane_batch_mut *draft;
  pinlane_batch *other;
  int status;
  send_pattern(ends.sender, 1000, 1);
  pinlane_batch *batch = receive(ends.receiver);
  pid_t child = fork();
  if (child == 0) {
    CHECK(pinlane_receiver_recv(ends.receiver, PATIENCE, &other) == PINLANE_FORKED);
    CHECK(pinlane_sender_batch(ends.sender, PATIENCE, &draft) == PINLANE_FORKED);
    CHECK(holds_pattern(field(batch, "x"), 1000, 1));
    pinlane_batch_free(batch);
    close_pair(ends);
    /* A fork leaves memory behind on purpose, so the child ends without a leak check. */
    execl("/bin/sh", "sh", "-c", ":", (char *)NULL);
    _exit(1);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  send_pattern(ends.sender, 1000, 2);
  receive_pattern(ends.receiver, 1000, 2);
  pinlane_batch_free(batch);
  close_pair(ends);
}

static void no_handler_has_been_installed(const struct sigaction *before) {
  for (int number = 1; number < 32; number++) {
    struct sigaction now;
    CHECK(sigaction(number, NULL, &now) == 0 && now.sa_handler == before[number].sa_handler);
  }
}

static pinlane_interrupter *volatile to_interrupt;

static void on_alarm(int number) {
  (void)number;
  if (to_interrupt) pinlane_interrupter_interrupt(to_interrupt);
}

static void a_signal_handler_can_end_a_wait(void) {
  struct sigaction action = {.sa_handler = on_alarm};
  const struct itimerval often = {{0, 20000}, {0, 20000}}, never = {{0, 0}, {0, 0}};
  sigaction(SIGALRM, &action, NULL);
  for (int by_option = 0; by_option < 2; by_option++) {
    pinlane_receiver_options options = {.size = sizeof options, .interrupt_on_signal = by_option};
    pinlane_interrupter *interrupter = NULL;
    pinlane_receiver *receiver;
    pinlane_batch *batch;
    OK(pinlane_receiver_bind(name, &options, &receiver));
    if (!by_option) OK(pinlane_receiver_interrupter(receiver, &interrupter));
    to_interrupt = interrupter;
    setitimer(ITIMER_REAL, &often, NULL);
    CHECK(pinlane_receiver_recv(receiver, PATIENCE, &batch) == PINLANE_INTERRUPTED);
    setitimer(ITIMER_REAL, &never, NULL);
    to_interrupt = NULL;
    pinlane_interrupter_free(interrupter);
    pinlane_receiver_free(receiver);
  }
}

int main(int argc, char **argv) {
  struct sigaction before[32];
  CHECK(argc == 2);
  name = argv[1];
  signal(SIGPIPE, SIG_DFL);
  for (int number = 1; number < 32; number++) {
    CHECK(sigaction(number, NULL, &before[number]) == 0);
    CHECK(before[number].sa_handler == SIG_DFL || before[number].sa_handler == SIG_IGN);
  }
  descriptors_drive_an_event_loop();
  a_closed_peer_raises_no_signal();
  another_thread_reads_and_deletes_while_everything_closes();
  a_truncated_segment_is_seen_at_its_true_size();
  a_forked_child_reads_and_disturbs_nothing();
  no_handler_has_been_installed(before);
  a_signal_handler_can_end_a_wait();
  return 0;
}
