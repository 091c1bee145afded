paceline_library(common
  SOURCES base files tensor table program protocol
  PUBLIC paceline_proto fmt::fmt Threads::Threads
  PRIVATE Boost::headers CLI11::CLI11 nlohmann_json::nlohmann_json PkgConfig::Highway
          PkgConfig::Isal PkgConfig::Sodium)
target_include_directories(paceline_common SYSTEM PRIVATE "${PACELINE_UTFCPP_INCLUDE}")
paceline_compile_apart(-DPACELINE_BUILD="${PACELINE_BUILD}" base/version.cpp)
paceline_compile_apart("-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math"
  tensor/block_codec.cpp tensor/codec.cpp tensor/torch_rounding.cpp tensor/update_kernels.cpp
  table/first_rows.cpp table/row_kernels.cpp table/row_order.cpp table/rows.cpp)
paceline_compile_apart(-O1 base/json.cpp program/command_line.cpp tensor/safetensors.cpp)

paceline_library(run OPTIMIZE 1
  SOURCES run
  PUBLIC paceline_common
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)

paceline_library(transport
  SOURCES net link
  PUBLIC paceline_common
  PRIVATE cppzmq OpenSSL::Crypto)
