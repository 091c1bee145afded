paceline_program(paceline-plan OPTIMIZE 1
  SOURCES .
  LIBRARIES paceline_nn paceline_run paceline_common nlohmann_json::nlohmann_json)
