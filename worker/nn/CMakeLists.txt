paceline_library(nn
  SOURCES .
  PUBLIC paceline_device
  PRIVATE nlohmann_json::nlohmann_json)
