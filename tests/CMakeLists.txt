find_package(Catch2 REQUIRED)
include(Catch)

# Programs that only tests use stay out of bin/.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

paceline_precompile(0 nlohmann/json.hpp tests/support/catch.h)
target_link_libraries(paceline_headers0 PRIVATE paceline_common Catch2::Catch2)

paceline_library(test_support OPTIMIZE 0
  SOURCES support/main.cpp support/temp_dir.cpp
  PUBLIC paceline_common Catch2::Catch2)
set(fixtures "PACELINE_FIXTURES=\"${CMAKE_CURRENT_SOURCE_DIR}/fixtures\"")

# paceline_test(NAME SOURCES ... LIBRARIES ...) makes NAME_test, and a CTest test of each case.
function(paceline_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  # Only suites that do much arithmetic of their own repay the optimiser's time.
  set(level 0)
  if(name MATCHES "^(cuda|data|device|kvstore|nn|server|simulation)$")
    set(level 1)
  endif()
  paceline_program(${name}_test OPTIMIZE ${level} SOURCES ${ARG_SOURCES}
                   LIBRARIES paceline_test_support ${ARG_LIBRARIES})
  catch_discover_tests(${name}_test TEST_PREFIX "${name}:"
                       PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "SKIPPED:")
endfunction()

# paceline_fuzzer(NAME SOURCES ... LIBRARIES ...) makes fuzz_NAME from LLVMFuzzerTestOneInput. With
# libFuzzer it searches for faults; in any other build it is only compiled.
function(paceline_fuzzer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  if(PACELINE_SANITIZE MATCHES "fuzzer")
    add_executable(fuzz_${name})
    paceline_sources(fuzz_${name} 1 ${ARG_SOURCES})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT)
    paceline_sources(fuzz_${name} 0 ${ARG_SOURCES})
  endif()
  target_link_libraries(fuzz_${name} PRIVATE ${ARG_LIBRARIES})
endfunction()

foreach(folder common server scheduler worker/device worker/kvstore worker/nn worker/data
               worker/train launcher simulation jobs cluster fuzz parity python
               package)
  add_subdirectory(${folder})
endforeach()
