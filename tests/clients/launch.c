// Calls an artifact's CPU kernels, for tests that run them under qemu.
//
// Its input is an image of memory, followed by launches whose addresses are offsets into that image.
// Its output is the image after those launches. Every number is a 64-bit word:
//
//   image size, image, descriptor, scratch, then for each launch: entry, tasks, argument count, arguments

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { MAX_ARGS = 64 };

typedef void Kernel(void **args, void *descriptor, void *scratch, size_t task);

static void require(int condition, const char *complaint) {
  if (!condition) {
    fprintf(stderr, "launch: %s\n", complaint);
    exit(1);
  }
}

static uint64_t read_word(void) {
  uint64_t word;
  require(fread(&word, sizeof word, 1, stdin) == 1, "the input is cut short");
  return word;
}

int main(void) {
  size_t size = read_word();
  char *image = mmap(NULL, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(image != MAP_FAILED, "cannot map the image");
  require(fread(image, 1, size, stdin) == size, "the image is cut short");
  __builtin___clear_cache(image, image + size);
  void *descriptor = image + read_word();
  void *scratch = image + read_word();

  uint64_t entry;
  while (fread(&entry, sizeof entry, 1, stdin) == 1) {
    size_t tasks = read_word();
    size_t count = read_word();
    require(count <= MAX_ARGS, "a launch has too many arguments");
    void *args[MAX_ARGS];
    for (size_t index = 0; index < count; index++) {
      args[index] = image + read_word();
    }
    for (size_t task = 0; task < tasks; task++) {
      ((Kernel *)(image + entry))(args, descriptor, scratch, task);
    }
  }
  require(fwrite(image, 1, size, stdout) == size, "cannot write the image");
  return 0;
}
