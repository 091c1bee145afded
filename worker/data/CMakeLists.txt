paceline_library(data
  SOURCES image augment formats dataset loader
  PUBLIC paceline_common
  PRIVATE Boost::headers JPEG::JPEG PNG::PNG GIF::GIF TIFF::TIFF PkgConfig::Webp ZLIB::ZLIB
          PkgConfig::Highway PkgConfig::Hwloc PkgConfig::Utf8proc)
paceline_compile_apart("-O3;-ffp-contract=off"
  augment/colour_kernel.cpp image/resize_kernel.cpp)

if(EXISTS "${JPEG_INCLUDE_DIR}/jpegint.h")
  paceline_compile_apart(-DPACELINE_HAS_JPEGINT image/jpeg_decoder.cpp)
else()
  message(WARNING
    "Building without the fast Huffman decoder, so JPEGs will load at about two thirds of the "
    "speed. It needs jpegint.h in ${JPEG_INCLUDE_DIR}, as Debian's libjpeg-dev installs it.")
endif()
