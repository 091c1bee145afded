paceline_library(report
  SOURCES breakdown_section.cpp chart.cpp curve_sections.cpp event_file.cpp exchange_sections.cpp
          figures.cpp html.cpp json_view.cpp metrics_server.cpp overview_sections.cpp prometheus.cpp
          record_sections.cpp report.cpp run_reader.cpp run_record.cpp scaling.cpp series.cpp
          telemetry.cpp
  PUBLIC paceline_common
  PRIVATE paceline_transport Boost::headers nlohmann_json::nlohmann_json)
# Little of it runs more than once, and this takes far less time to compile.
target_compile_options(paceline_report PRIVATE -O1)

paceline_program(paceline-report
  SOURCES main.cpp
  LIBRARIES paceline_report paceline_common)
