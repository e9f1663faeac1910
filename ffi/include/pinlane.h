/*
 * pinlane: a shared-memory tensor transport and data loader.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 * Generated from ffi/src by scripts/c-header. Do not edit.
 *
 * Statuses. A call that can fail returns a pinlane_status, and pinlane_last_error() says why. It
 * writes its outputs only on success. A pointer may be NULL only where that is stated, or for an
 * array of no elements.
 *
 * Ownership. An "owned" output is the caller's, to pass once to the matching free function. Owned
 * handles may be freed in any order. A "borrowed" output must not be freed, and lasts as stated.
 * Inputs are read during the call only, unless stated. Text is UTF-8, and ends in NUL unless it
 * comes with a length.
 *
 * Threads. Any handle may move between threads. "Shared" calls may overlap on one handle. An
 * "exclusive" call must not overlap with any other call on it, or on what it has lent. A sender, a
 * receiver or a loader acts only in the process that made it: after a fork it gives PINLANE_FORKED.
 *
 * Structs. Each starts with its own size, so that later releases can add fields. Start one with
 * PINLANE_INIT. Zero is the default of every field.
 *
 * Callbacks. They must return: no exception and no longjmp may leave one.
 */

#ifndef PINLANE_H
#define PINLANE_H

#include <stddef.h>
#include <stdint.h>

/** A zeroed struct that knows its size: pinlane_stats stats = PINLANE_INIT(pinlane_stats); */
#ifdef __cplusplus
#define PINLANE_INIT(type) ([] { type value{}; value.size = sizeof(type); return value; }())
#else
#define PINLANE_INIT(type) ((type){.size = sizeof(type)})
#endif

/** Defined by DLPack's dlpack.h, which may be included before this file, after it, or not at all. */
struct DLManagedTensorVersioned;

/**
 * Raised by each release that adds to this header. Nothing is ever changed or taken away.
 */
#define PINLANE_ABI_VERSION 2

/**
 * The timeout of a call that must not wait. A negative timeout means the same.
 */
#define PINLANE_NEVER 0

/**
 * The timeout of a call that waits until it succeeds, is interrupted, or loses its peer.
 */
#define PINLANE_FOREVER 9223372036854775807

/**
 * Timeouts count nanoseconds.
 */
#define PINLANE_SECOND (int64_t)1000000000

/**
 * Timeouts count nanoseconds.
 */
#define PINLANE_MILLISECOND (int64_t)1000000

/**
 * Stands for every lane. Lanes count from 1, and a receiver never uses a number twice.
 */
#define PINLANE_ANY_LANE 0

/**
 * Named shared memory with no header, which other libraries can open too. The name lasts as long
 * as the creator's handle and its exports; the memory, as long as any handle or export.
 */
typedef struct pinlane_arena pinlane_arena;

/**
 * An accelerator's way to pin host memory, for a receiver's options.
 */
typedef struct pinlane_backend pinlane_backend;

/**
 * A received batch. It stays valid and unchanged until it is freed: after its sender dies, after
 * its receiver or loader is freed, and in a forked child.
 */
typedef struct pinlane_batch pinlane_batch;

/**
 * A batch to fill. A sender, a publisher or a replier lends one, and so does a loader to its
 * dataset. A call that fails leaves it as it was.
 *
 * It starts as an empty map. Each item goes into the innermost container that has begun and not
 * ended. In a map it needs a `name` of its own; anywhere else `name` is NULL. If the very first
 * item has no name, it is the whole batch.
 */
typedef struct pinlane_batch_mut pinlane_batch_mut;

/**
 * What a loader loads from. Any number of loaders may share it.
 */
typedef struct pinlane_dataset pinlane_dataset;

/**
 * Ends the waits of a sender, a receiver or a loader. It may outlive them.
 */
typedef struct pinlane_interrupter pinlane_interrupter;

/**
 * Delivers batches that its workers make ahead of time. Its callbacks must not call it.
 */
typedef struct pinlane_loader pinlane_loader;

/**
 * The findings of one look at the machine.
 */
typedef struct pinlane_probe pinlane_probe;

/**
 * Writes each batch once, for any number of subscribers to read. The slowest sets the pace, and
 * with none a send succeeds at once.
 */
typedef struct pinlane_publisher pinlane_publisher;

/**
 * A table of rows and columns whose cells are slices of one tensor, cut by int64 offsets.
 */
typedef struct pinlane_ragged pinlane_ragged;

/**
 * Listens on a channel, owns its memory, and hands out the batches of any number of senders.
 */
typedef struct pinlane_receiver pinlane_receiver;

/**
 * Answers the senders of a channel with batches. Each lane has its own limit on replies in flight.
 * A call fails with PINLANE_NOT_FOUND if the lane's sender takes no replies or is gone.
 */
typedef struct pinlane_replier pinlane_replier;

/**
 * Chooses an epoch's samples and their order, for a loader's options.
 */
typedef struct pinlane_sampler pinlane_sampler;

/**
 * Writes batches into arenas that its receiver lends it. Once the receiver is gone, calls fail
 * with PINLANE_CLOSED or PINLANE_PEER_DIED, and raise no signal.
 */
typedef struct pinlane_sender pinlane_sender;

/**
 * A map from indices to values that every process of this user can join by name. Each index is
 * written once, and the memory is freed when the last user leaves. No call waits for another
 * process, and the handle works in a forked child too.
 */
typedef struct pinlane_store pinlane_store;

/**
 * Reads a publisher's batches, or a sender's replies, where they lie. Tensors that others can read
 * too are read-only; see pinlane_tensor_is_read_only.
 */
typedef struct pinlane_subscriber pinlane_subscriber;

/**
 * A view of received data. Its first element lies on a 64-byte boundary.
 */
typedef struct pinlane_tensor pinlane_tensor;

/**
 * Room for one host tensor, which belongs to no batch yet. Any number may be reserved at once, as a
 * capture driver needs for its buffers, and they may be sent in any order.
 */
typedef struct pinlane_tensor_mut pinlane_tensor_mut;

/**
 * A node of a received batch. Reading it as another kind than its own is PINLANE_INVALID_INPUT.
 */
typedef struct pinlane_value pinlane_value;

/**
 * PINLANE_OK, or the kind of failure. A later release may add kinds.
 */
typedef int32_t pinlane_status;

/**
 * How a batch reaches the consumer. A later release may add routes.
 */
typedef int32_t pinlane_route;

/**
 * False if zero, and otherwise true.
 */
typedef int32_t pinlane_bool;

/**
 * The machine, and the routes that batches would take to its first device.
 */
typedef struct pinlane_probe_info {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * "linux", "jetson", "wsl", "windows", "macos" or "other".
   */
  const char *platform;
  /**
   * The CUDA version of the driver, such as "12.8"; NULL without a driver.
   */
  const char *driver_version;
  /**
   * How many devices this process can see; -1 if only the driver could tell.
   */
  int64_t device_count;
  /**
   * The route of host-made batches.
   */
  pinlane_route route;
  /**
   * The route of device-made batches.
   */
  pinlane_route device_route;
  /**
   * Why host-made batches take their route.
   */
  const char *reason;
  /**
   * Why device-made batches take theirs.
   */
  const char *device_reason;
  /**
   * Why PINLANE_ROUTE in the environment cannot be obeyed, or NULL.
   */
  const char *route_error;
} pinlane_probe_info;

/**
 * One device. A fact that is not known is NULL or -1.
 */
typedef struct pinlane_device_info {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Its name in this process, such as "cuda:0".
   */
  const char *device;
  /**
   * The product name.
   */
  const char *name;
  /**
   * Its name in every process, as nvidia-smi prints it.
   */
  const char *uuid;
  /**
   * What rules IPC out, if anything does.
   */
  const char *ipc_obstacle;
  /**
   * Bytes of device memory.
   */
  int64_t memory;
  /**
   * 1 if it shares its memory with the host, or else 0.
   */
  int32_t integrated;
  /**
   * 1 if the driver can pin an arena, or else 0.
   */
  int32_t registration;
  /**
   * 1 if a worker may be lent device memory, or else 0. Each lane still has to prove it.
   */
  int32_t ipc;
  /**
   * 1 if a fence can cover a whole context without waiting for it, or else 0.
   */
  int32_t context_fence;
} pinlane_device_info;

/**
 * What a back end is made of. `index` is the number in the pin device's name. Calls come from any
 * thread, may overlap, and never come from a forked child. Only `release` may be NULL.
 */
typedef struct pinlane_backend_callbacks {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * The part of a device's name before the colon, such as "npu". It is copied.
   */
  const char *name;
  /**
   * Given to every callback.
   */
  void *user_data;
  /**
   * Says whether the device can pin memory, or fails if it is not there. It may set `*reason` to
   * text for the route's reason, which is copied just after it returns.
   */
  pinlane_status (*probe)(void *user_data,
                          uint32_t index,
                          pinlane_bool *can_register,
                          const char **reason);
  /**
   * Pins an arena, once. After a failure the arena is used unpinned.
   */
  pinlane_status (*register_region)(void *user_data, uint32_t index, void *start, size_t len);
  /**
   * Unpins an arena, after a fence has passed and before the arena is unmapped.
   */
  pinlane_status (*unregister_region)(void *user_data, uint32_t index, void *start, size_t len);
  /**
   * Marks all work queued so far that could read pinned memory. `*fence` may be any value.
   */
  pinlane_status (*fence)(void *user_data, uint32_t index, void **fence);
  /**
   * Says, without waiting, whether the work before the mark is done.
   */
  pinlane_status (*fence_has_passed)(void *fence, pinlane_bool *has_passed);
  /**
   * Waits until the work before the mark is done.
   */
  pinlane_status (*fence_wait)(void *fence);
  /**
   * Called once for each fence, which may not have passed.
   */
  void (*fence_free)(void *fence);
  /**
   * The last call: the back end, its receivers and their tensors are all gone.
   */
  void (*release)(void *user_data);
} pinlane_backend_callbacks;

/**
 * The type of a tensor's elements, in the machine's byte order. A later release may add types.
 */
typedef int32_t pinlane_dtype;

/**
 * Where a batch came from, and how.
 */
typedef struct pinlane_batch_info {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Its lane, counted from 1 in the order of joining; 0 if it was made without a channel.
   */
  uint64_t lane;
  /**
   * The bytes in all its tensors.
   */
  size_t byte_len;
  /**
   * How it reached the consumer.
   */
  pinlane_route route;
  /**
   * Whether its sender made it on a device and had to download it.
   */
  pinlane_bool was_downloaded;
} pinlane_batch_info;

/**
 * The kind of a value. A later release may add kinds.
 */
typedef int32_t pinlane_kind;

/**
 * How the offsets of a ragged tensor cut its values. A later release may add kinds.
 */
typedef int32_t pinlane_ragged_kind;

/**
 * What a channel's host arenas are made of.
 */
typedef int32_t pinlane_backing;

/**
 * How to bind a receiver.
 */
typedef struct pinlane_receiver_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * How many batches each sender may have sent that have not been received; 4 by default.
   */
  size_t in_flight;
  /**
   * Ends the stream once this many lanes have ended and none is open. By default it never ends.
   */
  size_t expected_lanes;
  /**
   * The most bytes in host arenas. At the limit senders wait.
   */
  size_t memory_limit;
  /**
   * The most bytes in device arenas.
   */
  size_t device_memory_limit;
  /**
   * How long an unused arena is kept; 60 seconds by default.
   */
  uint64_t idle_timeout_ns;
  /**
   * How long a sender waits at a limit that the consumer's own holdings have used up, before it
   * gets PINLANE_OUT_OF_MEMORY; 10 seconds by default.
   */
  uint64_t stall_timeout_ns;
  /**
   * Delivers every tensor on this device, such as "cuda:0". By default each arrives where its
   * sender made it.
   */
  const char *device;
  /**
   * The device to pin for; by default `device`, or "cuda:0".
   */
  const char *pin_device;
  /**
   * A back end besides CUDA, which a `pin_device` of its name selects. The receiver shares it.
   */
  const struct pinlane_backend *backend;
  /**
   * Registers host arenas as pinned memory. With no accelerator, batches are merely shared.
   */
  pinlane_bool pin_memory;
  /**
   * Forces a route. One that cannot work is an error.
   */
  pinlane_route route;
  /**
   * What host arenas are made of.
   */
  pinlane_backing backing;
  /**
   * Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
   */
  pinlane_bool interrupt_on_signal;
} pinlane_receiver_options;

/**
 * What a receiver has delivered so far, and what it holds now.
 */
typedef struct pinlane_stats {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Batches delivered.
   */
  uint64_t batches;
  /**
   * Those batches, by their pinlane_route.
   */
  uint64_t batches_by[8];
  /**
   * The bytes in their tensors.
   */
  uint64_t bytes;
  /**
   * Those batches that their sender had to download from a device.
   */
  uint64_t downloaded;
  /**
   * Receives that found nothing ready and waited.
   */
  uint64_t waits;
  /**
   * The time that they waited.
   */
  uint64_t wait_ns;
  /**
   * Host and device arenas.
   */
  size_t arenas;
  /**
   * The bytes in host arenas.
   */
  size_t arena_bytes;
  /**
   * The most that `arena_bytes` has been.
   */
  size_t peak_arena_bytes;
  /**
   * The part of `arena_bytes` that has been received and not yet released.
   */
  size_t held_bytes;
  /**
   * The part of `arena_bytes` that is pinned.
   */
  size_t pinned_bytes;
  /**
   * The bytes in device arenas.
   */
  size_t device_bytes;
} pinlane_stats;

/**
 * What happened on a channel. A later release may add kinds.
 */
typedef int32_t pinlane_event_kind;

/**
 * Something that happened on a channel. A lane's end comes once, after its last batch.
 */
typedef struct pinlane_event {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * What happened.
   */
  pinlane_event_kind kind;
  /**
   * Why the lane was lost, which pinlane_last_error() puts in words; otherwise PINLANE_OK.
   */
  pinlane_status cause;
  /**
   * On which lane.
   */
  uint64_t lane;
  /**
   * The batch, or NULL.
   */
  struct pinlane_batch *batch;
} pinlane_event;

/**
 * The state of a lane.
 */
typedef struct pinlane_lane_info {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * What the sender gave as its label: `label_len` bytes, with no NUL after them.
   */
  const char *label;
  /**
   * The bytes in `label`.
   */
  size_t label_len;
  /**
   * The batches that have been sent and not yet received.
   */
  size_t waiting;
  /**
   * The sender's process id; 0 if it lies outside this pid namespace.
   */
  uint32_t pid;
  /**
   * False once the sender has closed or died, even if batches are still waiting.
   */
  pinlane_bool is_connected;
} pinlane_lane_info;

/**
 * How to connect a sender.
 */
typedef struct pinlane_sender_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * A name for the lane, of at most 1024 bytes, which the receiver sees and quotes in errors.
   */
  const char *label;
  /**
   * Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
   */
  pinlane_bool interrupt_on_signal;
  /**
   * Must be zero.
   */
  int32_t reserved;
  /**
   * Makes a batch, a reservation or a send wait for the next receiver of the name, once this one
   * is gone. The descriptor then changes, so ask for it after each call.
   */
  pinlane_bool reconnect;
  /**
   * Must be zero.
   */
  int32_t reserved2;
} pinlane_sender_options;

/**
 * How to bind a publisher or a replier.
 */
typedef struct pinlane_publisher_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * How many batches a subscriber may have been sent and not have received; 4 by default.
   */
  size_t in_flight;
  /**
   * The most bytes in arenas. At the limit a reservation waits.
   */
  size_t memory_limit;
  /**
   * Does not keep the newest batch for a `latest` subscriber that joins later. This is the
   * opposite of `keep_latest` in Rust and Python, so that zero is the default.
   */
  pinlane_bool forget_latest;
  /**
   * Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
   */
  pinlane_bool interrupt_on_signal;
  /**
   * What arenas are made of.
   */
  pinlane_backing backing;
  /**
   * Must be zero.
   */
  int32_t reserved;
} pinlane_publisher_options;

/**
 * How to connect a subscriber.
 */
typedef struct pinlane_subscriber_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Pins, uploads and heeds signals as a receiver with these options does. It may be NULL.
   */
  const struct pinlane_receiver_options *delivery;
  /**
   * Makes each receive give the newest batch that this subscriber has not had, even one that was
   * sent before it joined. It skips the others, and never holds the publisher up.
   */
  pinlane_bool latest;
  /**
   * Makes a receive wait for the next publisher of the name, once this one is gone. The
   * descriptor then changes, so ask for it after each receive.
   */
  pinlane_bool reconnect;
} pinlane_subscriber_options;

/**
 * How to open a store.
 */
typedef struct pinlane_store_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Says what the store holds, such as a dataset's path and version. Opening a name that is in
   * use with another identity gives PINLANE_ALREADY_EXISTS.
   */
  const char *identity;
  /**
   * The most bytes to keep. By default all of the user's stores together take at most half of
   * the memory that would be free without them.
   */
  size_t memory_limit;
} pinlane_store_options;

/**
 * Writes the value for `index` into `value`, as a dataset writes a batch.
 */
typedef pinlane_status (*pinlane_store_fill_fn)(void *user_data,
                                                size_t index,
                                                struct pinlane_batch_mut *value);

/**
 * What all users of a store have done with it.
 */
typedef struct pinlane_store_stats {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Reads that found their value.
   */
  uint64_t hits;
  /**
   * Reads that found none.
   */
  uint64_t misses;
  /**
   * The values that are kept.
   */
  uint64_t entries;
  /**
   * The bytes that they and their index take.
   */
  size_t bytes;
} pinlane_store_stats;

/**
 * Where a batch stands in the run. It lasts for one callback.
 */
typedef struct pinlane_context {
  /**
   * The size of this struct in the library.
   */
  size_t size;
  /**
   * Seed all of the batch's randomness from this. It follows from the loader's seed, the epoch,
   * the rank and the batch number. In `start` it is the same on every worker and rank.
   */
  uint64_t seed;
  /**
   * The epoch's number.
   */
  uint64_t epoch;
  /**
   * The batch's number in this rank's epoch; for a stream, in this worker's.
   */
  uint64_t batch_number;
  /**
   * How many samples a full batch has.
   */
  size_t batch_size;
  /**
   * The loader's rank, from 0.
   */
  size_t rank;
  /**
   * How many ranks share the data.
   */
  size_t world_size;
  /**
   * Which of the loader's workers this is, from 0.
   */
  size_t worker;
  /**
   * How many workers the loader has; 1 if it has none.
   */
  size_t workers;
  /**
   * This worker's number among those of all ranks. A stream that takes the items `i` with
   * `i % parts == part` is read exactly once.
   */
  size_t part;
  /**
   * How many workers all ranks have.
   */
  size_t parts;
} pinlane_context;

/**
 * Sets `*data` and `*len` to what `instance` has to remember. The bytes stay its own, and are copied
 * before its next callback. A dataset's failure here takes the place of the batch before it.
 */
typedef pinlane_status (*pinlane_state_fn)(void *instance, const void **data, size_t *len);

/**
 * Takes `instance` back to bytes that its state callback gave. They may come from a file, so check
 * `len`. They are not aligned, and last for this call only.
 */
typedef pinlane_status (*pinlane_restore_fn)(void *instance, const void *data, size_t len);

/**
 * What a dataset is made of. For samples that are read by index, set `len` and `fill`. For a
 * stream, set `start` and `fill_stream`. The rest may be NULL.
 *
 * Each worker has an instance, whose callbacks never overlap. Without `open`, every instance is
 * `user_data`, so that callbacks on it do overlap if the workers are threads.
 *
 * A failure reaches the consumer as PINLANE_WORKER in its batch's place, with the message of this
 * thread's last error, and the epoch goes on.
 */
typedef struct pinlane_dataset_callbacks {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Given to `open` and `release`.
   */
  void *user_data;
  /**
   * Makes an instance, in its worker. Calls may overlap.
   */
  pinlane_status (*open)(void *user_data, void **instance);
  /**
   * How many samples there are. It cannot fail, so count them in `open`.
   */
  size_t (*len)(void *instance);
  /**
   * Writes the samples at `count` indices into `batch`.
   */
  pinlane_status (*fill)(void *instance,
                         const size_t *indices,
                         size_t count,
                         struct pinlane_batch_mut *batch,
                         const struct pinlane_context *context);
  /**
   * Goes to the start of this instance's part of an epoch. The loader never shards a stream.
   * Carry nothing over from the last epoch: a replacement has only `context`. A failure here
   * ends this instance's epoch.
   */
  pinlane_status (*start)(void *instance, const struct pinlane_context *context);
  /**
   * Writes the next samples, at most a full batch, into `batch`, and their number into `*count`.
   * 0 ends this instance's epoch.
   */
  pinlane_status (*fill_stream)(void *instance,
                                struct pinlane_batch_mut *batch,
                                const struct pinlane_context *context,
                                size_t *count);
  /**
   * Asked at the start and after each batch. Without it a stream cannot be resumed mid-epoch, and
   * its workers cannot be replaced. With it a saved state needs the same number of workers.
   */
  pinlane_state_fn state;
  /**
   * Set together with `state`. For a stream it is called after `start`.
   */
  pinlane_restore_fn restore;
  /**
   * Ends an instance that `open` made.
   */
  void (*close)(void *instance);
  /**
   * The last call, on any thread: the dataset has been freed, and all its instances are gone.
   */
  void (*release)(void *user_data);
} pinlane_dataset_callbacks;

/**
 * What a sampler is made of. It is called inside calls on its loader. Only `indices` must be set.
 */
typedef struct pinlane_sampler_callbacks {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Given to every callback.
   */
  void *user_data;
  /**
   * Sets `*indices` and `*count` to the epoch's indices for all ranks together, out of `len`
   * samples. They stay its own, and are copied before its next callback. A resumed loader asks
   * again, so they must follow from the arguments and the state. `seed` is the same on all ranks.
   */
  pinlane_status (*indices)(void *user_data,
                            size_t len,
                            uint64_t epoch,
                            uint64_t seed,
                            const size_t **indices,
                            size_t *count);
  /**
   * What the sampler carries from one epoch to the next.
   */
  pinlane_state_fn state;
  /**
   * Set together with `state`.
   */
  pinlane_restore_fn restore;
  /**
   * The last call: the sampler and its loaders have been freed.
   */
  void (*release)(void *user_data);
} pinlane_sampler_callbacks;

/**
 * What a loader does when a worker dies.
 */
typedef int32_t pinlane_on_worker_death;

/**
 * How to start a loader. Of `shuffle`, `weights` and `sampler`, set at most one.
 */
typedef struct pinlane_loader_options {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * How many samples make a batch; 1 by default.
   */
  size_t batch_size;
  /**
   * How many batches are made ahead for each worker; 2 by default.
   */
  size_t prefetch;
  /**
   * The source of all randomness. Give every rank the same.
   */
  uint64_t seed;
  /**
   * This process's number among those that share the data; see pinlane_shard_from_env.
   */
  size_t rank;
  /**
   * How many processes share the data; 1 by default.
   */
  size_t world_size;
  /**
   * Draws samples with replacement, each as likely as its weight says. They are copied.
   */
  const double *weights;
  /**
   * The number of `weights`, which must be the dataset's length.
   */
  size_t weight_count;
  /**
   * How many samples an epoch draws by `weights`; `weight_count` by default.
   */
  size_t draws;
  /**
   * Chooses each epoch's samples. The loader shares it.
   */
  const struct pinlane_sampler *sampler;
  /**
   * The device, pinning, memory limits and so on. The loader itself decides `in_flight` and
   * `expected_lanes`.
   */
  const struct pinlane_receiver_options *receiver_options;
  /**
   * How long to wait for the workers to open their datasets. By default there is no limit.
   */
  uint64_t start_timeout_ns;
  /**
   * Gives each epoch its own random order.
   */
  pinlane_bool shuffle;
  /**
   * Drops batches that are not full.
   */
  pinlane_bool drop_last;
  /**
   * Repeats the epoch's first samples so that all ranks get equally many. Not for a stream.
   */
  pinlane_bool pad_shards;
  /**
   * Delivers batches as they are ready, and not in the sampler's order.
   */
  pinlane_bool out_of_order;
  /**
   * What to do when a worker dies.
   */
  pinlane_on_worker_death on_worker_death;
  /**
   * How many workers one batch may kill before respawning gives up; 3 by default.
   */
  uint32_t max_tries;
  /**
   * Lets the workers start on the next epoch as this one runs out. The batches stay the
   * same; see pinlane_loader_discard_prefetched. Not for a stream or a dataset with a state.
   * `sampler` is then asked ahead of time, also for the epoch after your last, and restored.
   */
  pinlane_bool prefetch_epochs;
  /**
   * Must be zero.
   */
  int32_t reserved;
} pinlane_loader_options;

/**
 * The slower side of a loader. It is 64 bits wide, like the counters beside it.
 */
typedef int64_t pinlane_bottleneck;

/**
 * A loader's counters since it started.
 */
typedef struct pinlane_loader_stats {
  /**
   * The size of this struct.
   */
  size_t size;
  /**
   * Batches delivered.
   */
  uint64_t batches;
  /**
   * Those batches, by their pinlane_route.
   */
  uint64_t batches_by[8];
  /**
   * The bytes in their tensors.
   */
  uint64_t bytes;
  /**
   * How often the next batch was not ready when it was asked for.
   */
  uint64_t waits;
  /**
   * The time spent waiting for those batches.
   */
  uint64_t wait_ns;
  /**
   * The time that the consumer spent between taking a batch and asking for the next.
   */
  uint64_t busy_ns;
  /**
   * Workers that were replaced.
   */
  uint64_t respawns;
  /**
   * Who sets the pace.
   */
  pinlane_bottleneck bottleneck;
  /**
   * Epochs whose first batches were made early, under `prefetch_epochs`, and kept.
   */
  uint64_t right_guesses;
  /**
   * Epochs whose early batches were dropped.
   */
  uint64_t wrong_guesses;
} pinlane_loader_stats;

/**
 * Success.
 */
#define PINLANE_OK 0

/**
 * An argument or option is wrong.
 */
#define PINLANE_INVALID_INPUT 1

/**
 * A file or a saved state is malformed.
 */
#define PINLANE_INVALID_DATA 2

/**
 * The time ran out. Nothing is lost, and the call can be repeated.
 */
#define PINLANE_TIMEOUT 3

/**
 * The wait was interrupted. Nothing is lost, and the call can be repeated.
 */
#define PINLANE_INTERRUPTED 4

/**
 * The other side closed in good order, or the stream is over.
 */
#define PINLANE_CLOSED 5

/**
 * The other side went away without closing.
 */
#define PINLANE_PEER_DIED 6

/**
 * The other side sent something that the protocol does not allow.
 */
#define PINLANE_PROTOCOL 7

/**
 * The machine, the cgroup or a memory limit cannot supply the bytes.
 */
#define PINLANE_OUT_OF_MEMORY 8

/**
 * No such name, field, lane or file.
 */
#define PINLANE_NOT_FOUND 9

/**
 * The name is in use.
 */
#define PINLANE_ALREADY_EXISTS 10

/**
 * The name or peer belongs to another user.
 */
#define PINLANE_PERMISSION_DENIED 11

/**
 * The process has run out of descriptors or threads.
 */
#define PINLANE_RESOURCE_LIMIT 12

/**
 * This platform, device or release cannot do what was asked.
 */
#define PINLANE_UNSUPPORTED 13

/**
 * A device's driver reported a failure.
 */
#define PINLANE_DEVICE 14

/**
 * The handle was made by another process and inherited through a fork.
 */
#define PINLANE_FORKED 15

/**
 * A worker's own code failed.
 */
#define PINLANE_WORKER 16

/**
 * Any other failure of the operating system.
 */
#define PINLANE_IO 17

/**
 * A bug in pinlane. Free the handle that the call was given.
 */
#define PINLANE_PANIC -1

/**
 * As an option: whatever PINLANE_ROUTE in the environment says, or else the best that works.
 */
#define PINLANE_ROUTE_AUTO 0

/**
 * In a host arena that is not pinned.
 */
#define PINLANE_ROUTE_SHARED 1

/**
 * In a host arena that a device can read directly.
 */
#define PINLANE_ROUTE_PINNED 2

/**
 * From a host arena that is not pinned, through buffers that the driver pinned.
 */
#define PINLANE_ROUTE_STAGED 3

/**
 * In a device arena that the worker wrote into.
 */
#define PINLANE_ROUTE_IPC 4

/**
 * In a pinned host arena that kernels read in place, with no upload. Taken only when forced.
 */
#define PINLANE_ROUTE_MAPPED 5

/**
 * One byte: zero is false.
 */
#define PINLANE_DTYPE_BOOL 0

/**
 * An unsigned 8-bit integer.
 */
#define PINLANE_DTYPE_U8 1

/**
 * An unsigned 16-bit integer.
 */
#define PINLANE_DTYPE_U16 2

/**
 * An unsigned 32-bit integer.
 */
#define PINLANE_DTYPE_U32 3

/**
 * An unsigned 64-bit integer.
 */
#define PINLANE_DTYPE_U64 4

/**
 * A signed 8-bit integer.
 */
#define PINLANE_DTYPE_I8 5

/**
 * A signed 16-bit integer.
 */
#define PINLANE_DTYPE_I16 6

/**
 * A signed 32-bit integer.
 */
#define PINLANE_DTYPE_I32 7

/**
 * A signed 64-bit integer.
 */
#define PINLANE_DTYPE_I64 8

/**
 * IEEE half precision.
 */
#define PINLANE_DTYPE_F16 9

/**
 * The upper half of an f32.
 */
#define PINLANE_DTYPE_BF16 10

/**
 * IEEE single precision.
 */
#define PINLANE_DTYPE_F32 11

/**
 * IEEE double precision.
 */
#define PINLANE_DTYPE_F64 12

/**
 * An 8-bit float: 3 bits of exponent, 4 of mantissa.
 */
#define PINLANE_DTYPE_F8E3M4 13

/**
 * An 8-bit float: 4 bits of exponent, 3 of mantissa.
 */
#define PINLANE_DTYPE_F8E4M3 14

/**
 * Like PINLANE_DTYPE_F8E4M3FNUZ, with an exponent bias of 11.
 */
#define PINLANE_DTYPE_F8E4M3B11FNUZ 15

/**
 * Like PINLANE_DTYPE_F8E4M3, without infinities.
 */
#define PINLANE_DTYPE_F8E4M3FN 16

/**
 * Like PINLANE_DTYPE_F8E4M3, without infinities or a negative zero.
 */
#define PINLANE_DTYPE_F8E4M3FNUZ 17

/**
 * An 8-bit float: 5 bits of exponent, 2 of mantissa.
 */
#define PINLANE_DTYPE_F8E5M2 18

/**
 * Like PINLANE_DTYPE_F8E5M2, without infinities or a negative zero.
 */
#define PINLANE_DTYPE_F8E5M2FNUZ 19

/**
 * An unsigned power of two: 8 bits of exponent.
 */
#define PINLANE_DTYPE_F8E8M0FNU 20

/**
 * Two f16: the real part, then the imaginary.
 */
#define PINLANE_DTYPE_COMPLEX32 21

/**
 * Two f32: the real part, then the imaginary.
 */
#define PINLANE_DTYPE_COMPLEX64 22

/**
 * Two f64: the real part, then the imaginary.
 */
#define PINLANE_DTYPE_COMPLEX128 23

/**
 * Nothing.
 */
#define PINLANE_KIND_NONE 0

/**
 * A boolean.
 */
#define PINLANE_KIND_BOOL 1

/**
 * A 64-bit integer.
 */
#define PINLANE_KIND_INT 2

/**
 * A double.
 */
#define PINLANE_KIND_FLOAT 3

/**
 * Text.
 */
#define PINLANE_KIND_STR 4

/**
 * Bytes that travel in the manifest. Large data belongs in a tensor.
 */
#define PINLANE_KIND_BYTES 5

/**
 * A sequence.
 */
#define PINLANE_KIND_LIST 6

/**
 * A sequence that Python sees as a tuple.
 */
#define PINLANE_KIND_TUPLE 7

/**
 * Named values, in the order of their insertion.
 */
#define PINLANE_KIND_MAP 8

/**
 * A value with a tag that tells the consumer what to make of it.
 */
#define PINLANE_KIND_TAGGED 9

/**
 * A dense tensor.
 */
#define PINLANE_KIND_TENSOR 10

/**
 * A table whose cells differ in length.
 */
#define PINLANE_KIND_RAGGED 11

/**
 * Each cell has its own length. The values join the cells along their first axis, row by row, and
 * there are rows * cols + 1 offsets.
 */
#define PINLANE_RAGGED_NESTED 0

/**
 * Each column has its own width. The values are [rows, width], and there are cols + 1 offsets.
 */
#define PINLANE_RAGGED_EMBEDDING 1

/**
 * Named shared memory, or a memfd where /dev/shm is short of room or is not shared.
 */
#define PINLANE_BACKING_AUTO 0

/**
 * Named shared memory only.
 */
#define PINLANE_BACKING_SHM 1

/**
 * Memory with no name, which the size of /dev/shm does not limit.
 */
#define PINLANE_BACKING_MEMFD 2

/**
 * A batch arrived.
 */
#define PINLANE_EVENT_BATCH 0

/**
 * A sender connected.
 */
#define PINLANE_EVENT_JOINED 1

/**
 * A sender closed in good order.
 */
#define PINLANE_EVENT_ENDED 2

/**
 * A sender died, or broke the protocol.
 */
#define PINLANE_EVENT_LOST 3

/**
 * Reports PINLANE_PEER_DIED. The next call starts a replacement, and redoes its batches.
 */
#define PINLANE_ON_WORKER_DEATH_RAISE 0

/**
 * Replaces the worker and redoes its batches. The epoch arrives complete, once each and in order.
 */
#define PINLANE_ON_WORKER_DEATH_RESPAWN 1

/**
 * No batch has been delivered yet.
 */
#define PINLANE_BOTTLENECK_UNKNOWN 0

/**
 * Waiting for batches took more than a tenth of the consumer's time: more workers would help.
 */
#define PINLANE_BOTTLENECK_WORKERS 1

/**
 * Batches wait for the consumer.
 */
#define PINLANE_BOTTLENECK_CONSUMER 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's release, such as "1.2.3".
 *
 * Ownership: the text is static. Threads: any.
 */
const char *pinlane_version(void);

/**
 * The PINLANE_ABI_VERSION of the library. It serves any header up to that number.
 *
 * Ownership: none. Threads: any.
 */
uint32_t pinlane_abi_version(void);

/**
 * Why this thread's last failed call failed. It is empty before the first, and never NULL.
 *
 * Ownership: borrowed, until the thread's next failure. Threads: any; each has its own.
 */
const char *pinlane_last_error(void);

/**
 * Sets this thread's message and returns `status`, for a callback to return in turn. A callback
 * that passes on the status of a failed pinlane call need not do this.
 *
 * Ownership: `message` is copied; it may be NULL, and need not be UTF-8. Threads: any.
 */
pinlane_status pinlane_set_error(pinlane_status status, const char *message);

/**
 * Frees owned text.
 *
 * Ownership: takes `text`, which may be NULL, and whose length must be unchanged. Threads: any.
 */
void pinlane_string_free(char *text);

/**
 * A route's name, such as "pinned".
 *
 * Ownership: `*name` is static. Threads: any.
 */
pinlane_status pinlane_route_name(pinlane_route route, const char **name);

/**
 * Looks at the machine, and creates no context. Without `with_driver` it reads only files and NVML,
 * and some facts stay unknown. With it CUDA is initialised, and a later fork cannot use CUDA.
 *
 * Ownership: `*probe` is owned. Threads: any.
 */
pinlane_status pinlane_probe_new(pinlane_bool with_driver, struct pinlane_probe **probe);

/**
 * Fills `info`.
 *
 * Ownership: its text is borrowed from `probe`. Threads: shared.
 */
pinlane_status pinlane_probe_get_info(const struct pinlane_probe *probe,
                                      struct pinlane_probe_info *info);

/**
 * Fills `info` for the device at `index`, which must be below the device count.
 *
 * Ownership: its text is borrowed from `probe`. Threads: shared.
 */
pinlane_status pinlane_probe_get_device(const struct pinlane_probe *probe,
                                        size_t index,
                                        struct pinlane_device_info *info);

/**
 * Frees a probe.
 *
 * Ownership: takes `probe`, which may be NULL. Threads: exclusive.
 */
void pinlane_probe_free(struct pinlane_probe *probe);

/**
 * While `on`, the receiver and its tensors may be freed during a graph capture, on any thread.
 * Blocks that would need a wait for the whole device then stay allocated, until another receiver's
 * fence covers them or pinlane_release_deferred is called. A fence stream implies this.
 *
 * Ownership: nothing changes hands. Threads: exclusive.
 */
pinlane_status pinlane_receiver_set_deferred_cleanup(struct pinlane_receiver *receiver,
                                                     pinlane_bool on);

/**
 * Waits for the device, and frees the blocks that freed receivers have deferred. Do not call it
 * during a graph capture.
 *
 * Ownership: nothing changes hands. Threads: any.
 */
pinlane_status pinlane_release_deferred(void);

/**
 * Makes a back end, which a receiver uses if its `pin_device` has that name.
 *
 * Ownership: `*backend` is owned. On success it takes `user_data`. Threads: any.
 */
pinlane_status pinlane_backend_new(const struct pinlane_backend_callbacks *callbacks,
                                   struct pinlane_backend **backend);

/**
 * Frees a back end's handle. Receivers that use the back end keep it.
 *
 * Ownership: takes `backend`, which may be NULL. Threads: exclusive.
 */
void pinlane_backend_free(struct pinlane_backend *backend);

/**
 * A dtype's name as PyTorch and NumPy spell it, and the bytes in one element. Either output may be
 * NULL.
 *
 * Ownership: `*name` is static. Threads: any.
 */
pinlane_status pinlane_dtype_describe(pinlane_dtype dtype, const char **name, size_t *size);

/**
 * The root of the batch's tree.
 *
 * Ownership: `*value` is borrowed from `batch`. Threads: shared.
 */
pinlane_status pinlane_batch_value(const struct pinlane_batch *batch,
                                   const struct pinlane_value **value);

/**
 * The field `name`, which must be a tensor.
 *
 * Ownership: `*tensor` is borrowed from `batch`. Threads: shared.
 */
pinlane_status pinlane_batch_tensor(const struct pinlane_batch *batch,
                                    const char *name,
                                    const struct pinlane_tensor **tensor);

/**
 * The field `name`, which must be a ragged tensor.
 *
 * Ownership: `*ragged` is borrowed from `batch`. Threads: shared.
 */
pinlane_status pinlane_batch_ragged(const struct pinlane_batch *batch,
                                    const char *name,
                                    const struct pinlane_ragged **ragged);

/**
 * Fills `info`.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_batch_get_info(const struct pinlane_batch *batch,
                                      struct pinlane_batch_info *info);

/**
 * Frees a batch. Its tensors that were cloned or exported stay valid. It never waits for a peer.
 *
 * Ownership: takes `batch`, which may be NULL. Threads: exclusive.
 */
void pinlane_batch_free(struct pinlane_batch *batch);

/**
 * The value's kind.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_value_kind(const struct pinlane_value *value, pinlane_kind *kind);

/**
 * The boolean, as 0 or 1.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_value_as_bool(const struct pinlane_value *value, pinlane_bool *flag);

/**
 * The integer.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_value_as_int(const struct pinlane_value *value, int64_t *number);

/**
 * The floating-point number.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_value_as_float(const struct pinlane_value *value, double *number);

/**
 * The text: `*len` bytes, with no NUL after them.
 *
 * Ownership: `*text` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_as_str(const struct pinlane_value *value,
                                    const char **text,
                                    size_t *len);

/**
 * The bytes.
 *
 * Ownership: `*data` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_as_bytes(const struct pinlane_value *value,
                                      const void **data,
                                      size_t *len);

/**
 * The tag, as `*tag_len` bytes with no NUL after them, and the value under it.
 *
 * Ownership: `*tag` and `*inner` are borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_as_tagged(const struct pinlane_value *value,
                                       const char **tag,
                                       size_t *tag_len,
                                       const struct pinlane_value **inner);

/**
 * The tensor.
 *
 * Ownership: `*tensor` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_as_tensor(const struct pinlane_value *value,
                                       const struct pinlane_tensor **tensor);

/**
 * The ragged tensor.
 *
 * Ownership: `*ragged` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_as_ragged(const struct pinlane_value *value,
                                       const struct pinlane_ragged **ragged);

/**
 * The number of items in a list, a tuple or a map.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_value_len(const struct pinlane_value *value, size_t *len);

/**
 * The item at `index` of a list, a tuple or a map. A map's key is `*key_len` bytes with no NUL
 * after them; elsewhere `*key` is NULL. `key` and `key_len` may be NULL.
 *
 * Ownership: `*item` and `*key` are borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_at(const struct pinlane_value *value,
                                size_t index,
                                const struct pinlane_value **item,
                                const char **key,
                                size_t *key_len);

/**
 * The item of a map under `key`, or PINLANE_NOT_FOUND.
 *
 * Ownership: `*item` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_value_get(const struct pinlane_value *value,
                                 const char *key,
                                 const struct pinlane_value **item);

/**
 * The elements and their count, with no copy. The tensor must be on the host, of type `dtype` and
 * in C order.
 *
 * Ownership: `*data` is borrowed from `tensor`. Threads: shared.
 */
pinlane_status pinlane_tensor_as_slice(const struct pinlane_tensor *tensor,
                                       pinlane_dtype dtype,
                                       const void **data,
                                       size_t *len);

/**
 * The address of the first element, on the host or on a device, and the number of bytes. The
 * address is NULL if there are none. Writing through it is allowed unless the tensor is read-only.
 * `byte_len` may be NULL.
 *
 * Ownership: `*data` is borrowed from `tensor`. Threads: shared.
 */
pinlane_status pinlane_tensor_as_ptr(const struct pinlane_tensor *tensor,
                                     void **data,
                                     size_t *byte_len);

/**
 * The dtype, the number of axes, and each axis's size and stride. Strides count elements, and
 * leave no gaps. Any output may be NULL.
 *
 * Ownership: `*shape` and `*strides` are borrowed from `tensor`. Threads: shared.
 */
pinlane_status pinlane_tensor_layout(const struct pinlane_tensor *tensor,
                                     pinlane_dtype *dtype,
                                     size_t *rank,
                                     const size_t **shape,
                                     const size_t **strides);

/**
 * Where the data lies: the device's name, such as "cpu" or "cuda:0".
 *
 * Ownership: `*device` is owned; see pinlane_string_free. Threads: shared.
 */
pinlane_status pinlane_tensor_device(const struct pinlane_tensor *tensor, char **device);

/**
 * Whether the data lies in pinned host memory. This asks no driver.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_tensor_is_pinned(const struct pinlane_tensor *tensor,
                                        pinlane_bool *is_pinned);

/**
 * Whether other processes may be reading the same memory, as with a published batch or a stored
 * value. Nothing may write to such a tensor.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_tensor_is_read_only(const struct pinlane_tensor *tensor,
                                           pinlane_bool *is_read_only);

/**
 * Copies the elements to the host, in C order. `byte_len` must be the tensor's. A device tensor is
 * downloaded.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_tensor_copy_to(const struct pinlane_tensor *tensor,
                                      void *into,
                                      size_t byte_len);

/**
 * Exports the tensor as DLPack, with no copy. Pinned memory is kDLCPU. A device tensor is ready on
 * its receiver's stream; for another, see pinlane_tensor_prepare_for.
 *
 * Ownership: `*managed` is owned. Call its deleter once, on any thread, before or after everything
 * else is freed. Threads: shared.
 */
pinlane_status pinlane_tensor_to_dlpack(const struct pinlane_tensor *tensor,
                                        struct DLManagedTensorVersioned **managed);

/**
 * Makes `stream`, a CUstream or cudaStream_t, wait until the tensor has been uploaded. The
 * receiver's own stream already does.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_tensor_prepare_for(const struct pinlane_tensor *tensor, void *stream);

/**
 * Promises that only the streams named by this call use the tensor, so that its release is fenced
 * on them and not on the whole device.
 *
 * Ownership: `stream` must outlive the receive after that release. Threads: shared.
 */
pinlane_status pinlane_tensor_used_on(const struct pinlane_tensor *tensor, void *stream);

/**
 * Another view of the same data, which may outlive the batch and keeps no other large tensor.
 *
 * Ownership: `*clone` is owned. Threads: shared.
 */
pinlane_status pinlane_tensor_clone(const struct pinlane_tensor *tensor,
                                    struct pinlane_tensor **clone);

/**
 * Frees a tensor that came from pinlane_tensor_clone.
 *
 * Ownership: takes `tensor`, which may be NULL. Threads: exclusive.
 */
void pinlane_tensor_free(struct pinlane_tensor *tensor);

/**
 * The kind, and the number of rows and columns. Any output may be NULL.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_ragged_shape(const struct pinlane_ragged *ragged,
                                    pinlane_ragged_kind *kind,
                                    size_t *rows,
                                    size_t *cols);

/**
 * The two tensors. Either output may be NULL.
 *
 * Ownership: both are borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_ragged_parts(const struct pinlane_ragged *ragged,
                                    const struct pinlane_tensor **values,
                                    const struct pinlane_tensor **offsets);

/**
 * The elements of one cell and their count, with no copy. The values must be on the host, of type
 * `dtype` and in C order.
 *
 * Ownership: `*data` is borrowed from the batch. Threads: shared.
 */
pinlane_status pinlane_ragged_cell(const struct pinlane_ragged *ragged,
                                   size_t row,
                                   size_t col,
                                   pinlane_dtype dtype,
                                   const void **data,
                                   size_t *len);

/**
 * Sends a batch that is not a dataset's, after waiting for the streams of its device tensors. From
 * here on it arrives even if this process is killed. After a failure it can be sent again.
 *
 * Ownership: the addresses of its tensors are void from this call on, even if it fails.
 * Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_send(struct pinlane_batch_mut *batch);

/**
 * Frees all that has been added. A sender's batch is then over, and a dataset's is empty again.
 *
 * Ownership: the addresses of its tensors are void. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_discard(struct pinlane_batch_mut *batch);

/**
 * Adds a host tensor in C order, and gives its address to fill, from any number of threads. It
 * starts with arbitrary values, on a 64-byte boundary. The address is NULL if it has no elements.
 *
 * Ownership: `*data` is borrowed until the batch is sent or discarded, or its dataset's callback
 * returns. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_tensor(struct pinlane_batch_mut *batch,
                                        const char *name,
                                        pinlane_dtype dtype,
                                        size_t rank,
                                        const size_t *shape,
                                        void **data);

/**
 * As pinlane_batch_mut_tensor, on `device`, such as "cuda:0" or "cpu", for work on `stream` to
 * fill. `strides` count elements and leave no gaps, as for channels last; NULL is C order.
 *
 * Where CUDA IPC is proven, the tensor lies in the receiver's memory and is never copied. Elsewhere
 * the send downloads it, and the receiver uploads it again.
 *
 * Ownership: as pinlane_batch_mut_tensor; `stream`, a CUstream or cudaStream_t, must last until
 * the batch has been sent or discarded. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_tensor_on(struct pinlane_batch_mut *batch,
                                           const char *name,
                                           const char *device,
                                           void *stream,
                                           pinlane_dtype dtype,
                                           size_t rank,
                                           const size_t *shape,
                                           const size_t *strides,
                                           void **data);

/**
 * Adds a copy of a host array in C order. A large one is copied past the cache.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_copy(struct pinlane_batch_mut *batch,
                                      const char *name,
                                      pinlane_dtype dtype,
                                      size_t rank,
                                      const size_t *shape,
                                      const void *source);

/**
 * Adds a copy of a DLPack tensor, and returns when the copy is complete. A host tensor may have any
 * strides, and arrives in C order. A CUDA tensor must have no gaps, keeps its strides, and is
 * copied on its device, after the work on `stream`.
 *
 * Ownership: `source` stays the caller's, and its deleter is not called. `stream` must last until
 * the batch has been sent or discarded. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_copy_dlpack(struct pinlane_batch_mut *batch,
                                             const char *name,
                                             const struct DLManagedTensorVersioned *source,
                                             void *stream);

/**
 * Adds nothing, as a value.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_none(struct pinlane_batch_mut *batch, const char *name);

/**
 * Adds a boolean.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_bool(struct pinlane_batch_mut *batch,
                                      const char *name,
                                      pinlane_bool flag);

/**
 * Adds an integer.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_int(struct pinlane_batch_mut *batch,
                                     const char *name,
                                     int64_t number);

/**
 * Adds a floating-point number.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_float(struct pinlane_batch_mut *batch,
                                       const char *name,
                                       double number);

/**
 * Adds `len` bytes of text.
 *
 * Ownership: `text` is copied. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_str(struct pinlane_batch_mut *batch,
                                     const char *name,
                                     const char *text,
                                     size_t len);

/**
 * Adds `len` bytes, which travel in the manifest. Large data belongs in a tensor.
 *
 * Ownership: `data` is copied. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_bytes(struct pinlane_batch_mut *batch,
                                       const char *name,
                                       const void *data,
                                       size_t len);

/**
 * Begins a map. Containers may lie 128 deep.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_map(struct pinlane_batch_mut *batch, const char *name);

/**
 * Begins a list.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_list(struct pinlane_batch_mut *batch, const char *name);

/**
 * Begins a list that Python sees as a tuple.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_tuple(struct pinlane_batch_mut *batch, const char *name);

/**
 * Begins a tagged value, which takes exactly one item.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_tagged(struct pinlane_batch_mut *batch,
                                              const char *name,
                                              const char *tag);

/**
 * Begins a PINLANE_RAGGED_NESTED tensor. It takes two tensors: the values, then the int64 offsets.
 * Fill the offsets before it ends; the values may be filled later.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_nested(struct pinlane_batch_mut *batch,
                                              const char *name,
                                              size_t rows,
                                              size_t cols);

/**
 * Begins a PINLANE_RAGGED_EMBEDDING tensor, which is filled as a nested one is.
 *
 * Ownership: none. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_begin_embedding(struct pinlane_batch_mut *batch, const char *name);

/**
 * Ends the innermost container. If a ragged tensor's offsets are refused, they can be mended and
 * this call repeated.
 *
 * Ownership: the addresses of its tensors stay good. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_end(struct pinlane_batch_mut *batch);

/**
 * Adds a reserved tensor. One that another sender or publisher reserved is copied by the send.
 *
 * Ownership: takes `tensor`, even if the call fails. Its address is good until the batch is sent or
 * discarded. Threads: exclusive, on its sender.
 */
pinlane_status pinlane_batch_mut_insert(struct pinlane_batch_mut *batch,
                                        const char *name,
                                        struct pinlane_tensor_mut *tensor);

/**
 * Frees a reserved tensor that will not be sent, before or after its sender.
 *
 * Ownership: takes `tensor`, which may be NULL. Threads: exclusive.
 */
void pinlane_tensor_mut_free(struct pinlane_tensor_mut *tensor);

/**
 * Makes the current wait, or else the next, fail with PINLANE_INTERRUPTED.
 *
 * Ownership: none. Threads: shared, and safe in a signal handler.
 */
pinlane_status pinlane_interrupter_interrupt(const struct pinlane_interrupter *interrupter);

/**
 * Frees an interrupter.
 *
 * Ownership: takes `interrupter`, which may be NULL. Threads: exclusive.
 */
void pinlane_interrupter_free(struct pinlane_interrupter *interrupter);

/**
 * Binds the channel `name`. A plain name is private to this user and leaves no file. A name with a
 * slash is the path of a socket, which containers can share. `options` may be NULL.
 *
 * Ownership: `*receiver` is owned. Threads: any.
 */
pinlane_status pinlane_receiver_bind(const char *name,
                                     const struct pinlane_receiver_options *options,
                                     struct pinlane_receiver **receiver);

/**
 * The next batch of any lane. A sender's death is PINLANE_PEER_DIED, once, after its last batch,
 * and the receiver stays usable. Once the expected lanes have ended, the status is PINLANE_CLOSED.
 *
 * Ownership: `*batch` is owned. Threads: exclusive.
 */
pinlane_status pinlane_receiver_recv(struct pinlane_receiver *receiver,
                                     int64_t timeout_ns,
                                     struct pinlane_batch **batch);

/**
 * A descriptor for an event loop; on Windows, a HANDLE. It is readable while a receive with
 * PINLANE_NEVER has something to do, which may still end in PINLANE_TIMEOUT.
 *
 * Ownership: `*descriptor` is borrowed from `receiver`: only poll it. Threads: exclusive; polling
 * is free of that.
 */
pinlane_status pinlane_receiver_descriptor(struct pinlane_receiver *receiver, int64_t *descriptor);

/**
 * A handle that ends this receiver's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_receiver_interrupter(struct pinlane_receiver *receiver,
                                            struct pinlane_interrupter **interrupter);

/**
 * Names the CUstream or cudaStream_t on which the consumer uses device tensors. It is NULL, the
 * legacy default stream, at first. Each receive makes it wait for its batch's upload, without
 * blocking the host.
 *
 * Ownership: `stream` must last until it is replaced or the receiver is freed. Threads: exclusive.
 */
pinlane_status pinlane_receiver_set_stream(struct pinlane_receiver *receiver, void *stream);

/**
 * While `on`, promises that only `stream` uses the pinned and device tensors that have been freed,
 * so that a receive fences it and not the whole device. A consumer that receives during a graph
 * capture must do this.
 *
 * Ownership: `stream` must last until it is replaced or the receiver is freed. Threads: exclusive.
 */
pinlane_status pinlane_receiver_set_fence_stream(struct pinlane_receiver *receiver,
                                                 pinlane_bool on,
                                                 void *stream);

/**
 * Why batches take the route that they do, with the cause of any fallback so far.
 *
 * Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
 */
pinlane_status pinlane_receiver_route_reason(struct pinlane_receiver *receiver, char **reason);

/**
 * Fills `stats`.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_receiver_get_stats(struct pinlane_receiver *receiver,
                                          struct pinlane_stats *stats);

/**
 * Closes the channel. The batches that it handed out stay valid.
 *
 * Ownership: takes `receiver`, which may be NULL. Threads: exclusive.
 */
void pinlane_receiver_free(struct pinlane_receiver *receiver);

/**
 * The next batch of `lane`, which may be PINLANE_ANY_LANE, or the next coming or going of any
 * sender. The batches of other lanes stay in flight.
 *
 * Ownership: `event->batch` is owned. Threads: exclusive.
 */
pinlane_status pinlane_receiver_next_event(struct pinlane_receiver *receiver,
                                           uint64_t lane,
                                           int64_t timeout_ns,
                                           struct pinlane_event *event);

/**
 * Fills `info`, from the receive that met the lane until the one that reports its end.
 *
 * Ownership: the label is borrowed until the next call on `receiver`. Threads: exclusive.
 */
pinlane_status pinlane_receiver_get_lane(struct pinlane_receiver *receiver,
                                         uint64_t lane,
                                         struct pinlane_lane_info *info);

/**
 * Sends `len` bytes to a lane's sender. They may be of any length, and this never waits.
 *
 * Ownership: `message` is copied. Threads: exclusive.
 */
pinlane_status pinlane_receiver_send_message(struct pinlane_receiver *receiver,
                                             uint64_t lane,
                                             const void *message,
                                             size_t len);

/**
 * Closes a lane, if it is open, and drops its batches in flight. No event follows.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_receiver_disconnect(struct pinlane_receiver *receiver, uint64_t lane);

/**
 * Connects to the channel `name`, waiting for its receiver to bind it. `options` may be NULL.
 *
 * Ownership: `*sender` is owned. Threads: any.
 */
pinlane_status pinlane_sender_connect(const char *name,
                                      const struct pinlane_sender_options *options,
                                      int64_t timeout_ns,
                                      struct pinlane_sender **sender);

/**
 * Starts a batch, once there is room for one more in flight. A batch that was not sent is
 * discarded. Each later call on the batch may wait for memory, again for at most `timeout_ns`;
 * that is brief while the pool grows, and longer only at a memory limit.
 *
 * Ownership: `*batch` is borrowed from `sender`, which has just one. Threads: exclusive.
 */
pinlane_status pinlane_sender_batch(struct pinlane_sender *sender,
                                    int64_t timeout_ns,
                                    struct pinlane_batch_mut **batch);

/**
 * Reserves a host tensor in C order for a later batch, and gives its address to fill. It starts with
 * arbitrary values. Add it with pinlane_batch_mut_insert.
 *
 * Ownership: `*tensor` is owned, and `*data` is borrowed from it. Threads: exclusive.
 */
pinlane_status pinlane_sender_reserve(struct pinlane_sender *sender,
                                      pinlane_dtype dtype,
                                      size_t rank,
                                      const size_t *shape,
                                      int64_t timeout_ns,
                                      struct pinlane_tensor_mut **tensor,
                                      void **data);

/**
 * Sends a received batch's value on, or any value inside it. Each tensor is copied once.
 *
 * Ownership: `value` stays the caller's. Threads: exclusive.
 */
pinlane_status pinlane_sender_forward(struct pinlane_sender *sender,
                                      const struct pinlane_value *value,
                                      int64_t timeout_ns);

/**
 * The next message from pinlane_receiver_send_message.
 *
 * Ownership: `*message` is borrowed from `sender`, until its next message. Threads: exclusive.
 */
pinlane_status pinlane_sender_recv_message(struct pinlane_sender *sender,
                                           int64_t timeout_ns,
                                           const void **message,
                                           size_t *len);

/**
 * A descriptor for an event loop; on Windows, a HANDLE. It is readable while the last call that
 * ended in PINLANE_TIMEOUT is worth repeating, and, once you have asked for a message, while one
 * is waiting.
 *
 * Ownership: `*descriptor` is borrowed from `sender`: only poll it. Threads: exclusive; polling is
 * free of that.
 */
pinlane_status pinlane_sender_descriptor(struct pinlane_sender *sender, int64_t *descriptor);

/**
 * Says that you will not repeat the last call that ended in PINLANE_TIMEOUT, so that the
 * descriptor no longer reports it.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_sender_cancel(struct pinlane_sender *sender);

/**
 * A handle that ends this sender's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_sender_interrupter(struct pinlane_sender *sender,
                                          struct pinlane_interrupter **interrupter);

/**
 * Frees a sender so that the receiver reports its lane as lost. What was sent still arrives.
 *
 * Ownership: takes `sender`, which may be NULL. Threads: exclusive.
 */
void pinlane_sender_abandon(struct pinlane_sender *sender);

/**
 * Ends the lane in good order. What was sent still arrives, and what was not is discarded.
 *
 * Ownership: takes `sender`, which may be NULL. Threads: exclusive.
 */
void pinlane_sender_free(struct pinlane_sender *sender);

/**
 * Binds `name` for subscribers. Names are as for pinlane_receiver_bind. `options` may be NULL.
 *
 * Ownership: `*publisher` is owned. Threads: any.
 */
pinlane_status pinlane_publisher_bind(const char *name,
                                      const struct pinlane_publisher_options *options,
                                      struct pinlane_publisher **publisher);

/**
 * How many subscribers there are.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_publisher_subscribers(struct pinlane_publisher *publisher, size_t *count);

/**
 * Waits until there are at least `count` subscribers.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_publisher_wait_for_subscribers(struct pinlane_publisher *publisher,
                                                      size_t count,
                                                      int64_t timeout_ns);

/**
 * As pinlane_sender_batch, once every subscriber has room for one more batch in flight.
 *
 * Ownership: `*batch` is borrowed from `publisher`, which has just one. Threads: exclusive.
 */
pinlane_status pinlane_publisher_batch(struct pinlane_publisher *publisher,
                                       int64_t timeout_ns,
                                       struct pinlane_batch_mut **batch);

/**
 * As pinlane_sender_reserve.
 *
 * Ownership: `*tensor` is owned, and `*data` is borrowed from it. Threads: exclusive.
 */
pinlane_status pinlane_publisher_reserve(struct pinlane_publisher *publisher,
                                         pinlane_dtype dtype,
                                         size_t rank,
                                         const size_t *shape,
                                         int64_t timeout_ns,
                                         struct pinlane_tensor_mut **tensor,
                                         void **data);

/**
 * Publishes a received batch's value, or any value inside it. Host tensors from a receiver or a
 * loader are not copied, so do not write to them afterwards. All others are copied once.
 *
 * Ownership: `value` stays the caller's. Threads: exclusive.
 */
pinlane_status pinlane_publisher_forward(struct pinlane_publisher *publisher,
                                         const struct pinlane_value *value,
                                         int64_t timeout_ns);

/**
 * A descriptor for an event loop; on Windows, a HANDLE. It is readable when a call that gave up
 * waiting for subscribers, or for room in flight, is worth repeating.
 *
 * Ownership: `*descriptor` is borrowed from `publisher`: only poll it. Threads: exclusive; polling
 * is free of that.
 */
pinlane_status pinlane_publisher_descriptor(struct pinlane_publisher *publisher,
                                            int64_t *descriptor);

/**
 * A handle that ends this publisher's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_publisher_interrupter(struct pinlane_publisher *publisher,
                                             struct pinlane_interrupter **interrupter);

/**
 * Fills `stats` with the counters of the memory that the publisher writes.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_publisher_get_stats(struct pinlane_publisher *publisher,
                                           struct pinlane_stats *stats);

/**
 * Ends the stream. What was sent still arrives, and what was not is discarded.
 *
 * Ownership: takes `publisher`, which may be NULL. Threads: exclusive.
 */
void pinlane_publisher_free(struct pinlane_publisher *publisher);

/**
 * Binds a replier beside the receiver of the channel `name`. `options` may be NULL.
 *
 * Ownership: `*replier` is owned. Threads: any.
 */
pinlane_status pinlane_replier_bind(const char *name,
                                    const struct pinlane_publisher_options *options,
                                    struct pinlane_replier **replier);

/**
 * As pinlane_sender_batch, for a reply to `lane`, which pinlane_batch_get_info gives.
 *
 * Ownership: `*batch` is borrowed from `replier`, which has just one. Threads: exclusive.
 */
pinlane_status pinlane_replier_batch(struct pinlane_replier *replier,
                                     uint64_t lane,
                                     int64_t timeout_ns,
                                     struct pinlane_batch_mut **batch);

/**
 * As pinlane_publisher_forward, to the sender on `lane`.
 *
 * Ownership: `value` stays the caller's. Threads: exclusive.
 */
pinlane_status pinlane_replier_forward(struct pinlane_replier *replier,
                                       uint64_t lane,
                                       const struct pinlane_value *value,
                                       int64_t timeout_ns);

/**
 * As pinlane_publisher_descriptor.
 *
 * Ownership: `*descriptor` is borrowed from `replier`: only poll it. Threads: exclusive; polling is
 * free of that.
 */
pinlane_status pinlane_replier_descriptor(struct pinlane_replier *replier, int64_t *descriptor);

/**
 * A handle that ends this replier's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_replier_interrupter(struct pinlane_replier *replier,
                                           struct pinlane_interrupter **interrupter);

/**
 * Ends all replies. Those that were sent still arrive.
 *
 * Ownership: takes `replier`, which may be NULL. Threads: exclusive.
 */
void pinlane_replier_free(struct pinlane_replier *replier);

/**
 * Subscribes to the publisher of `name`, waiting for it to bind the name. Every batch that is sent
 * from now on arrives. `options` may be NULL.
 *
 * Ownership: `*subscriber` is owned. Threads: any.
 */
pinlane_status pinlane_subscriber_connect(const char *name,
                                          const struct pinlane_subscriber_options *options,
                                          int64_t timeout_ns,
                                          struct pinlane_subscriber **subscriber);

/**
 * Subscribes to what the channel's replier sends to this lane. Call it before the first request,
 * and again after a reconnection. `options` may be NULL, and only its `delivery` counts.
 *
 * Ownership: `*subscriber` is owned. Threads: exclusive.
 */
pinlane_status pinlane_sender_replies(struct pinlane_sender *sender,
                                      const struct pinlane_subscriber_options *options,
                                      int64_t timeout_ns,
                                      struct pinlane_subscriber **subscriber);

/**
 * The next batch. After the last, the status is PINLANE_CLOSED or PINLANE_PEER_DIED.
 *
 * Ownership: `*batch` is owned. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_recv(struct pinlane_subscriber *subscriber,
                                       int64_t timeout_ns,
                                       struct pinlane_batch **batch);

/**
 * As pinlane_receiver_descriptor.
 *
 * Ownership: `*descriptor` is borrowed from `subscriber`: only poll it. Threads: exclusive; polling
 * is free of that.
 */
pinlane_status pinlane_subscriber_descriptor(struct pinlane_subscriber *subscriber,
                                             int64_t *descriptor);

/**
 * A handle that ends this subscriber's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_interrupter(struct pinlane_subscriber *subscriber,
                                              struct pinlane_interrupter **interrupter);

/**
 * As pinlane_receiver_set_stream.
 *
 * Ownership: `stream` must last until it is replaced or the subscriber is freed. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_set_stream(struct pinlane_subscriber *subscriber,
                                             void *stream);

/**
 * As pinlane_receiver_set_fence_stream.
 *
 * Ownership: `stream` must last until it is replaced or the subscriber is freed. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_set_fence_stream(struct pinlane_subscriber *subscriber,
                                                   pinlane_bool on,
                                                   void *stream);

/**
 * As pinlane_receiver_set_deferred_cleanup.
 *
 * Ownership: nothing changes hands. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_set_deferred_cleanup(struct pinlane_subscriber *subscriber,
                                                       pinlane_bool on);

/**
 * As pinlane_receiver_route_reason.
 *
 * Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_route_reason(struct pinlane_subscriber *subscriber,
                                               char **reason);

/**
 * Fills `stats` with the counters of what it has received. Host arenas count at the publisher.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_subscriber_get_stats(struct pinlane_subscriber *subscriber,
                                            struct pinlane_stats *stats);

/**
 * Leaves the broadcast. The batches that it handed out stay valid.
 *
 * Ownership: takes `subscriber`, which may be NULL. Threads: exclusive.
 */
void pinlane_subscriber_free(struct pinlane_subscriber *subscriber);

/**
 * Creates `len` zeroed bytes. Every page is reserved now, so no later access can fault.
 *
 * Ownership: `*arena` is owned. Threads: any.
 */
pinlane_status pinlane_arena_create(const char *name, size_t len, struct pinlane_arena **arena);

/**
 * Opens an arena of this user's, or any shared memory that another library made under `name`.
 *
 * Ownership: `*arena` is owned. Threads: any.
 */
pinlane_status pinlane_arena_open(const char *name, struct pinlane_arena **arena);

/**
 * The first byte, aligned to a page, and the number of bytes. Either output may be NULL.
 *
 * Ownership: `*data` is borrowed from `arena`. Threads: shared.
 */
pinlane_status pinlane_arena_as_ptr(const struct pinlane_arena *arena, void **data, size_t *len);

/**
 * The name under which other libraries find the arena: the given one without its slash, or a hash
 * if that is longer than 30 bytes or not plain ASCII.
 *
 * Ownership: `*name` is owned; see pinlane_string_free. Threads: shared.
 */
pinlane_status pinlane_arena_os_name(const struct pinlane_arena *arena, char **name);

/**
 * Copies `len` bytes out, starting at `offset`, if they lie inside the arena.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_arena_read(const struct pinlane_arena *arena,
                                  size_t offset,
                                  void *into,
                                  size_t len);

/**
 * Copies `len` bytes in, starting at `offset`, if they fit.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_arena_write(const struct pinlane_arena *arena,
                                   size_t offset,
                                   const void *source,
                                   size_t len);

/**
 * Exports the bytes at `offset` as a DLPack tensor in C order, with no copy. It must lie inside
 * the arena, at a multiple of its element's size.
 *
 * Ownership: `*managed` is owned, and keeps the arena mapped. Call its deleter once, on any thread.
 * Threads: shared.
 */
pinlane_status pinlane_arena_to_dlpack(const struct pinlane_arena *arena,
                                       size_t offset,
                                       pinlane_dtype dtype,
                                       size_t rank,
                                       const size_t *shape,
                                       struct DLManagedTensorVersioned **managed);

/**
 * Frees an arena's handle.
 *
 * Ownership: takes `arena`, which may be NULL. Threads: exclusive.
 */
void pinlane_arena_free(struct pinlane_arena *arena);

/**
 * Removes the names that this user's killed processes left behind, as binding a channel and
 * creating an arena do too. `removed` gets their number, and may be NULL.
 *
 * Ownership: none. Threads: any.
 */
pinlane_status pinlane_clean(size_t *removed);

/**
 * Joins the store `name`, or makes it. `options` may be NULL.
 *
 * Ownership: `*store` is owned. Threads: any.
 */
pinlane_status pinlane_store_open(const char *name,
                                  const struct pinlane_store_options *options,
                                  struct pinlane_store **store);

/**
 * The value at `index`, as a batch, or NULL if there is none. Its tensors are views of the store,
 * and are read-only: a write to one ends the process.
 *
 * Ownership: `*batch` is owned, and keeps the store's memory. Threads: shared.
 */
pinlane_status pinlane_store_get(const struct pinlane_store *store,
                                 size_t index,
                                 struct pinlane_batch **batch);

/**
 * Calls `fill` to write a value, and keeps a copy at `index` unless that has a value already or
 * the budget is spent. `batch` gets the value either way, and `is_kept` whether the store has one
 * at `index` now. Either may be NULL.
 *
 * Ownership: `*batch` is owned. Threads: shared.
 */
pinlane_status pinlane_store_insert(const struct pinlane_store *store,
                                    size_t index,
                                    pinlane_store_fill_fn fill,
                                    void *user_data,
                                    struct pinlane_batch **batch,
                                    pinlane_bool *is_kept);

/**
 * Fills `stats` with the counts over all processes.
 *
 * Ownership: none. Threads: shared.
 */
pinlane_status pinlane_store_get_stats(const struct pinlane_store *store,
                                       struct pinlane_store_stats *stats);

/**
 * Leaves the store. Batches that were read from it stay valid.
 *
 * Ownership: takes `store`, which may be NULL. Threads: exclusive.
 */
void pinlane_store_free(struct pinlane_store *store);

/**
 * Makes a dataset of callbacks. None of them is called yet.
 *
 * Ownership: `*dataset` is owned. On success it takes `user_data`. Threads: any.
 */
pinlane_status pinlane_dataset_new(const struct pinlane_dataset_callbacks *callbacks,
                                   struct pinlane_dataset **dataset);

/**
 * Maps .npy and .safetensors files as a dataset; `paths` ends in NULL. Each array is a field, named
 * after its file's stem or its key, whose first axis counts the samples. The files must not change
 * while the dataset lives.
 *
 * Ownership: `*dataset` is owned. Threads: any.
 */
pinlane_status pinlane_dataset_open_files(const char *const *paths,
                                          struct pinlane_dataset **dataset);

/**
 * Frees a dataset's handle. Loaders that use the dataset keep it.
 *
 * Ownership: takes `dataset`, which may be NULL. Threads: exclusive.
 */
void pinlane_dataset_free(struct pinlane_dataset *dataset);

/**
 * Whether a loader started this process, which should then call pinlane_serve.
 *
 * Ownership: none. Threads: any.
 */
pinlane_bool pinlane_is_worker(void);

/**
 * Makes batches for the loader that started this process, in whatever language, and then calls
 * exit(0), or exit(69) if that loader is gone already. It returns only to say why it cannot. From
 * this call on, the process ends within a second of the loader's death, even inside a callback. No
 * other function ends its process.
 *
 * Ownership: `dataset` is borrowed until the process ends. Threads: shared; one call a process.
 */
pinlane_status pinlane_serve(const struct pinlane_dataset *dataset);

/**
 * Makes a sampler of callbacks.
 *
 * Ownership: `*sampler` is owned. On success it takes `user_data`. Threads: any.
 */
pinlane_status pinlane_sampler_new(const struct pinlane_sampler_callbacks *callbacks,
                                   struct pinlane_sampler **sampler);

/**
 * Frees a sampler's handle. Loaders that use the sampler keep it.
 *
 * Ownership: takes `sampler`, which may be NULL. Threads: exclusive.
 */
void pinlane_sampler_free(struct pinlane_sampler *sampler);

/**
 * What torchrun, Open MPI or srun has told this process: its rank, the world size, and its number
 * on this machine, which usually picks its GPU. Without a launcher they are 0, 1 and 0. Any output
 * may be NULL.
 *
 * Ownership: none. Threads: any.
 */
pinlane_status pinlane_shard_from_env(size_t *rank, size_t *world_size, size_t *local_rank);

/**
 * Starts a loader whose workers are copies of this program, with this process's arguments. Each
 * must find that it pinlane_is_worker, and call pinlane_serve. It returns when every worker has
 * opened its dataset. `options` may be NULL.
 *
 * Ownership: `*loader` is owned. Threads: any.
 */
pinlane_status pinlane_loader_processes(const struct pinlane_loader_options *options,
                                        size_t workers,
                                        struct pinlane_loader **loader);

/**
 * As pinlane_loader_processes, with workers that run `argv`: a program, which is looked for in
 * PATH, then its arguments, then NULL. It must call pinlane_serve, or its equal in Rust.
 *
 * Ownership: `*loader` is owned; `argv` is copied. Threads: any.
 */
pinlane_status pinlane_loader_command(const struct pinlane_loader_options *options,
                                      size_t workers,
                                      const char *const *argv,
                                      struct pinlane_loader **loader);

/**
 * As pinlane_loader_processes, with workers that are threads. With 0 workers each batch is made
 * inside pinlane_loader_next_batch, unless receiver options or a route call for one thread.
 *
 * Ownership: `*loader` is owned, and shares `dataset`. Threads: shared, on `dataset`.
 */
pinlane_status pinlane_loader_threads(const struct pinlane_loader_options *options,
                                      size_t workers,
                                      const struct pinlane_dataset *dataset,
                                      struct pinlane_loader **loader);

/**
 * The next batch, or NULL once at the end of each epoch; the next call starts the next epoch.
 *
 * The loader stays usable after every failure. A dataset's failure takes its batch's place. A
 * timeout's message names the worker and the indices that it waits for, and the next call waits on.
 *
 * Ownership: `*batch` is owned. Threads: exclusive.
 */
pinlane_status pinlane_loader_next_batch(struct pinlane_loader *loader,
                                         int64_t timeout_ns,
                                         struct pinlane_batch **batch);

/**
 * Goes to the start of epoch `number`, unless the loader already stands inside that epoch.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_epoch(struct pinlane_loader *loader, uint64_t number);

/**
 * The epoch that the next batch belongs to.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_current_epoch(struct pinlane_loader *loader, uint64_t *number);

/**
 * How many batches an epoch has on this rank. It is -1 for a stream, and for a sampler of
 * callbacks before the epoch's first batch.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_batches_per_epoch(struct pinlane_loader *loader, int64_t *batches);

/**
 * Where the loader stands, as JSON to keep with a checkpoint. It counts the batches that were
 * delivered, and never waits for a worker. It fails only mid-epoch in a stream without a state.
 *
 * Ownership: `*json` is owned; see pinlane_string_free. Threads: exclusive.
 */
pinlane_status pinlane_loader_state(struct pinlane_loader *loader, char **json);

/**
 * Goes on from a state that C or Rust saved, with its seed, and without reading the samples before
 * it. One from another dataset length, batch size, sampler, shard or an unknown version is
 * PINLANE_INVALID_DATA, and the loader stays as it was.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_load_state(struct pinlane_loader *loader, const char *json);

/**
 * Drops the next epoch's batches that were made early, under `prefetch_epochs`. Call it after you
 * have changed what the dataset reads, before that epoch's first batch.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_discard_prefetched(struct pinlane_loader *loader);

/**
 * A descriptor for an event loop; on Windows, a HANDLE. Call pinlane_loader_next_batch with
 * PINLANE_NEVER until it gives PINLANE_TIMEOUT, and then wait for the descriptor to become
 * readable. It is -1 if the loader never waits, because it has no workers.
 *
 * Ownership: `*descriptor` is borrowed from `loader`: only poll it. Threads: exclusive; polling is
 * free of that.
 */
pinlane_status pinlane_loader_descriptor(struct pinlane_loader *loader, int64_t *descriptor);

/**
 * A handle that ends this loader's waits.
 *
 * Ownership: `*interrupter` is owned. Threads: exclusive.
 */
pinlane_status pinlane_loader_interrupter(struct pinlane_loader *loader,
                                          struct pinlane_interrupter **interrupter);

/**
 * As pinlane_receiver_set_stream.
 *
 * Ownership: `stream` must last until it is replaced or the loader is freed. Threads: exclusive.
 */
pinlane_status pinlane_loader_set_stream(struct pinlane_loader *loader, void *stream);

/**
 * As pinlane_receiver_set_fence_stream.
 *
 * Ownership: `stream` must last until it is replaced or the loader is freed. Threads: exclusive.
 */
pinlane_status pinlane_loader_set_fence_stream(struct pinlane_loader *loader,
                                               pinlane_bool on,
                                               void *stream);

/**
 * Why batches take the route that they do.
 *
 * Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
 */
pinlane_status pinlane_loader_route_reason(struct pinlane_loader *loader, char **reason);

/**
 * Ends the loader's workers. The batches that it delivered stay valid. A thread that is stuck in a
 * callback is left to end by itself, and its dataset's `release` tells when it has.
 *
 * Ownership: takes `loader`, which may be NULL. Threads: exclusive.
 */
void pinlane_loader_free(struct pinlane_loader *loader);

/**
 * Fills `stats`.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_get_stats(struct pinlane_loader *loader,
                                        struct pinlane_loader_stats *stats);

/**
 * Fills `stats` for the loader's channel: arenas, pinned bytes and so on. Its batches include those
 * that were never delivered, and the loader's own messages.
 *
 * Ownership: none. Threads: exclusive.
 */
pinlane_status pinlane_loader_get_transport_stats(struct pinlane_loader *loader,
                                                  struct pinlane_stats *stats);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PINLANE_H */
