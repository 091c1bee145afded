paceline_test(scheduler SOURCES job record
  LIBRARIES paceline_scheduler_core nlohmann_json::nlohmann_json)
paceline_test(checkpoint SOURCES checkpoint LIBRARIES paceline_scheduler_core paceline_server_core)
target_compile_definitions(checkpoint_test PRIVATE "${fixtures}")
paceline_test(export SOURCES export
  LIBRARIES paceline_kvstore paceline_scheduler_core paceline_server_core
            nlohmann_json::nlohmann_json)
paceline_test(report SOURCES report telemetry LIBRARIES paceline_report paceline_job_support)

add_library(slow_reads MODULE verdict/slow_reads.cpp)
paceline_test(verdict
  SOURCES verdict/advice_test.cpp verdict/exchange_verdict_test.cpp verdict/provoked_test.cpp
          verdict/straggler_verdict_test.cpp verdict/verdict_test.cpp
          ../cluster/mock_ssh.cpp ../cluster/test_hosts.cpp
  LIBRARIES paceline_job_support paceline_kvstore paceline_scheduler_core
            nlohmann_json::nlohmann_json)
target_compile_definitions(verdict_test PRIVATE SLOW_READS="$<TARGET_FILE:slow_reads>")
add_dependencies(verdict_test slow_reads)
