paceline_test(scheduler SOURCES job_test.cpp metrics_test.cpp LIBRARIES paceline_scheduler_core)
paceline_test(checkpoint
  SOURCES checkpoint_coordinator_test.cpp checkpoint_files_test.cpp checkpoint_folder_test.cpp
          run_claim_test.cpp
  LIBRARIES paceline_scheduler_core)

add_subdirectory(verdict)
