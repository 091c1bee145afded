find_package(Catch2 REQUIRED)
include(Catch)

# Programs that only tests use stay out of bin/.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")

paceline_library(test_support
  SOURCES support/main.cpp support/temp_dir.cpp
  PUBLIC paceline_common Catch2::Catch2)
target_compile_options(paceline_test_support PRIVATE -O0)
set(fixtures "PACELINE_FIXTURES=\"${CMAKE_CURRENT_SOURCE_DIR}/fixtures\"")

# paceline_test(NAME SOURCES ... LIBRARIES ...) makes NAME_test, and a CTest test of each case.
function(paceline_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  paceline_program(${name}_test SOURCES ${ARG_SOURCES}
                   LIBRARIES paceline_test_support ${ARG_LIBRARIES})
  # Only suites that do much arithmetic of their own repay the optimiser's time.
  if(name MATCHES "^(cuda|data|device|kvstore|nn|server|simulation)$")
    target_compile_options(${name}_test PRIVATE -O1)
  else()
    target_compile_options(${name}_test PRIVATE -O0)
  endif()
  catch_discover_tests(${name}_test TEST_PREFIX "${name}:"
                       PROPERTIES TIMEOUT 300 SKIP_REGULAR_EXPRESSION "SKIPPED:")
endfunction()

# paceline_fuzzer(NAME SOURCES ... LIBRARIES ...) makes fuzz_NAME from LLVMFuzzerTestOneInput. With
# libFuzzer it searches for faults; in any other build it is only compiled.
function(paceline_fuzzer name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  if(PACELINE_SANITIZE MATCHES "fuzzer")
    add_executable(fuzz_${name} ${ARG_SOURCES})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${ARG_SOURCES})
    target_compile_options(fuzz_${name} PRIVATE -O0)
  endif()
  target_compile_options(fuzz_${name} PRIVATE ${PACELINE_WARNINGS})
  target_link_libraries(fuzz_${name} PRIVATE ${ARG_LIBRARIES})
endfunction()

foreach(folder common server scheduler worker/device worker/kvstore worker/nn worker/data
               worker/train launcher simulation jobs cluster fuzz parity python
               package)
  add_subdirectory(${folder})
endforeach()
