paceline_program(paceline-selftest
  SOURCES check.cpp layer_checks.cpp layer_reference.cpp layer_run.cpp main.cpp nccl_check.cpp
          network_layer_checks.cpp reduction_checks.cpp row_printer.cpp stream_checks.cpp table.cpp
          training_checks.cpp
  LIBRARIES paceline_cpu_device paceline_common paceline_gpus paceline_train
            nlohmann_json::nlohmann_json)
target_compile_options(paceline-selftest PRIVATE -O1)
