/* Usage: worker indexed|stream TROUBLE MARKER. Serves a loader. */
#include "datasets.h"

int main(int argc, char **argv) {
  CHECK(argc == 4 && pinlane_is_worker());
  recipe how = {.trouble = argv[2], .marker = argv[3]};
  OK(pinlane_serve(new_dataset(argv[1], &how)));
  return 1;
}
