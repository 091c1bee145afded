#include "launcher/doctor/doctor_report.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("a slow host is a warning and its name stays text") {
  DoctorReport report;
  for (const double rate : {125e6, 12.5e6, 120e6})
    report.hosts.push_back({.name = "a\x1b[2J", .sends = rate, .receives = 125e6, .decodes = 900});
  report.hosts[1].name = "slow";
  compare_hosts(report.hosts);
  CHECK(report.count_problems() == 0);
  CHECK_THAT(to_page(report),
             Says("warning: slow: it has a link of 100 Mbit/s, and the typical host 960 Mbit/s") &&
                 Says("1.0 Gbit/s") && Says("No problem found") && !Says("\x1b"));
  CHECK(report.hosts[2].warnings.empty());
}

}  // namespace
}  // namespace paceline
