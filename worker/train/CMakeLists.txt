paceline_library(train OPTIMIZE 1
  SOURCES config input model loop weights run_description.cpp training_run.cpp
  PUBLIC paceline_data paceline_kvstore paceline_nn paceline_run
  PRIVATE paceline_gpus nlohmann_json::nlohmann_json ZLIB::ZLIB)

paceline_program(paceline-worker OPTIMIZE 1
  SOURCES interrupt_watcher.cpp main.cpp
  LIBRARIES paceline_train paceline_cpu_device paceline_gpus paceline_paced_device paceline_report)
