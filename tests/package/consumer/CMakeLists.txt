# A user's project, which takes Paceline from an installation, or from the sources in PACELINE.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(PACELINE)
  add_subdirectory("${PACELINE}" paceline)
  file(CONFIGURE OUTPUT by_path.cpp CONTENT [[
#include "worker/kvstore/kvstore.h"
int main() { paceline::KVStore::create("local").close(); }
]])
  add_executable(by_path "${PROJECT_BINARY_DIR}/by_path.cpp")
  target_link_libraries(by_path PRIVATE paceline_kvstore)
else()
  find_package(paceline REQUIRED)
endif()

add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE paceline::kvstore)
