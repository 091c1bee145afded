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

# paceline_mentions(VARIABLE REGEX FILE...) tells whether any of the files has a match.
function(paceline_mentions variable regex)
  set(${variable} OFF PARENT_SCOPE)
  foreach(file IN LISTS ARGN)
    file(STRINGS "${file}" lines REGEX "${regex}")
    if(lines)
      set(${variable} ON PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# paceline_test(NAME SOURCES ... LIBRARIES ...) makes NAME_test, and a CTest test of each case. Cases
# with the tag [slow] get the label slow, which `./run test` leaves to `./run test --all`.
function(paceline_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  # Only suites that do much arithmetic of their own repay the optimiser's time.
  set(level 0)
  if(name MATCHES "^(cuda|data|device|kvstore|nn|server|simulation)$")
    set(level 1)
  endif()
  paceline_program(${name}_test OPTIMIZE ${level} SOURCES ${ARG_SOURCES}
                   LIBRARIES paceline_test_support ${ARG_LIBRARIES})
  set(properties TIMEOUT 300 SKIP_REGULAR_EXPRESSION "SKIPPED:")
  get_target_property(sources ${name}_test SOURCES)
  paceline_mentions(has_slow "[[]slow[]]" ${sources})
  if(has_slow)
    catch_discover_tests(${name}_test TEST_SPEC [slow] TEST_PREFIX ${name}:
                         PROPERTIES ${properties} LABELS slow)
    catch_discover_tests(${name}_test TEST_SPEC ~[slow] TEST_PREFIX ${name}:
                         PROPERTIES ${properties})
  else()
    catch_discover_tests(${name}_test TEST_PREFIX ${name}: PROPERTIES ${properties})
  endif()
endfunction()

# paceline_pytest(SUITE [VARIABLE=OPERATION:VALUE...]) makes a CTest test of each test_*.py here, so
# that PyTorch is imported once for all of its cases. Those marked slow are another, with that label.
function(paceline_pytest suite)
  if(NOT TARGET paceline_native OR NOT PROJECT_IS_TOP_LEVEL)
    add_test(NAME ${suite}:all COMMAND "${CMAKE_COMMAND}" -E echo "SKIPPED: Python was not set up")
    set_tests_properties(${suite}:all PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED:")
    return()
  endif()
  set(environment "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python" ${ARGN})
  file(GLOB_RECURSE files CONFIGURE_DEPENDS test_*.py)
  foreach(file IN LISTS files)
    string(REGEX REPLACE "^.*/test_([^/]*)[.]py$" "${suite}:\\1" name "${file}")
    paceline_mentions(all_slow "^pytestmark = .*mark[.]slow" "${file}")
    paceline_mentions(has_slow "mark[.]slow" "${file}")
    set(pytest "${PACELINE_TEST_PYTHON}" -m pytest -q -rs -p no:cacheprovider "${file}")
    set(tests "")
    if(has_slow)
      add_test(NAME ${name}:slow COMMAND ${pytest} -m slow)
      set_tests_properties(${name}:slow PROPERTIES LABELS slow)
      list(APPEND tests ${name}:slow)
      list(APPEND pytest -m "not slow")
    endif()
    if(NOT all_slow)
      add_test(NAME ${name} COMMAND ${pytest})
      list(APPEND tests ${name})
    endif()
    # They are the longest, and COST starts them first, so that no core idles at the end.
    set_tests_properties(${tests} PROPERTIES TIMEOUT 600 COST 60
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" ENVIRONMENT_MODIFICATION "${environment}")
  endforeach()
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
               package bench docs)
  add_subdirectory(${folder})
endforeach()
