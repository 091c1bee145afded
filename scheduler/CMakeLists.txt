paceline_library(report OPTIMIZE 1
  SOURCES report telemetry
  PUBLIC paceline_run nlohmann_json::nlohmann_json
  PRIVATE paceline_transport Boost::headers)
target_include_directories(paceline_report SYSTEM PRIVATE "${PACELINE_UTFCPP_INCLUDE}")

paceline_library(scheduler_core OPTIMIZE 1
  SOURCES job checkpoint export verdict record checkpoint_saver.cpp local_scheduler.cpp
          model_saver.cpp resumption.cpp run_writer.cpp
  PUBLIC paceline_run
  PRIVATE paceline_transport nlohmann_json::nlohmann_json)

paceline_program(paceline-scheduler OPTIMIZE 1
  SOURCES daemon.cpp main.cpp startup_heartbeats.cpp
  LIBRARIES paceline_report paceline_scheduler_core paceline_transport)

paceline_program(paceline-report OPTIMIZE 1 SOURCES report_main.cpp LIBRARIES paceline_report)
