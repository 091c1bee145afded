paceline_library(report
  SOURCES report telemetry
  PUBLIC paceline_common
  PRIVATE paceline_transport Boost::headers nlohmann_json::nlohmann_json)
target_compile_options(paceline_report PRIVATE -O1)

paceline_library(scheduler_core
  SOURCES job checkpoint verdict record checkpoint_keeper.cpp resumption.cpp
  PUBLIC paceline_report
  PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(paceline_scheduler_core PRIVATE -O1)

paceline_program(paceline-scheduler
  SOURCES anteroom.cpp daemon.cpp main.cpp
  LIBRARIES paceline_scheduler_core paceline_transport)
target_compile_options(paceline-scheduler PRIVATE -O1)

paceline_program(paceline-report SOURCES report_main.cpp LIBRARIES paceline_report)
