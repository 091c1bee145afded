find_package(PNG REQUIRED)

paceline_library(sample_files
  SOURCES sample_files.cpp
  PUBLIC paceline_common
  PRIVATE JPEG::JPEG PNG::PNG ZLIB::ZLIB)

paceline_test(data
  SOURCES image augment formats dataset loader ../pack pictures.cpp
  LIBRARIES paceline_pack paceline_sample_files PkgConfig::Highway ZLIB::ZLIB)
target_compile_definitions(data_test PRIVATE
  "PACELINE_IMAGE_SEEDS=\"${PROJECT_SOURCE_DIR}/tests/fuzz/seeds/image\""
  "PACELINE_JPEG_SEEDS=\"${PROJECT_SOURCE_DIR}/tests/fuzz/seeds/jpeg\"")
