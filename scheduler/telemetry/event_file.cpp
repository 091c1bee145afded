#include "scheduler/telemetry/event_file.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "common/files/crc32c.h"
#include "common/program/console.h"
#include "proto/tensorboard.pb.h"

namespace paceline::report {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".paceline";

void write_checked(std::ofstream& file, std::span<const char> bytes) {
  const std::uint32_t sum = masked_crc32c(std::as_bytes(bytes));
  file.write(bytes.data(), std::ssize(bytes));
  file.write(reinterpret_cast<const char*>(&sum), sizeof(sum));
}

float narrow(double value) {
  constexpr double kLargestFloat = std::numeric_limits<float>::max();
  return static_cast<float>(std::clamp(value, -kLargestFloat, kLargestFloat));
}

}  // namespace

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

EventFile::EventFile(fs::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  for (fs::directory_iterator file(folder_, error), end; !error && file != end;
       file.increment(error)) {
    const std::string name = file->path().filename();
    std::error_code ignored;
    if (!name.starts_with(kPrefix) || !name.ends_with(kSuffix)) continue;
    // An open TensorBoard never gets past a file that has gone, but it does past an empty one.
    if (file->is_symlink(ignored)) continue;
    // Cutting it would also empty a backup that was made with hard links.
    if (file->hard_link_count(ignored) > 1) fs::remove(file->path(), ignored);
    std::ofstream(file->path()).close();
  }
}

void EventFile::open() {
  const double now = seconds_since_1970();
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  // TensorBoard reads a folder's files in the order of their names.
  path_ = folder_ / fmt::format("{}{:.6f}{}", kPrefix, now, kSuffix);
  file_.open(path_, std::ios::binary);
  tensorboard::Event event;
  event.set_wall_time(now);
  event.set_file_version("brain.Event:2");
  write_record(event.SerializeAsString());
  event.mutable_session_log()->set_status(tensorboard::SessionLog::START);
  write_record(event.SerializeAsString());
}

void EventFile::add(const Scalars& scalars, double wall_time) {
  if (scalars.values.empty() || !(scalars.step >= 0 && scalars.step < 1e18)) return;
  if (path_.empty()) open();
  tensorboard::Event event;
  event.set_wall_time(wall_time);
  event.set_step(std::llround(scalars.step));
  for (const auto& [tag, number] : scalars.values) {
    tensorboard::Summary::Value& value = *event.mutable_summary()->add_value();
    value.set_tag(tag);
    value.set_simple_value(narrow(number));
  }
  write_record(event.SerializeAsString());
}

void EventFile::write_record(const std::string& event) {
  const std::uint64_t length = event.size();
  write_checked(file_, {reinterpret_cast<const char*>(&length), sizeof(length)});
  write_checked(file_, event);
}

void EventFile::flush() {
  if (path_.empty() || file_.flush() || std::exchange(warned_, true)) return;
  warn(fmt::format("cannot write {}, so TensorBoard will show no more of this run",
                   printable(path_.string())));
}

}  // namespace paceline::report
