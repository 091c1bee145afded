find_package(PNG REQUIRED)

paceline_library(sample_files
  SOURCES sample_files.cpp
  PUBLIC paceline_common
  PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB)

paceline_test(data
  SOURCES augmentation_test.cpp data_order_test.cpp dataset_test.cpp folder_dataset_test.cpp
          idx_dataset_test.cpp index_cache_test.cpp jpeg_decoder_test.cpp loader_test.cpp
          pack_test.cpp pictures.cpp pool_size_test.cpp record_damage_test.cpp recordio_test.cpp
          resizer_test.cpp sample_decoder_test.cpp
  LIBRARIES paceline_pack paceline_sample_files PkgConfig::Highway ZLIB::ZLIB)
set_source_files_properties(jpeg_decoder_test.cpp PROPERTIES
  COMPILE_DEFINITIONS "PACELINE_JPEG_SEEDS=\"${PROJECT_SOURCE_DIR}/tests/fuzz/seeds/jpeg\"")

paceline_test(input SOURCES input_jobs_test.cpp LIBRARIES paceline_job_support)

paceline_fuzzer(idx SOURCES ../../fuzz/idx_fuzzer.cpp LIBRARIES paceline_data)
paceline_fuzzer(jpeg SOURCES ../../fuzz/jpeg_fuzzer.cpp LIBRARIES paceline_data)
paceline_fuzzer(recordio SOURCES ../../fuzz/recordio_fuzzer.cpp LIBRARIES paceline_data)
paceline_fuzzer(safetensors SOURCES ../../fuzz/safetensors_fuzzer.cpp LIBRARIES paceline_common)
paceline_fuzzer(tfrecord SOURCES ../../fuzz/tfrecord_fuzzer.cpp LIBRARIES paceline_data)

paceline_program(pixels_probe SOURCES pixels_probe.cpp LIBRARIES paceline_data paceline_common)
