// Usage: print CHANNEL. Walks each batch of one sender, and prints it as Rust's `render` does.
#include <dlpack/dlpack.h>

#include "../c/check.h"
#include <iostream>
#include <string_view>

using std::cout;

static void print_hex(const void *data, size_t len) {
  for (auto byte : std::string_view(static_cast<const char *>(data), len))
    cout << "0123456789abcdef"[(byte >> 4) & 15] << "0123456789abcdef"[byte & 15];
}

// Reads it through DLPack, which must agree with the accessors.
static void print(const pinlane_tensor *tensor) {
  DLManagedTensorVersioned *managed;
  pinlane_dtype dtype;
  const char *name;
  size_t rank, size, byte_len;
  const size_t *shape, *strides;
  void *data;
  OK(pinlane_tensor_to_dlpack(tensor, &managed));
  OK(pinlane_tensor_layout(tensor, &dtype, &rank, &shape, &strides));
  OK(pinlane_tensor_as_ptr(tensor, &data, &byte_len));
  OK(pinlane_dtype_describe(dtype, &name, &size));
  const DLTensor &view = managed->dl_tensor;
  CHECK(managed->version.major == DLPACK_MAJOR_VERSION && managed->flags == 0);
  CHECK(view.data == data && view.byte_offset == 0 && view.device.device_type == kDLCPU);
  CHECK(size_t(view.ndim) == rank && view.dtype.bits == 8 * size && view.dtype.lanes == 1);
  cout << name;
  for (size_t axis = 0; axis < rank; axis++) {
    CHECK(size_t(view.shape[axis]) == shape[axis] && size_t(view.strides[axis]) == strides[axis]);
    cout << ' ' << shape[axis] << '/' << strides[axis];
  }
  cout << ' ';
  print_hex(view.data, byte_len);
  managed->deleter(managed);
}

static void print(const pinlane_ragged *ragged) {
  pinlane_ragged_kind kind;
  size_t rows, cols, len;
  const pinlane_tensor *values, *offsets;
  const void *data;
  OK(pinlane_ragged_shape(ragged, &kind, &rows, &cols));
  OK(pinlane_ragged_parts(ragged, &values, &offsets));
  cout << (kind == PINLANE_RAGGED_NESTED ? "Nested " : "Embedding ");
  print(values);
  print(offsets);
  for (size_t cell = 0; cell < rows * cols; cell++) {
    OK(pinlane_ragged_cell(ragged, cell / cols, cell % cols, PINLANE_DTYPE_I16, &data, &len));
    cout << '|';
    print_hex(data, 2 * len);
  }
}

static void print(const pinlane_value *value);

static void print_items(const pinlane_value *value, const char *kind) {
  size_t count, len;
  const pinlane_value *item, *by_key;
  const char *key;
  OK(pinlane_value_len(value, &count));
  cout << kind << '(';
  for (size_t index = 0; index < count; index++) {
    OK(pinlane_value_at(value, index, &item, &key, &len));
    if (key) {
      OK(pinlane_value_get(value, std::string(key, len).c_str(), &by_key));
      CHECK(by_key == item);
      cout << std::string_view(key, len) << '=';
    }
    print(item);
    cout << ',';
  }
  cout << ')';
}

template <class T>
static T read(pinlane_status (*as)(const pinlane_value *, T *), const pinlane_value *value) {
  T result;
  OK(as(value, &result));
  return result;
}

static void print(const pinlane_value *value) {
  const char *text;
  const void *data;
  size_t len;
  switch (read(pinlane_value_kind, value)) {
  case PINLANE_KIND_NONE: cout << "none"; break;
  case PINLANE_KIND_BOOL: cout << "bool " << read(pinlane_value_as_bool, value); break;
  case PINLANE_KIND_INT: cout << "int " << read(pinlane_value_as_int, value); break;
  case PINLANE_KIND_FLOAT: cout << "float " << read(pinlane_value_as_float, value); break;
  case PINLANE_KIND_LIST: return print_items(value, "list");
  case PINLANE_KIND_TUPLE: return print_items(value, "tuple");
  case PINLANE_KIND_MAP: return print_items(value, "map");
  case PINLANE_KIND_TENSOR: return print(read(pinlane_value_as_tensor, value));
  case PINLANE_KIND_RAGGED: return print(read(pinlane_value_as_ragged, value));
  case PINLANE_KIND_STR:
    OK(pinlane_value_as_str(value, &text, &len));
    cout << "str ";
    return print_hex(text, len);
  case PINLANE_KIND_BYTES:
    OK(pinlane_value_as_bytes(value, &data, &len));
    cout << "bytes ";
    return print_hex(data, len);
  case PINLANE_KIND_TAGGED:
    OK(pinlane_value_as_tagged(value, &text, &len, &value));
    cout << std::string_view(text, len) << ':';
    return print(value);
  default: cout << "unknown";
  }
}

int main(int argc, char **argv) {
  auto options = PINLANE_INIT(pinlane_receiver_options);
  pinlane_receiver *receiver;
  pinlane_batch *batch;
  pinlane_status status;
  options.expected_lanes = 1;
  CHECK(argc == 2);
  OK(pinlane_receiver_bind(argv[1], &options, &receiver));
  while ((status = pinlane_receiver_recv(receiver, PATIENCE, &batch)) == PINLANE_OK) {
    const pinlane_value *root;
    OK(pinlane_batch_value(batch, &root));
    print(root);
    cout << '\n';
    pinlane_batch_free(batch);
  }
  CHECK(status == PINLANE_CLOSED);
  pinlane_receiver_free(receiver);
}
