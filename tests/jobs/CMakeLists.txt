paceline_program(store-probe OPTIMIZE 1
  SOURCES mxnet_scenarios.cpp store_probe.cpp
  LIBRARIES paceline_cpu_device paceline_common paceline_kvstore)

paceline_program(elastic-probe OPTIMIZE 1 SOURCES elastic_probe.cpp LIBRARIES paceline_kvstore paceline_common)
paceline_program(local-probe OPTIMIZE 1 SOURCES local_probe.cpp LIBRARIES paceline_kvstore paceline_common)

paceline_program(balance-probe OPTIMIZE 0
  SOURCES balance_probe.cpp
  LIBRARIES paceline_cpu_device paceline_train)

paceline_library(job_support OPTIMIZE 1
  SOURCES process.cpp runs.cpp
  PUBLIC paceline_common paceline_launcher paceline_sample_files paceline_test_support
  PRIVATE nlohmann_json::nlohmann_json)
target_compile_definitions(paceline_job_support PRIVATE
  "PACELINE_PROGRAMS=\"${PROJECT_BINARY_DIR}/bin\";PACELINE_STORE_PROBE=\"${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/store-probe\"")
add_dependencies(paceline_job_support elastic-probe local-probe store-probe paceline_programs)

paceline_test(jobs
  SOURCES elastic_test.cpp failure_test.cpp lanes_test.cpp membership_test.cpp plan_test.cpp
          resume_start_test.cpp scaling_test.cpp store_test.cpp training_test.cpp
          balance_test.cpp ../../worker/plan/cost_model.cpp
  LIBRARIES paceline_job_support nlohmann_json::nlohmann_json)
target_compile_definitions(jobs_test PRIVATE
  "PACELINE_BALANCE_PROBE=\"${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/balance-probe\"")
add_dependencies(jobs_test balance-probe)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${CMAKE_CURRENT_SOURCE_DIR}/crowds.cmake")

paceline_test(resume SOURCES resume_test.cpp LIBRARIES paceline_job_support paceline_train)
target_compile_definitions(resume_test PRIVATE "${fixtures}")
paceline_test(rounds SOURCES local_rounds_test.cpp LIBRARIES paceline_job_support)
paceline_test(local_training SOURCES local_training_test.cpp
  LIBRARIES paceline_job_support nlohmann_json::nlohmann_json)
paceline_test(input SOURCES input_test.cpp LIBRARIES paceline_job_support)
