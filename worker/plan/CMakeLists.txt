paceline_program(paceline-plan
  SOURCES .
  LIBRARIES paceline_nn paceline_common nlohmann_json::nlohmann_json)
target_compile_options(paceline-plan PRIVATE -O1)
