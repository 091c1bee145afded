#include "common/program/output_queue.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace paceline {

void write_fully(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(fd, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd item{fd, POLLOUT, 0};
      ::poll(&item, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

OutputQueue::~OutputQueue() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void OutputQueue::write(int fd, std::string text) {
  const std::lock_guard lock(mutex_);
  backlog_ += text.size();
  pieces_.push_back({fd, std::move(text)});
  changed_.notify_all();
}

std::size_t OutputQueue::backlog() const {
  const std::lock_guard lock(mutex_);
  return backlog_;
}

void OutputQueue::flush(Seconds timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return backlog_ == 0; });
}

void OutputQueue::run() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return closing_ || !pieces_.empty(); });
    if (pieces_.empty()) return;
    const Piece piece = std::move(pieces_.front());
    pieces_.pop_front();
    lock.unlock();
    write_fully(piece.fd, piece.text);
    lock.lock();
    backlog_ -= piece.text.size();
    changed_.notify_all();
  }
}

}  // namespace paceline
