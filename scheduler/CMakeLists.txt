paceline_library(scheduler_core
  SOURCES barrier.cpp job.cpp metrics.cpp model_collector.cpp recorder.cpp roster.cpp run_files.cpp
          job_admission.cpp job_ending.cpp job_membership.cpp leases.cpp neighbourhoods.cpp regrouping.cpp training_log.cpp

          checkpoint.cpp checkpoint_coordinator.cpp checkpoint_files.cpp checkpoint_fit.cpp
          checkpoint_gathering.cpp checkpoint_handout.cpp checkpoint_keeper.cpp
          checkpoint_writer.cpp resumption.cpp run_history.cpp

          verdict/analyst.cpp verdict/breakdown.cpp verdict/checkpoint_explanation.cpp
          verdict/exchange_explanation.cpp
          verdict/explanation.cpp verdict/forecast.cpp verdict/input_explanation.cpp
          verdict/ledger.cpp verdict/link_loads.cpp verdict/straggler_explanation.cpp
          verdict/trace.cpp verdict/verdict.cpp verdict/verdict_json.cpp verdict/watch.cpp
  PUBLIC paceline_common paceline_report
  PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(paceline_scheduler_core PRIVATE -O1)

paceline_program(paceline-scheduler
  SOURCES anteroom.cpp daemon.cpp main.cpp status.cpp
  LIBRARIES paceline_scheduler_core paceline_transport paceline_common
            nlohmann_json::nlohmann_json)
target_compile_options(paceline-scheduler PRIVATE -O1)
