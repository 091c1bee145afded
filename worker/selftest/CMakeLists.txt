paceline_program(paceline-selftest
  SOURCES .
  LIBRARIES paceline_cpu_device paceline_gpus paceline_train nlohmann_json::nlohmann_json)
target_compile_options(paceline-selftest PRIVATE -O1)
