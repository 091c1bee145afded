#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <vector>

#include "common/program/job_news.h"

namespace paceline {

// What the scheduler's launcher tells it, on standard input. It never waits.
class LauncherInput {
 public:
  // Without a launcher, standard input is left alone.
  explicit LauncherInput(bool launched)
      : fd_(launched && ::fcntl(STDIN_FILENO, F_SETFL, O_NONBLOCK) == 0 ? STDIN_FILENO : -1) {}

  // Negative once nothing more can come.
  int fd() const { return fd_; }

  std::vector<JobNews> take() {
    std::array<char, 4096> bytes{};
    while (fd_ >= 0) {
      const ssize_t size = ::read(fd_, bytes.data(), bytes.size());
      if (size < 0 && errno == EAGAIN) break;
      if (size > 0) {
        unread_.append(bytes.data(), size);
      } else {
        fd_ = -1;
      }
    }
    std::vector<JobNews> all;
    for (std::size_t end = 0; (end = unread_.find('\n')) != std::string::npos;) {
      if (const auto news = parse_news(unread_.substr(0, end))) all.push_back(*news);
      unread_.erase(0, end + 1);
    }
    return all;
  }

 private:
  int fd_;
  std::string unread_;
};

}  // namespace paceline
