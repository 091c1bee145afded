paceline_library(data
  SOURCES image augment formats dataset loader
  PUBLIC paceline_common
  PRIVATE Boost::headers JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::Highway)
paceline_compile_apart("-O3;-ffp-contract=off"
  augment/colour_kernel.cpp image/resize_kernel.cpp)
