# The tests build these against an installation. Here they get a compile command, for the linter.
add_library(package_programs OBJECT EXCLUDE_FROM_ALL
            consumer/main.cpp ../../examples/logistic_regression/main.cpp)
target_link_libraries(package_programs PRIVATE paceline::kvstore)
set_target_properties(package_programs PROPERTIES UNITY_BUILD OFF)

paceline_pytest(package "PACELINE_TEST_BUILD=set:${PROJECT_BINARY_DIR}")
