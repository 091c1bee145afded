// Preloaded, it makes every read of an image take as long as one from distant storage.

#include <sys/syscall.h>
#include <unistd.h>

extern "C" ssize_t pread(int descriptor, void* to, size_t bytes, off_t offset) {
  constexpr size_t kHeader = 256;
  if (bytes > kHeader) ::usleep(100'000);
  return ::syscall(SYS_pread64, descriptor, to, bytes, offset);
}
