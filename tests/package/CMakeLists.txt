# The tests build these against an installation. Here they get a compile command, for the linter.
add_library(package_programs OBJECT EXCLUDE_FROM_ALL
            consumer/main.cpp ../../examples/logistic_regression/main.cpp)
target_link_libraries(package_programs PRIVATE paceline::kvstore)
set_target_properties(package_programs PROPERTIES UNITY_BUILD OFF)

if(NOT TARGET paceline_native OR NOT PROJECT_IS_TOP_LEVEL)
  add_test(NAME package:all COMMAND "${CMAKE_COMMAND}" -E echo "SKIPPED: Python was not set up")
  set_tests_properties(package:all PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED:")
  return()
endif()

foreach(name environment install wheel)
  add_test(NAME package:${name}
           COMMAND "${PACELINE_TEST_PYTHON}" -m pytest -q -rs -p no:cacheprovider test_${name}.py
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(package:${name} PROPERTIES
    TIMEOUT 600 ENVIRONMENT "PACELINE_TEST_BUILD=${PROJECT_BINARY_DIR}")
endforeach()
