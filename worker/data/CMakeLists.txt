paceline_library(data
  SOURCES image augment formats dataset loader
  PUBLIC paceline_common
  PRIVATE Boost::headers JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::Highway)
set_source_files_properties(augment/colour_kernel.cpp image/resize_kernel.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off")
