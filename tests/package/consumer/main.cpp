// Uses each public header, and catches the library's exceptions by their types.

#include <paceline/gpus.h>
#include <paceline/kvstore.h>
#include <paceline/program.h>

#include <cstdio>
#include <vector>

int main() {
  return paceline::run_program([] {
    auto store = paceline::KVStore::create("local");
    std::vector<float> values{1, 2};
    store.init(0, values);
    store.pushpull(0, {values, values}, values).wait();
    std::printf("sum %g %g\n", values[0], values[1]);
    try {
      paceline::KVStore::create("nonsense");
    } catch (const paceline::UsageError& error) {
      std::printf("caught: %s\n", error.what());
    }
    try {
      paceline::open_gpus({.ordinals = {1023}});
    } catch (const paceline::Error& error) {
      std::printf("caught: %s\n", error.what());
    }
    return 0;
  });
}
