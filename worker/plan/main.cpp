#include <unistd.h>

#include "common/program/output_queue.h"
#include "common/program/program.h"
#include "worker/plan/plan_output.h"

int main(int argc, char** argv) {
  using namespace paceline;
  return run_program([&] {
    if (const auto request = read_request({argv + 1, argv + argc})) {
      write_fully(STDOUT_FILENO, request->json ? plan_as_json(*request) : plan_as_text(*request));
    }
    return 0;
  });
}
