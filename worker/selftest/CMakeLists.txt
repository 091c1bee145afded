paceline_program(paceline-selftest OPTIMIZE 1
  SOURCES .
  LIBRARIES paceline_cpu_device paceline_gpus paceline_train nlohmann_json::nlohmann_json)
