paceline_library(launcher OPTIMIZE 1
  SOURCES process hosts agent remote plan supervise commands doctor
  PUBLIC paceline_run paceline_transport
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)

paceline_program(paceline OPTIMIZE 1 SOURCES main.cpp LIBRARIES paceline_launcher)
