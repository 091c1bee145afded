#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

namespace paceline::report {

// Figures at one step, each under a tag such as "train/loss".
struct Scalars {
  double step = 0;
  std::vector<std::pair<std::string, double>> values;
};

// Scalars in TensorBoard's format. A failure to write costs them and one warning, not the run.
class EventFile {
 public:
  // Takes the place of the files that earlier runs left in `folder`, also in a TensorBoard that
  // has already read those.
  explicit EventFile(std::filesystem::path folder);

  // `wall_time` is in seconds since 1970.
  void add(const Scalars& scalars, double wall_time);
  void flush();

 private:
  void open();
  void write_record(const std::string& event);

  std::filesystem::path folder_;
  std::filesystem::path path_;  // empty until there is something to write
  std::ofstream file_;
  bool warned_ = false;
};

double seconds_since_1970();

}  // namespace paceline::report
