# The libraries that the programs need. All that are missing are named at once.
include("${CMAKE_CURRENT_LIST_DIR}/conda.cmake")

# paceline_require(VARIABLE PACKAGE...) notes the Debian packages to install if VARIABLE is false.
set(PACELINE_MISSING "")
macro(paceline_require found)
  if(NOT ${found})
    list(APPEND PACELINE_MISSING ${ARGN})
  endif()
endmacro()

# paceline_find(PACKAGE FIND_PACKAGE_ARGUMENTS...)
macro(paceline_find package name)
  find_package(${name} ${ARGN} QUIET)
  paceline_require(${name}_FOUND ${package})
endmacro()

find_package(Threads REQUIRED)
paceline_find(pkg-config PkgConfig)
paceline_find(libabsl-dev absl CONFIG)
paceline_find(libboost-dev Boost 1.74 CONFIG)
paceline_find(libcli11-dev CLI11)
paceline_find(libfmt-dev fmt)
paceline_find(libgif-dev GIF 5)
paceline_find(libjpeg-dev JPEG)
paceline_find(libpng-dev PNG 1.6)
paceline_find(libssl-dev OpenSSL 3 COMPONENTS Crypto)
paceline_find(libtiff-dev TIFF 4.5)
paceline_find(nlohmann-json3-dev nlohmann_json)
paceline_find(zlib1g-dev ZLIB)

if(PkgConfig_FOUND)
  # cppzmq's package file finds ZeroMQ through pkg-config, and is fatal without it.
  pkg_check_modules(Zmq QUIET libzmq)
  if(Zmq_FOUND)
    find_package(cppzmq QUIET)
  endif()
  pkg_check_modules(Highway QUIET IMPORTED_TARGET libhwy)
  pkg_check_modules(Hwloc QUIET IMPORTED_TARGET hwloc>=2.5)
  pkg_check_modules(Isal QUIET IMPORTED_TARGET libisal)
  pkg_check_modules(Sodium QUIET IMPORTED_TARGET libsodium)
  pkg_check_modules(Utf8proc QUIET IMPORTED_TARGET libutf8proc)
  pkg_check_modules(Webp QUIET IMPORTED_TARGET libwebp libwebpdemux)
endif()
paceline_require(cppzmq_FOUND libzmq3-dev cppzmq-dev)
paceline_require(Highway_FOUND libhwy-dev)
paceline_require(Hwloc_FOUND libhwloc-dev)
paceline_require(Isal_FOUND libisal-dev)
paceline_require(Sodium_FOUND libsodium-dev)
paceline_require(Utf8proc_FOUND libutf8proc-dev)
paceline_require(Webp_FOUND libwebp-dev)

# Its package file has had three names and targets, and it is only headers.
find_path(PACELINE_UTFCPP_INCLUDE utf8.h PATH_SUFFIXES utf8cpp)
paceline_require(PACELINE_UTFCPP_INCLUDE libutfcpp-dev)

# Debian's package file for oneDNN demands OpenCL's headers, which the CPU engine does not need.
find_path(PACELINE_DNNL_INCLUDE oneapi/dnnl/dnnl.hpp)
find_library(PACELINE_DNNL_LIBRARY dnnl)
paceline_require(PACELINE_DNNL_INCLUDE libdnnl-dev)
paceline_require(PACELINE_DNNL_LIBRARY libdnnl-dev)

# Protobuf 22 and later must be found through their own package file, which brings in Abseil.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  paceline_find(libprotobuf-dev Protobuf)
endif()
if(NOT TARGET protobuf::protoc)
  list(APPEND PACELINE_MISSING protobuf-compiler)
endif()

include("${CMAKE_CURRENT_LIST_DIR}/python.cmake")

if(PACELINE_MISSING)
  list(REMOVE_DUPLICATES PACELINE_MISSING)
  list(JOIN PACELINE_MISSING " " packages)
  message(FATAL_ERROR
    "Paceline needs libraries that are not installed. On Debian or Ubuntu, run:\n"
    "  sudo apt-get install ${packages}\n"
    "Without root, activate a conda environment made from environment.yml. See docs/install.md.")
endif()

# fmt 11 moved fmt::join out of <fmt/format.h>, and 12 took fmt::format out of <fmt/core.h>. Our
# files include the older versions' headers, which are much the quicker to compile.
if(fmt_VERSION VERSION_GREATER_EQUAL 11)
  set_property(TARGET fmt::fmt APPEND PROPERTY
               INTERFACE_COMPILE_OPTIONS "SHELL:-include fmt/ranges.h")
endif()
