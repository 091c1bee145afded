# Errors, types, memory and arithmetic: no sockets and no protobuf.
paceline_library(base
  SOURCES chunk_layout.cpp codec.cpp console.cpp cost_model.cpp dtype.cpp job_news.cpp mapping.cpp
          member_config.cpp output_queue.cpp secret.cpp small_file.cpp tensor_layout.cpp
          torch_rounding.cpp units.cpp update_kernels.cpp version.cpp
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE PkgConfig::Highway PkgConfig::Sodium)
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS PACELINE_BUILD="${PACELINE_BUILD}")
set_source_files_properties(codec.cpp torch_rounding.cpp update_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;-fno-trapping-math")

# Files on disk, and what the host says about itself.
paceline_library(files
  SOURCES atomic_file.cpp crc32c.cpp host_resources.cpp input_file.cpp params_file.cpp
          safetensors.cpp
  PUBLIC paceline_base
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)

# What the socket-free cores share.
paceline_library(protocol
  SOURCES request_terms.cpp wire_conversion.cpp
  PUBLIC paceline_base paceline_proto)

paceline_library(transport
  SOURCES channel.cpp endpoint.cpp handshake.cpp interfaces.cpp link_meter.cpp memory_port.cpp
          peer_link.cpp scheduler_link.cpp uplink.cpp
  PUBLIC paceline_protocol
  PRIVATE cppzmq)

paceline_library(program
  SOURCES command_line.cpp program.cpp
  PUBLIC paceline_base
  PRIVATE CLI11::CLI11)
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O1)

paceline_library(run_directory
  SOURCES checkpoint_folder.cpp checkpoint_manifest.cpp run_directory.cpp utf8.cpp
  PUBLIC paceline_files
  PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_compile_options(paceline_run_directory PRIVATE -O1)
