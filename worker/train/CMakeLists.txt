paceline_library(train
  SOURCES config input model loop run_description.cpp training_run.cpp
  PUBLIC paceline_data paceline_kvstore paceline_nn
  PRIVATE paceline_gpus nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_options(paceline_train PRIVATE -O1)

paceline_program(paceline-worker
  SOURCES interrupt_watcher.cpp main.cpp
  LIBRARIES paceline_train paceline_cpu_device paceline_gpus paceline_paced_device)
