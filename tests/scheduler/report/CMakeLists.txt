paceline_test(report
  SOURCES page_test.cpp telemetry_test.cpp
  LIBRARIES paceline_report paceline_job_support)
