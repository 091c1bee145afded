paceline_library(launcher
  SOURCES process hosts agent remote plan supervise commands doctor
  PUBLIC paceline_transport
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)
target_compile_options(paceline_launcher PRIVATE -O1)

paceline_program(paceline SOURCES main.cpp LIBRARIES paceline_launcher)
