# All that needs no socket.
paceline_library(common
  SOURCES base files tensor program protocol run
  PUBLIC paceline_proto fmt::fmt Threads::Threads
  PRIVATE Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::Highway
          PkgConfig::Isal PkgConfig::Sodium ZLIB::ZLIB)
target_include_directories(paceline_common SYSTEM PRIVATE "${PACELINE_UTFCPP_INCLUDE}")
set_source_files_properties(base/version.cpp PROPERTIES
  COMPILE_DEFINITIONS PACELINE_BUILD="${PACELINE_BUILD}")
set_source_files_properties(tensor/codec.cpp tensor/torch_rounding.cpp tensor/update_kernels.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")
set_source_files_properties(program/command_line.cpp PROPERTIES COMPILE_OPTIONS -O1)

paceline_library(transport SOURCES net link PUBLIC paceline_common PRIVATE cppzmq)
