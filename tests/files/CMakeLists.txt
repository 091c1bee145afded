paceline_test(files
  SOURCES atomic_file_test.cpp host_resources_test.cpp params_file_test.cpp safetensors_test.cpp
  LIBRARIES paceline_files)
set_source_files_properties(params_file_test.cpp PROPERTIES COMPILE_DEFINITIONS "${fixtures}")
