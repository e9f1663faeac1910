/* Usage: device send CHANNEL host|device
 *        device receive CHANNEL ROUTE DOWNLOADED
 *        device load host|device ROUTE
 *        device probe ROUTE DEVICE_ROUTE
 * Plays a user of the CUDA driver, who works on a stream of their own. */
#include "check.h"
#include <dlpack/dlpack.h>
#ifdef _WIN32
#define SYMBOL(name) GetProcAddress(LoadLibraryA("nvcuda.dll"), name)
#else
#include <dlfcn.h>
#define SYMBOL(name) dlsym(dlopen("libcuda.so.1", RTLD_NOW), name)
#endif

#define BATCHES 8
#define LEN (200 << 10)

/* Every argument is passed as 64 bits, which each of the driver's platforms allows. */
static void cuda(const char *name, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
  int (*call)(uint64_t, uint64_t, uint64_t, uint64_t);
  uintptr_t address = (uintptr_t)SYMBOL(name);
  memcpy(&call, &address, sizeof call);
  check_at(__FILE__, __LINE__, name, address && call(a, b, c, d) == 0);
}
#define CUDA(name, a, b, c, d) \
  cuda(#name, (uintptr_t)(a), (uintptr_t)(b), (uintptr_t)(c), (uintptr_t)(d))

static void *context, *stream;
static uint8_t made[LEN], host[LEN];

static void start_cuda(void) {
  CUDA(cuInit, 0, 0, 0, 0);
  CUDA(cuDevicePrimaryCtxRetain, &context, 0, 0, 0);
  CUDA(cuCtxSetCurrent, context, 0, 0, 0);
  CUDA(cuStreamCreate, &stream, 1, 0, 0);
}

static int is_named(pinlane_route route, const char *expected) {
  const char *name;
  OK(pinlane_route_name(route, &name));
  return !strcmp(name, expected);
}

/* Odd batches are made in place, and even ones are copied from memory that goes at once. */
static void add_on_device(pinlane_batch_mut *batch, size_t seed) {
  DLManagedTensorVersioned source = {.version = {1, 0}};
  const size_t len = LEN;
  void *data;
  if (seed % 2)
    OK(pinlane_batch_mut_tensor_on(batch, "x", "cuda:0", stream, PINLANE_DTYPE_U8, 1, &len, NULL,
                                   &data));
  else
    CUDA(cuMemAlloc_v2, &data, LEN, 0, 0);
  fill_pattern(made, LEN, seed);
  CUDA(cuMemcpyHtoDAsync_v2, data, made, LEN, stream);
  if (seed % 2) return;
  source.dl_tensor = (DLTensor){data, {kDLCUDA, 0}, 1, {kDLUInt, 8, 1}, &(int64_t){LEN}, NULL, 0};
  OK(pinlane_batch_mut_copy_dlpack(batch, "x", &source, stream));
  CUDA(cuMemFree_v2, data, 0, 0, 0);
}

static void send_all(const char *channel, int is_on_device) {
  pinlane_sender *sender;
  if (is_on_device) start_cuda();
  OK(pinlane_sender_connect(channel, NULL, PATIENCE, &sender));
  for (size_t seed = 0; seed < BATCHES; seed++) {
    pinlane_batch_mut *batch = start_batch(sender);
    is_on_device ? add_on_device(batch, seed) : add_pattern(batch, LEN, seed);
    OK(pinlane_batch_mut_send(batch));
  }
  pinlane_sender_free(sender);
}

/* Reads a batch on a stream, which sees wrong bytes unless it was made to wait for the upload. */
static void check_on_device(pinlane_batch *batch, size_t seed, void *on) {
  const pinlane_tensor *tensor = field(batch, "x");
  DLManagedTensorVersioned *managed;
  const void *data;
  char *device;
  size_t len;
  OK(pinlane_tensor_to_dlpack(tensor, &managed));
  CHECK(managed->dl_tensor.device.device_type == kDLCUDA && managed->dl_tensor.shape[0] == LEN);
  CUDA(cuMemcpyDtoHAsync_v2, host, managed->dl_tensor.data, LEN, on);
  CUDA(cuStreamSynchronize, on, 0, 0, 0);
  CHECK(is_pattern(host, LEN, seed));
  memset(host, 0, LEN);
  OK(pinlane_tensor_copy_to(tensor, host, LEN));
  OK(pinlane_tensor_device(tensor, &device));
  CHECK(is_pattern(host, LEN, seed) && says(device, "cuda:0"));
  INVALID(pinlane_tensor_as_slice(tensor, PINLANE_DTYPE_U8, &data, &len), "cuda:0");
  pinlane_batch_free(batch);
  managed->deleter(managed);
}

static void receive_all(const char *channel, const char *route, int is_downloaded) {
  pinlane_receiver_options options = {
      .size = sizeof options, .expected_lanes = 1, .device = "cuda:0"};
  pinlane_stats stats = PINLANE_INIT(pinlane_stats);
  pinlane_receiver *receiver;
  pinlane_batch *batch;
  void *other;
  const int is_mapped = !strcmp(route, "mapped");
  if (is_mapped) options.route = PINLANE_ROUTE_MAPPED;
  start_cuda();
  CUDA(cuStreamCreate, &other, 1, 0, 0);
  OK(pinlane_receiver_bind(channel, &options, &receiver));
  OK(pinlane_receiver_set_stream(receiver, stream));
  for (size_t seed = 0; seed < BATCHES; seed++) {
    OK(pinlane_receiver_set_fence_stream(receiver, seed == 1, stream));
    pinlane_batch_info info = info_of(batch = receive(receiver));
    CHECK(is_named(info.route, route) && info.was_downloaded == is_downloaded);
    if (seed % 4 == 3) {
      OK(pinlane_tensor_prepare_for(field(batch, "x"), other));
      OK(pinlane_tensor_used_on(field(batch, "x"), other));
    }
    check_on_device(batch, seed, seed % 4 == 3 ? other : stream);
    OK(pinlane_receiver_get_stats(receiver, &stats));
    CHECK(stats.batches_by[info.route] == seed + 1 && (stats.device_bytes == 0) == is_mapped);
  }
  CHECK(pinlane_receiver_recv(receiver, PATIENCE, &batch) == PINLANE_CLOSED);
  OK(pinlane_receiver_set_deferred_cleanup(receiver, 1));
  pinlane_receiver_free(receiver);
  OK(pinlane_release_deferred());
  CUDA(cuStreamDestroy_v2, other, 0, 0, 0);
}

static size_t batch_count(void *instance) { return instance ? BATCHES : 0; }

static pinlane_status fill(void *instance, const size_t *indices, size_t count,
                           pinlane_batch_mut *batch, const pinlane_context *place) {
  CHECK(count == 1 && place->batch_number == *indices);
  CUDA(cuCtxSetCurrent, context, 0, 0, 0);
  *(int *)instance ? add_on_device(batch, *indices) : add_pattern(batch, LEN, *indices);
  return PINLANE_OK;
}

static void load(int is_on_device, const char *route) {
  pinlane_receiver_options receiving = {.size = sizeof receiving, .device = "cuda:0"};
  pinlane_loader_options options = {.size = sizeof options, .receiver_options = &receiving};
  pinlane_dataset_callbacks callbacks = {
      .size = sizeof callbacks, .user_data = &is_on_device, .len = batch_count, .fill = fill};
  pinlane_dataset *dataset;
  pinlane_loader *loader;
  pinlane_batch *batch;
  char *reason;
  start_cuda();
  OK(pinlane_dataset_new(&callbacks, &dataset));
  OK(pinlane_loader_threads(&options, 1, dataset, &loader));
  OK(pinlane_loader_set_stream(loader, stream));
  OK(pinlane_loader_set_fence_stream(loader, 1, stream));
  for (size_t seed = 0; seed < BATCHES; seed++) {
    OK(pinlane_loader_next_batch(loader, PATIENCE, &batch));
    CHECK(is_named(info_of(batch).route, route));
    check_on_device(batch, seed, stream);
  }
  OK(pinlane_loader_route_reason(loader, &reason));
  CHECK(says(reason, "cuda:0"));
  pinlane_loader_free(loader);
  pinlane_dataset_free(dataset);
}

static void probe(pinlane_bool with_driver, const char *route, const char *device_route) {
  pinlane_probe_info info = PINLANE_INIT(pinlane_probe_info);
  pinlane_device_info device = PINLANE_INIT(pinlane_device_info);
  pinlane_probe *found;
  OK(pinlane_probe_new(with_driver, &found));
  OK(pinlane_probe_get_info(found, &info));
  CHECK(*info.platform && *info.reason && *info.device_reason && !info.route_error);
  if (with_driver) {
    CHECK(is_named(info.route, route) && is_named(info.device_route, device_route));
    CHECK(info.device_count == 1 && strchr(info.driver_version, '.'));
    OK(pinlane_probe_get_device(found, 0, &device));
    CHECK(!strcmp(device.device, "cuda:0") && *device.name && *device.uuid && device.memory > 0);
    CHECK(device.registration == (info.route == PINLANE_ROUTE_PINNED));
    CHECK(device.ipc == (info.device_route == PINLANE_ROUTE_IPC) &&
          (!device.ipc_obstacle) == device.ipc);
  }
  FAILS(pinlane_probe_get_device(found, 1, &device), PINLANE_NOT_FOUND, "no device 1");
  pinlane_probe_free(found);
}

int main(int argc, char **argv) {
  CHECK(argc > 2);
  if (!strcmp(argv[1], "send"))
    send_all(argv[2], !strcmp(argv[3], "device"));
  else if (!strcmp(argv[1], "receive"))
    receive_all(argv[2], argv[3], atoi(argv[4]));
  else if (!strcmp(argv[1], "load"))
    load(!strcmp(argv[2], "device"), argv[3]);
  else
    probe(0, NULL, NULL), probe(1, argv[2], argv[3]);
  if (stream) CUDA(cuStreamDestroy_v2, stream, 0, 0, 0);
  return 0;
}
