#include <iostream>
#include <memory>
#include <numeric>
#include <pinlane.h>
#include <stdexcept>

static void check(pinlane_status status) {
  if (status != PINLANE_OK) throw std::runtime_error(pinlane_last_error());
}

template <class T> using Owned = std::unique_ptr<T, void (*)(T *)>;

int main(int argc, char **argv) {
  auto options = PINLANE_INIT(pinlane_receiver_options);
  options.expected_lanes = 1;
  pinlane_receiver *bound;
  check(pinlane_receiver_bind(argc > 1 ? argv[1] : "train", &options, &bound));
  Owned<pinlane_receiver> receiver(bound, pinlane_receiver_free);

  for (;;) {
    pinlane_batch *next;
    pinlane_status status = pinlane_receiver_recv(receiver.get(), PINLANE_FOREVER, &next);
    if (status == PINLANE_CLOSED) return 0;
    check(status);
    Owned<pinlane_batch> batch(next, pinlane_batch_free);

    const pinlane_tensor *image;
    const void *data;
    size_t len;
    check(pinlane_batch_tensor(batch.get(), "image", &image));
    check(pinlane_tensor_as_slice(image, PINLANE_DTYPE_U8, &data, &len));
    auto pixels = static_cast<const uint8_t *>(data);
    std::cout << len << " pixels add up to " << std::accumulate(pixels, pixels + len, 0) << '\n';
  }
}
