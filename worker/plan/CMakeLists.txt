paceline_program(paceline-plan
  SOURCES flags.cpp main.cpp plan_output.cpp recommendation.cpp run_scenario.cpp scenario.cpp
  LIBRARIES paceline_nn paceline_program nlohmann_json::nlohmann_json)
target_compile_options(paceline-plan PRIVATE -O1)
