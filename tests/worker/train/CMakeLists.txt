paceline_test(train
  SOURCES .
  LIBRARIES paceline_cpu_device paceline_sample_files paceline_train nlohmann_json::nlohmann_json)
target_compile_definitions(train_test PRIVATE "${fixtures}")
