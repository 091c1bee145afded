paceline_test(train
  SOURCES config position_test.cpp settings_test.cpp training_run_test.cpp
  LIBRARIES paceline_cpu_device paceline_sample_files paceline_train)
target_compile_definitions(train_test PRIVATE "${fixtures}")
