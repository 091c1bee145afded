paceline_library(train
  SOURCES config data_flags.cpp feed.cpp initial_weights.cpp input_description.cpp input_reporter.cpp
          inputs.cpp loader_timing.cpp preprocessing_choice.cpp

          device_slice.cpp flags.cpp foreign_flags.cpp memory_check.cpp model.cpp rate_choice.cpp
          run_description.cpp schedule.cpp schedule_choice.cpp settings.cpp trainer.cpp
          training_run.cpp

          dealer.cpp pass_queue.cpp position.cpp program_state.cpp sample_log.cpp stepper.cpp
          validation.cpp
  PUBLIC paceline_data paceline_kvstore paceline_nn
  PRIVATE paceline_gpus paceline_common nlohmann_json::nlohmann_json
          ZLIB::ZLIB)
target_compile_options(paceline_train PRIVATE -O1)

paceline_program(paceline-worker
  SOURCES interrupt_watcher.cpp main.cpp
  LIBRARIES paceline_train paceline_cpu_device paceline_gpus paceline_paced_device paceline_common)

add_subdirectory(selftest)
