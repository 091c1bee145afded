add_library(slow_reads MODULE slow_reads.cpp)

paceline_test(verdict
  SOURCES accounts_test.cpp advice_test.cpp provoked_test.cpp verdict_test.cpp
          ../../cluster/mock_ssh.cpp ../../cluster/test_hosts.cpp
  LIBRARIES paceline_job_support paceline_kvstore paceline_scheduler_core
            nlohmann_json::nlohmann_json)
target_compile_options(verdict_test PRIVATE -O0)
set_source_files_properties(provoked_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SLOW_READS="$<TARGET_FILE:slow_reads>")
add_dependencies(verdict_test slow_reads)
